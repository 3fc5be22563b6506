/* Streams and events. */
#include "runtime.h"

cudaError_t cudaStreamCreate(cudaStream_t *stream) { return DRIVER(cuStreamCreate(stream, 0)); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) { return DRIVER(cuStreamCreate(stream, flags)); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    return DRIVER(cuStreamCreateWithPriority(stream, flags, priority));
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return DRIVER(cuStreamDestroy(stream)); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return DRIVER(cuStreamQuery(stream)); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return DRIVER(cuStreamSynchronize(stream)); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    return DRIVER(cuStreamWaitEvent(stream, event, flags));
}
cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long *id) { return *id = (size_t)stream, OK; }
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) { return DRIVER(cuStreamGetPriority(stream, priority)); }

cudaError_t cudaEventCreate(cudaEvent_t *event) { return DRIVER(cuEventCreate(event, 0)); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return DRIVER(cuEventCreate(event, flags)); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return STARTED(cuEventDestroy(event)); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return DRIVER(cuEventRecord(event, stream)); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return DRIVER(cuEventRecordWithFlags(event, stream, flags));
}
cudaError_t cudaEventQuery(cudaEvent_t event) { return STARTED(cuEventQuery(event)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return STARTED(cuEventSynchronize(event)); }
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    return STARTED(cuEventElapsedTime(ms, start, end));
}
