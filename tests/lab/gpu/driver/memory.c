/* Memory. A device's is the host's, and each allocation is a memfd, so that another process can map it. */
#include "driver.h"
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

enum { GRANULE = 2 << 20, READ_WRITE = PROT_READ | PROT_WRITE, RESERVED = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE };

struct memory { int fd, users; size_t counted; CUmemAllocationProp properties; };
/* BYTES differs from BASE only under STANDIN_GUARD, where the address that the program has faults on the host. */
static struct region { char *base, *bytes; size_t size; struct memory *memory; bool on_host; int device; struct region *next; } *regions;
static size_t in_use;

static size_t capacity(void) { return setting("STANDIN_MEMORY", 40L << 30); }
static struct memory *adopt(int fd) { return fd < 0 ? NULL : NEW(struct memory, fd, .users = 1); }

static void release(struct memory *memory) {
    if (!memory || --memory->users) return;
    in_use -= memory->counted;
    close(memory->fd);
    free(memory);
}

static struct memory *fresh(size_t size, bool on_host) {
    if (!on_host && (size > capacity() || in_use + size > capacity())) return NULL;
    struct memory *memory = adopt(memfd_create("standin-gpu", MFD_CLOEXEC));
    if (memory && ftruncate(memory->fd, size)) return release(memory), NULL;
    if (memory && !on_host) in_use += memory->counted = size;
    return memory;
}

static void remember(void *base, void *bytes, size_t size, struct memory *memory, bool on_host) {
    regions = NEW(struct region, base, bytes, size, memory, on_host, current ? current->device : 0, regions);
}

static struct region *region_of(const void *address) {
    for (struct region *region = regions; region; region = region->next)
        if ((char *)address >= region->base && (char *)address < region->base + region->size) return region;
    return NULL;
}

static void forget(struct region *region) {
    struct region **link = &regions;
    while (*link != region) link = &(*link)->next;
    *link = region->next;
    release(region->memory);
    free(region);
}

/* A range may run on into further regions, where cuMemMap has put them side by side. */
void *view(const void *address, size_t size) {
    struct region *first = region_of(address);
    for (struct region *region = first; region; region = region_of(region->base + region->size)) {
        if (size <= (size_t)(region->base + region->size - (char *)address)) return first->bytes + ((char *)address - first->base);
        if (!region->memory || !region->memory->properties.type) break;
    }
    return NULL;
}

void *standin_view(const void *address, size_t size) {
    LOCKED;
    return view(address, size);
}

/* Plain allocations */

static CUresult map(void *result, size_t size, struct memory *memory, bool on_host) {
    if (!size) return release(memory), CUDA_ERROR_INVALID_VALUE;
    void *bytes = memory ? mmap(NULL, size, READ_WRITE, MAP_SHARED, memory->fd, 0) : MAP_FAILED;
    void *base = !on_host && setting("STANDIN_GUARD", 0) ? mmap(NULL, size, PROT_NONE, RESERVED, -1, 0) : bytes;
    if (bytes == MAP_FAILED || base == MAP_FAILED) return release(memory), CUDA_ERROR_OUT_OF_MEMORY;
    remember(base, bytes, size, memory, on_host);
    return *(void **)result = base, OK;
}

static CUresult unmap(void *address, bool on_host) {
    struct region *region = region_of(address);
    if (!region || region->base != address || region->on_host != on_host || !region->memory) return CUDA_ERROR_INVALID_VALUE;
    munmap(region->bytes, region->size);
    if (region->base != region->bytes) munmap(region->base, region->size);
    return forget(region), OK;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    ENTER(CONTEXT); TRY(forbid_unsafe_call());
    return map(address, size, fresh(size, false), false);
}

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    ENTER(CONTEXT);
    return map(address, size, fresh(size, true), true);
}

CUresult cuMemFree(CUdeviceptr address) {
    ENTER(CONTEXT); TRY(await_context());
    return unmap((void *)address, false);
}

CUresult cuMemFreeHost(void *address) {
    ENTER(CONTEXT); TRY(await_context());
    return unmap(address, true);
}

CUresult cuMemHostRegister(void *address, size_t size, unsigned flags) {
    ENTER(CONTEXT);
    return remember(address, address, size, NULL, true), OK;
}

