/* What stands in for NCCL's kernels. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>

#pragma GCC visibility push(hidden)
/* Whether FUNCTION, the host's stub of a kernel, belongs to a version of NCCL whose kernels are modelled.
 * Only one thread at a time may ask. */
bool kernel_is_modelled(const void *function);
/* Does the kernel's work, until that is done, NCCL raises its abort flag, or FAULT is set.
 * Returns false if the kernel comes to a buffer that is not CUDA's memory. */
bool kernel_run(const void *arguments, const atomic_int *fault);
#pragma GCC visibility pop
