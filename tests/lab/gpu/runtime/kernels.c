/* Launches. A kernel is known by its stub on the host. */
#include "runtime.h"

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
    return DRIVER(cuLaunchHostFunc(stream, function, data));
}
cudaError_t cudaGetFuncBySymbol(cudaFunction_t *function, const void *stub) { return *function = (cudaFunction_t)stub, OK; }
cudaError_t cudaFuncSetAttribute(const void *stub, enum cudaFuncAttribute attribute, int value) { return OK; }
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *out, const void *stub) {
    memset(out, 0, offsetof(struct cudaFuncAttributes, preferredShmemCarveout)); /* older callers have a shorter structure */
    return out->maxThreadsPerBlock = 1024, out->ptxVersion = out->binaryVersion = 80, OK;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *stub, int threads, size_t shared, unsigned flags) {
    return *blocks = 1, OK;
}
cudaError_t cudaLaunchKernel(const void *stub, dim3 grid, dim3 block, void **parameters, size_t shared, cudaStream_t stream) {
    return DRIVER(cuLaunchKernel((CUfunction)stub, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared, stream, parameters, NULL));
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *c, const void *stub, void **parameters) {
    CUlaunchConfig config = {c->gridDim.x, c->gridDim.y, c->gridDim.z, c->blockDim.x, c->blockDim.y, c->blockDim.z, c->dynamicSmemBytes, c->stream};
    return DRIVER(cuLaunchKernelEx(&config, (CUfunction)stub, parameters, NULL));
}

/* What nvcc's generated code calls (crt/host_runtime.h). No device code is loaded. */

static __thread struct { dim3 grid, block; size_t shared; void *stream; } pending;
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
    return pending.grid = grid, pending.block = block, pending.shared = shared, pending.stream = stream, 0;
}
cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
    return *grid = pending.grid, *block = pending.block, *shared = pending.shared, *stream = pending.stream, OK;
}
void **__cudaRegisterFatBinary(void *binary) { static void *handle; return &handle; }
void __cudaRegisterFatBinaryEnd(void) {}
void __cudaUnregisterFatBinary(void) {}
void __cudaRegisterFunction(void) {}
void __cudaRegisterVar(void) {}
char __cudaInitModule(void) { return 1; }
cudaError_t __cudaGetKernel(const void **kernel, const void *stub) { return *kernel = stub, OK; }
cudaError_t __cudaLaunchKernel(const void *stub, dim3 grid, dim3 block, void **parameters, size_t shared, cudaStream_t stream) {
    return DRIVER(cuLaunchKernel((CUfunction)stub, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared, stream, parameters, NULL));
}
