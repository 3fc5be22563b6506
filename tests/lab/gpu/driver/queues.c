/* Does the work of streams. A stream is a queue, with a thread of its own from the first item that cannot be done at once. */
#include "driver.h"
#include "../kernels/kernel.h"
#include <pthread.h>
#include <time.h>
#include <unistd.h>

static CUstream streams;

CUstream new_stream(CUcontext context, bool is_blocking) {
    return streams = NEW(struct CUstream_st, .context = context, .is_blocking = is_blocking, .next = streams);
}

struct mark end_of(CUstream stream) { return (struct mark){stream, stream->queued}; }
bool reached(struct mark mark) { return !mark.stream || mark.stream->done >= mark.position; }

CUresult await(struct mark mark) {
    while (!reached(mark) && !fault) await_change(true);
    return fault;
}

CUresult await_context(void) {
    for (CUstream stream = streams; stream; stream = stream->next)
        if (stream->context == current) TRY(await(end_of(stream)));
    return OK;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static bool is_frozen(const struct item *item) { return item->spoiled.freeze && !access(item->spoiled.freeze, F_OK); }

/* What the switches ask of this item. A replay of a graph comes through here like any launch. */
static void spoil(struct item *item) {
    static long records, launches;
    if (item->kind == RECORD) item->spoiled.stuck = strikes("STANDIN_STUCK", &records, 1);
    if (item->kind >= COPY) item->spoiled.delay = setting("STANDIN_SLOW", 0);
    if (item->kind >= HOST_FUNCTION) item->spoiled.fault = strikes("STANDIN_FAULT", &launches, CUDA_ERROR_ILLEGAL_ADDRESS);
    if (item->kind >= NCCL_KERNEL) item->spoiled.freeze = getenv("STANDIN_FREEZE");
}

static bool can_be_done_at_once(const struct item *item) {
    if (item->spoiled.delay || item->spoiled.stuck || item->spoiled.fault || is_frozen(item)) return false;
    return item->kind == WAIT ? reached(item->mark) : item->kind != NCCL_KERNEL && !item->function;
}

static void perform(const struct item *item, CUcontext context) {
    bool is_legal;
    switch (item->kind) {
    case WAIT:
        while (!reached(item->mark) && !fault) await_change(false);
        break;
    case RECORD:
        item->event->seconds = now();
        break;
    case COPY:
        memmove(item->target, item->source, item->bytes);
        if (item->spoiled.corrupt) *(char *)item->target ^= 1;
        break;
    case FILL:
        memset(item->target, item->value, item->bytes);
        break;
    case HOST_FUNCTION: /* one at a time, as a real driver may have it */
        while (context->in_host_function) await_change(false);
        context->in_host_function = true;
        UNLOCKED(item->function(item->target));
        context->in_host_function = false;
        break;
    case NCCL_KERNEL:
        UNLOCKED(is_legal = kernel_run(item->owned, &fault));
        if (!is_legal) fault = CUDA_ERROR_ILLEGAL_ADDRESS;
        break;
    case OTHER_KERNEL:
        if (item->function) UNLOCKED(item->function(item->target));
        break;
    }
}

static void *serve(void *argument) {
    CUstream stream = argument;
    CUcontext context = stream->context;
    pthread_setname_np(pthread_self(), "standin-gpu");
    is_stream_thread = true;
    LOCKED;
    for (;;) {
        while (!stream->first && !stream->destroyed) await_change(false);
        struct item *item = stream->first;
        if (!item) return NULL;
        if (item->spoiled.delay && !fault) UNLOCKED(usleep(item->spoiled.delay));
        while (is_frozen(item) && !fault) UNLOCKED(usleep(10000));
        while (item->spoiled.stuck && !fault) await_change(false);
        if (!fault) fault = item->spoiled.fault;
        if (!fault) perform(item, context);
        stream->first = item->next;
        stream->done++;
        free(item->owned);
        free(item);
        announce_change();
    }
}

static void append(CUstream stream, struct item item) {
    if (!stream->first && can_be_done_at_once(&item)) {
        perform(&item, stream->context);
        free(item.owned);
        return;
    }
    struct item *kept = copy_of(&item, sizeof item);
    *(stream->first ? &stream->last->next : &stream->first) = kept;
    stream->last = kept;
    stream->queued++;
    pthread_t thread;
    if (!stream->has_thread && (pthread_create(&thread, NULL, serve, stream) || pthread_detach(thread))) abort();
    stream->has_thread = true;
    announce_change();
}

/* The default stream waits for the context's blocking streams, and each of those for it. */
void enqueue(CUstream stream, struct item item) {
    CUstream standard = stream->context->standard;
    for (CUstream other = stream->is_blocking ? streams : NULL; other; other = other->next) {
        bool is_tied = other->context == stream->context && other->is_blocking && (stream == standard) != (other == standard);
        if (is_tied && other->first) append(stream, (struct item){WAIT, .mark = end_of(other)});
    }
    spoil(&item);
    append(stream, item);
    if (item.kind == RECORD) item.event->mark = end_of(stream);
}
