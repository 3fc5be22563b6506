/* The runtime's start, its errors, and devices. */
#include "runtime.h"
#include "../errors.h"
#include <pthread.h>

enum { MOST_GPUS = 64 };
static __thread cudaError_t last_error;
static CUresult outcome_of_start;
static int devices;

cudaError_t note(CUresult result) {
    if (result && result != CUDA_ERROR_NOT_READY) last_error = (cudaError_t)result;
    return (cudaError_t)result;
}

static void start_once(void) {
    int version;
    redirect_nccl();
    outcome_of_start = cuDriverGetVersion(&version) ?: cuInit(0) ?: cuDeviceGetCount(&devices);
}

CUresult start_driver(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_once);
    return outcome_of_start;
}

static CUresult use_device(int n) {
    static CUcontext contexts[MOST_GPUS];
    CUdevice device;
    if (n < 0 || n >= MOST_GPUS) return CUDA_ERROR_INVALID_DEVICE;
    CUresult result = contexts[n] ? CUDA_SUCCESS : cuDeviceGet(&device, n) ?: cuDevicePrimaryCtxRetain(&contexts[n], device);
    return result ?: cuCtxSetCurrent(contexts[n]);
}

CUresult need_context(void) {
    CUcontext context;
    return start_driver() ?: cuCtxGetCurrent(&context) ?: context ? CUDA_SUCCESS : use_device(0);
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    return last_error = OK, error;
}

const char *cudaGetErrorName(cudaError_t error) {
#define NAME(driver, runtime, text) if (error == runtime) return #runtime;
    ERRORS(NAME)
    return "unrecognized error code";
}

const char *cudaGetErrorString(cudaError_t error) {
#define TEXT(driver, runtime, text) if (error == runtime) return text;
    ERRORS(TEXT)
    return "unrecognized error code";
}

cudaError_t cudaDriverGetVersion(int *version) { return start_driver(), note(cuDriverGetVersion(version)); }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, OK; }
cudaError_t cudaGetDeviceCount(int *count) { return STARTED((*count = devices, CUDA_SUCCESS)); }
cudaError_t cudaSetDevice(int n) { return STARTED(use_device(n)); }

cudaError_t cudaGetDevice(int *n) {
    CUcontext context;
    *n = 0;
    return STARTED(cuCtxGetCurrent(&context) ?: context ? cuCtxGetDevice(n) : CUDA_SUCCESS);
}

cudaError_t cudaDeviceSynchronize(void) { return DRIVER(cuCtxSynchronize()); }
cudaError_t cudaDeviceGetPCIBusId(char *id, int size, int n) { return STARTED(cuDeviceGetPCIBusId(id, size, n)); }
cudaError_t cudaDeviceGetByPCIBusId(int *n, const char *id) { return STARTED(cuDeviceGetByPCIBusId(n, id)); }
cudaError_t cudaDeviceCanAccessPeer(int *can, int a, int b) { return STARTED(cuDeviceCanAccessPeer(can, a, b)); }
cudaError_t cudaDeviceEnablePeerAccess(int n, unsigned flags) { return DRIVER(cuCtxEnablePeerAccess(NULL, flags)); }
cudaError_t cudaDeviceSetLimit(enum cudaLimit limit, size_t value) { return OK; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, OK; }

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int n) {
    return STARTED(cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, n));
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *p, int n) {
    *p = (struct cudaDeviceProp){
        .name = "Stand-in GPU", .totalGlobalMem = 40UL << 30, .major = 8, .warpSize = 32, .multiProcessorCount = 108,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {2147483647, 65535, 65535}, .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 166912,
        .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .unifiedAddressing = 1};
    return STARTED(cuDeviceGetAttribute(&p->pciBusID, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, n) ?: cuDeviceGetUuid(&p->uuid, n));
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
    return start_driver(), note(cuGetProcAddress(name, function, version, flags, (CUdriverProcAddressQueryResult *)status));
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *status) {
    return start_driver(), note(cuGetProcAddress(name, function, CUDART_VERSION, flags, (CUdriverProcAddressQueryResult *)status));
}
