/* Devices and their primary contexts. Each passes for an A100 on PCIe. */
#include "driver.h"
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_GPUS = 64, FIRST_BUS = 0xa0 };
static struct CUctx_st primary[MOST_GPUS];
static int gpus[MOST_GPUS], count; /* the GPU behind each ordinal */
bool started;
__thread CUcontext current;

#define DEVICE(ordinal) if (ordinal < 0 || ordinal >= count) return CUDA_ERROR_INVALID_DEVICE

/* CUDA_VISIBLE_DEVICES may list numbers. The list ends at the first that names no GPU. */
static void find_gpus(void) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (count = 0; count < MOST_GPUS; count++) {
        char *end = NULL;
        long gpu = list ? strtol(list, &end, 10) : count;
        if ((list && end == list) || gpu < 0 || gpu >= setting("STANDIN_GPUS", 8)) return;
        gpus[count] = gpu;
        if (list) list = end + (*end == ',');
    }
}

CUresult cuInit(unsigned flags) {
    ENTER(ANY_TIME);
    if (!started) find_gpus();
    started = count > 0;
    return started ? OK : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int *devices) {
    ENTER(STARTED);
    return *devices = count, OK;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER(STARTED); DEVICE(ordinal);
    return *device = ordinal, OK;
}

CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice device) {
    ENTER(STARTED); DEVICE(device);
    snprintf(id, size, "0000:%02X:00.0", FIRST_BUS + gpus[device]);
    return OK;
}

CUresult cuDeviceGetByPCIBusId(CUdevice *device, const char *id) {
    ENTER(STARTED);
    unsigned bus;
    if (sscanf(id, "%*x:%x", &bus) != 1) return CUDA_ERROR_INVALID_VALUE;
    for (*device = 0; *device < count; ++*device)
        if (FIRST_BUS + gpus[*device] == bus) return OK;
    return CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetUuid(CUuuid *id, CUdevice device) {
    ENTER(STARTED); DEVICE(device);
    memset(id, gpus[device] + 1, sizeof *id);
    return OK;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER(STARTED); DEVICE(device);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 8; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 108; break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; break;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = 1024; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = 166912; break;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: *value = FIRST_BUS + gpus[device]; break;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: *value = 1; break;
    default: *value = 0;
    }
    return OK;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    ENTER(STARTED); DEVICE(device); DEVICE(peer);
    return *can = device != peer && setting("STANDIN_P2P", 1), OK;
}

/* For ../nvml.c, which runs in another process. */
static void announce_context(int gpu) {
    char path[4096];
    if (!getenv("STANDIN_NVML")) return;
    snprintf(path, sizeof path, "%s/%d.%d", getenv("STANDIN_NVML"), gpu, getpid());
    mknod(path, S_IFREG | 0644, 0);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER(STARTED); DEVICE(device);
    if (!primary[device].users) announce_context(gpus[device]);
    primary[device].device = device;
    primary[device].users++;
    return *context = &primary[device], OK;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    ENTER(STARTED); DEVICE(device);
    if (!primary[device].users) return CUDA_ERROR_INVALID_CONTEXT;
    return primary[device].users--, OK;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    ENTER(STARTED); DEVICE(device);
    return *flags = 0, *active = primary[device].users > 0, OK;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    ENTER(STARTED);
    if (context && (context < primary || context >= primary + count)) return CUDA_ERROR_INVALID_CONTEXT;
    return current = context, OK;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER(STARTED);
    return *context = current, OK;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    ENTER(STARTED);
    return current ? (*device = current->device, OK) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    ENTER(CONTEXT);
    return OK;
}

CUresult cuCtxSynchronize(void) {
    ENTER(CONTEXT); TRY(forbid_any_capture());
    return await_context();
}
