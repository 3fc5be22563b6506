/* Memory, copies and fills. */
#include "runtime.h"

cudaError_t cudaMalloc(void **address, size_t size) {
    return *address = NULL, DRIVER(size ? cuMemAlloc((CUdeviceptr *)address, size) : CUDA_SUCCESS);
}
cudaError_t cudaFree(void *address) { return DRIVER(address ? cuMemFree((CUdeviceptr)address) : CUDA_SUCCESS); }
cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) {
    return DRIVER(cuMemHostAlloc(address, size ?: 1, flags));
}
cudaError_t cudaMallocHost(void **address, size_t size) { return DRIVER(cuMemHostAlloc(address, size ?: 1, 0)); }
cudaError_t cudaFreeHost(void *address) { return DRIVER(address ? cuMemFreeHost(address) : CUDA_SUCCESS); }
cudaError_t cudaHostRegister(void *address, size_t size, unsigned flags) {
    return DRIVER(cuMemHostRegister(address, size, flags));
}
cudaError_t cudaHostUnregister(void *address) { return DRIVER(cuMemHostUnregister(address)); }
cudaError_t cudaHostGetDevicePointer(void **device, void *host, unsigned flags) { return *device = host, OK; }
cudaError_t cudaMemGetInfo(size_t *available, size_t *total) { return DRIVER(cuMemGetInfo(available, total)); }

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *address) {
    return DRIVER(cuIpcGetMemHandle((CUipcMemHandle *)handle, (CUdeviceptr)address));
}
cudaError_t cudaIpcOpenMemHandle(void **address, cudaIpcMemHandle_t handle, unsigned flags) {
    CUipcMemHandle same;
    return memcpy(&same, &handle, sizeof same), DRIVER(cuIpcOpenMemHandle((CUdeviceptr *)address, same, flags));
}
cudaError_t cudaIpcCloseMemHandle(void *address) { return DRIVER(cuIpcCloseMemHandle((CUdeviceptr)address)); }

/* NCCL makes a pool, and takes nothing from it on the paths that are modelled. */
cudaError_t cudaMemPoolCreate(cudaMemPool_t *pool, const struct cudaMemPoolProps *properties) {
    return *pool = (cudaMemPool_t)1, OK;
}
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute, void *value) { return OK; }
cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool) { return OK; }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *address) {
    *out = (struct cudaPointerAttributes){.devicePointer = (void *)address, .hostPointer = (void *)address};
    start_driver();
    cuPointerGetAttribute(&out->type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (CUdeviceptr)address);
    cuPointerGetAttribute(&out->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (CUdeviceptr)address);
    return OK;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    return DRIVER(cuMemcpy((CUdeviceptr)to, (CUdeviceptr)from, bytes));
}
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return DRIVER(kind == cudaMemcpyHostToDevice ? cuMemcpyHtoDAsync((CUdeviceptr)to, from, bytes, stream)
                : kind == cudaMemcpyDeviceToHost ? cuMemcpyDtoHAsync(to, (CUdeviceptr)from, bytes, stream)
                : cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, stream));
}
cudaError_t cudaMemset(void *to, int value, size_t bytes) { return DRIVER(cuMemsetD8Async((CUdeviceptr)to, value, bytes, NULL)); }
cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    return DRIVER(cuMemsetD8Async((CUdeviceptr)to, value, bytes, stream));
}
