/* What the stand-in's libcuda exports besides CUDA's API, for programs that play kernels of their own. */
#pragma once
#include <cuda.h>

/* A kernel that cuLaunchKernel can launch. On the stream's thread, it calls FUNCTION with `parameters[0]` itself. */
CUfunction standin_kernel(void (*function)(void *));
/* Where such a kernel finds the bytes of device memory, even under STANDIN_GUARD. Null if they are not allocated. */
void *standin_view(const void *address, size_t size);