CUresult cuMemHostUnregister(void *address) {
    ENTER(CONTEXT);
    struct region *region = region_of(address);
    return region && !region->memory ? (forget(region), OK) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemGetInfo(size_t *available, size_t *total) {
    ENTER(CONTEXT);
    *total = capacity();
    return *available = *total > in_use ? *total - in_use : 0, OK;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
    ENTER(HEALTHY);
    struct region *region = region_of((void *)address);
    if (!region) return CUDA_ERROR_NOT_FOUND;
    if (base) *base = (CUdeviceptr)region->base;
    if (size) *size = region->size;
    return OK;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER(HEALTHY);
    struct region *region = region_of((void *)address);
    if (!region) return CUDA_ERROR_INVALID_VALUE;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)value = region->device; break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(int *)value = region->on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE; break;
    default: *(int *)value = 0;
    }
    return OK;
}

/* Sharing a plain allocation with another process */

struct shared { pid_t pid; int fd; size_t size; };

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    ENTER(CONTEXT);
    struct region *region = region_of((void *)address);
    if (!region || !region->memory) return CUDA_ERROR_INVALID_VALUE;
    memcpy(handle, &(struct shared){getpid(), region->memory->fd, region->size}, sizeof(struct shared));
    return OK;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    ENTER(CONTEXT);
    struct shared shared;
    char path[64];
    memcpy(&shared, &handle, sizeof shared);
    snprintf(path, sizeof path, "/proc/%d/fd/%d", shared.pid, shared.fd);
    struct memory *memory = adopt(open(path, O_RDWR | O_CLOEXEC));
    return memory ? map(address, shared.size, memory, false) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    ENTER(CONTEXT);
    return unmap((void *)address, false);
}

/* Virtual memory management. Only its memory has a type among its properties. */

static bool is_on_host(const CUmemAllocationProp *properties) { return properties->location.type > CU_MEM_LOCATION_TYPE_DEVICE; }

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *properties, CUmemAllocationGranularity_flags flags) {
    ENTER(STARTED);
    return *size = GRANULE, OK;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties, unsigned long long flags) {
    ENTER(HEALTHY);
    if (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) return CUDA_ERROR_NOT_SUPPORTED;
    struct memory *memory = fresh(size, is_on_host(properties));
    if (!memory) return CUDA_ERROR_OUT_OF_MEMORY;
    memory->properties = *properties;
    return *handle = (uintptr_t)memory, OK;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER(HEALTHY);
    return release((struct memory *)handle), OK;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties, CUmemGenericAllocationHandle handle) {
    ENTER(HEALTHY);
    return *properties = ((struct memory *)handle)->properties, OK;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint, unsigned long long flags) {
    ENTER(HEALTHY);
    void *base = mmap(NULL, size, PROT_NONE, RESERVED, -1, 0);
    return base == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : (*address = (CUdeviceptr)base, OK);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    ENTER(HEALTHY);
    return munmap((void *)address, size) ? CUDA_ERROR_INVALID_VALUE : OK;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
    ENTER(HEALTHY);
    struct memory *memory = (struct memory *)handle;
    void *base = mmap((void *)address, size, READ_WRITE, MAP_SHARED | MAP_FIXED, memory->fd, offset);
    if (base == MAP_FAILED) return CUDA_ERROR_INVALID_VALUE;
    memory->users++;
    return remember(base, base, size, memory, is_on_host(&memory->properties)), OK;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    ENTER(HEALTHY);
    struct region *region;
    for (char *at = (char *)address; at < (char *)address + size && (region = region_of(at)); forget(region)) at += region->size;
    return mmap((void *)address, size, PROT_NONE, RESERVED | MAP_FIXED, -1, 0) == MAP_FAILED ? CUDA_ERROR_INVALID_VALUE : OK;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count) {
    ENTER(HEALTHY);
    return OK;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    ENTER(HEALTHY);
    struct region *region = region_of(address);
    if (!region || !region->memory || !region->memory->properties.type) return CUDA_ERROR_INVALID_VALUE;
    region->memory->users++;
    return *handle = (uintptr_t)region->memory, OK;
}

CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type, unsigned long long flags) {
    ENTER(HEALTHY);
    *(int *)fd = fcntl(((struct memory *)handle)->fd, F_DUPFD_CLOEXEC, 0);
    return *(int *)fd < 0 ? CUDA_ERROR_OUT_OF_MEMORY : OK;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *fd, CUmemAllocationHandleType type) {
    ENTER(HEALTHY);
    struct memory *memory = adopt(fcntl((intptr_t)fd, F_DUPFD_CLOEXEC, 0));
    if (!memory) return CUDA_ERROR_INVALID_VALUE;
    memory->properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    return *handle = (uintptr_t)memory, OK;
}
