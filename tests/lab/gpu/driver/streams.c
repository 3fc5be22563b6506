/* The API of streams, events and launches. */
#include "driver.h"
#include "../kernels/kernel.h"

/* Marks a CUfunction that came from standin_kernel. Any other is the address of a kernel's stub on the host. */
#define PLAYED (1UL << 62)

CUresult resolve(CUstream *stream) {
    if (*stream <= CU_STREAM_PER_THREAD) {
        if (!current) return CUDA_ERROR_INVALID_CONTEXT;
        if (!current->standard) current->standard = new_stream(current, true);
        *stream = current->standard;
    }
    return (*stream)->destroyed ? CUDA_ERROR_INVALID_HANDLE : OK;
}

static CUresult check(CUevent event) {
    return !event || event->destroyed ? CUDA_ERROR_INVALID_HANDLE : (CUresult)fault;
}

CUresult submit(CUstream stream, struct item item) {
    if (is_capturing(&stream->tips)) return capture(stream, item);
    TRY(forbid_implicit(stream));
    enqueue(stream, item);
    return OK;
}

/* Streams */

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    ENTER(CONTEXT);
    return *stream = new_stream(current, !(flags & CU_STREAM_NON_BLOCKING)), OK;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
    ENTER(CONTEXT);
    *stream = new_stream(current, !(flags & CU_STREAM_NON_BLOCKING));
    return (*stream)->priority = priority, OK;
}

CUresult cuStreamGetPriority(CUstream stream, int *priority) {
    ENTER(CONTEXT); TRY(resolve(&stream));
    return *priority = stream->priority, OK;
}

CUresult cuStreamDestroy(CUstream stream) {
    ENTER(CONTEXT); TRY(resolve(&stream));
    if (stream == stream->context->standard) return CUDA_ERROR_INVALID_HANDLE;
    stream->destroyed = true;
    announce_change();
    return OK;
}

CUresult cuStreamQuery(CUstream stream) {
    ENTER(CONTEXT); TRY(resolve(&stream)); TRY(forbid_capture(stream));
    return reached(end_of(stream)) ? OK : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER(CONTEXT); TRY(resolve(&stream)); TRY(forbid_capture(stream));
    return await(end_of(stream));
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    ENTER(CONTEXT); TRY(resolve(&stream)); TRY(check(event));
    if ((is_capturing(&event->tips) || is_capturing(&stream->tips)) && !(flags & CU_EVENT_WAIT_EXTERNAL)) return capture_wait(stream, event);
    return submit(stream, (struct item){WAIT, .mark = event->mark, .event = event});
}

/* Events. A thread needs no context of its own to look at one. */

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    ENTER(CONTEXT);
    return *event = NEW(struct CUevent_st, .context = current, .is_timed = !(flags & CU_EVENT_DISABLE_TIMING)), OK;
}

CUresult cuEventDestroy(CUevent event) {
    ENTER(STARTED); TRY(check(event));
    return event->destroyed = true, OK;
}

static CUresult record(CUevent event, CUstream stream, unsigned flags) {
    TRY(resolve(&stream)); TRY(check(event));
    if (event->context != stream->context) return CUDA_ERROR_INVALID_HANDLE;
    if (is_capturing(&stream->tips) && !(flags & CU_EVENT_RECORD_EXTERNAL)) return capture_record(event, stream);
    event->tips.graph = NULL;
    return submit(stream, (struct item){RECORD, .event = event});
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER(CONTEXT);
    return record(event, stream, 0);
}

CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
    ENTER(CONTEXT);
    return record(event, stream, flags);
}

static CUresult query(CUevent event) {
    TRY(check(event)); TRY(forbid_captured(event));
    return reached(event->mark) ? OK : CUDA_ERROR_NOT_READY;
}

CUresult cuEventQuery(CUevent event) {
    ENTER(STARTED);
    return query(event);
}

CUresult cuEventSynchronize(CUevent event) {
    ENTER(STARTED);
    CUresult state = query(event);
    return state == CUDA_ERROR_NOT_READY ? await(event->mark) : state;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    ENTER(STARTED); TRY(check(start)); TRY(check(end));
    if (!start->is_timed || !end->is_timed || !start->mark.stream || !end->mark.stream) return CUDA_ERROR_INVALID_HANDLE;
    TRY(query(start)); TRY(query(end));
    return *milliseconds = 1000 * (end->seconds - start->seconds), OK;
}

/* Launches */

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data) {
    ENTER(CONTEXT); TRY(resolve(&stream));
    if (!function) return CUDA_ERROR_INVALID_VALUE;
    return submit(stream, (struct item){HOST_FUNCTION, .function = function, .target = data});
}

CUfunction standin_kernel(void (*function)(void *)) { return (CUfunction)((size_t)function | PLAYED); }

static CUresult launch(const CUlaunchConfig *shape, CUfunction function, void **parameters, void **extra) {
    CUstream stream = shape->hStream;
    TRY(resolve(&stream));
    size_t threads = (size_t)shape->blockDimX * shape->blockDimY * shape->blockDimZ;
    if (!shape->gridDimX || !shape->gridDimY || !shape->gridDimZ || !threads || threads > 1024) return CUDA_ERROR_INVALID_VALUE;
    struct item item = {OTHER_KERNEL};
    if ((size_t)function & PLAYED) {
        item.function = (CUhostFn)((size_t)function & ~PLAYED);
        item.target = parameters ? *parameters : NULL;
    } else if (extra && kernel_is_modelled(function)) {
        /* NCCL 2.22 and later pass their arguments as one buffer. */
        size_t size = *(size_t *)extra[3];
        item = (struct item){NCCL_KERNEL, .owned = copy_of(extra[1], size), .bytes = size};
    }
    return submit(stream, item);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *shape, CUfunction function, void **parameters, void **extra) {
    ENTER(CONTEXT);
    return launch(shape, function, parameters, extra);
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream stream, void **parameters, void **extra) {
    ENTER(CONTEXT);
    return launch(&(CUlaunchConfig){gx, gy, gz, bx, by, bz, shared, stream}, function, parameters, extra);
}
