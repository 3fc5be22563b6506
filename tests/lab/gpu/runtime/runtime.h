/* libcudart: the public runtime API, passed on to libcuda.so.1 as the real runtime passes it on. It is built twice, with
 * the runtime's header of CUDA 12 and of 13; the driver's is always that of 13. Functions of the header that are not
 * written out here fail aloud: see ../build. */
#pragma once
#include <cuda_runtime_api.h>
#include <string.h>

#pragma GCC visibility push(hidden)
#define OK cudaSuccess
/* Keeps an error for cudaGetLastError. */
cudaError_t note(CUresult);
/* Starts the driver, at the process's first call. */
CUresult start_driver(void);
/* The same, and gives the thread a context if it has none. */
CUresult need_context(void);
void redirect_nccl(void);
#pragma GCC visibility pop

#define STARTED(call) note(start_driver() ?: (call))
#define DRIVER(call) note(need_context() ?: (call))
