/* Plays the device's side of NCCL's Simple protocol, on the queues that real NCCL has connected. So the bytes go through
 * NCCL's own transports and proxy threads, and a kernel waits for just what a real one would wait for. */
#include "kernel.h"
#include "../standin.h"
#include "plan.h"
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A queue that a proxy thread serves has a note for each slot: where its bytes lie, and how many there are. */
#define NOTE(type, queue) (((volatile struct type *)(queue)->slots)[(queue)->step % SLOTS])

static char *slot_of(struct queue *queue, size_t step_bytes) {
    char *buffer = queue->buffers[SIMPLE];
    if (queue->slots && nccl.wide_slots && NOTE(wide_slot, queue).mode == SLOT_HAS_OFFSET) return buffer + NOTE(wide_slot, queue).offset;
    if (queue->slots && !nccl.wide_slots && NOTE(slot, queue).mode == SLOT_HAS_OFFSET) return buffer + NOTE(slot, queue).offset;
    return buffer + queue->step % SLOTS * step_bytes;
}

/* Sums of 16-bit and 8-bit floats, and all other reductions, keep the received value. */
static void combine(const struct slice *slice, char *result, const char *received) {
#define SUM(T) for (size_t i = 0; i < slice->bytes / sizeof(T); i++) ((T *)result)[i] = ((T *)received)[i] + ((T *)slice->source)[i]; return
    if (received && slice->source && slice->sums) switch (slice->type) {
        case I8: case U8: SUM(uint8_t);
        case I32: case U32: SUM(uint32_t);
        case I64: case U64: SUM(uint64_t);
        case F32: SUM(float);
        case F64: SUM(double);
    }
    memmove(result, received ? received : slice->source, slice->bytes);
}

static int try_slice(const struct slice *slice) {
    struct queue *in = slice->in, *out = slice->out;
    if (in && __atomic_load_n(in->tail, __ATOMIC_ACQUIRE) < in->step + slice->steps) return 0;
    if (out && __atomic_load_n(out->head, __ATOMIC_ACQUIRE) + SLOTS < out->step + slice->steps) return 0;
    char *result = out ? slot_of(out, slice->step_bytes) : slice->target;
    combine(slice, result, in ? slot_of(in, slice->step_bytes) : NULL);
    if (out && slice->target) memcpy(slice->target, result, slice->bytes);
    if (out && out->slots) *(nccl.wide_slots ? &NOTE(wide_slot, out).size : &NOTE(slot, out).size) = slice->bytes;
    if (out) __atomic_store_n(out->tail, out->step += slice->steps, __ATOMIC_RELEASE);
    if (in) __atomic_store_n(in->head, in->step += slice->steps, __ATOMIC_RELEASE);
    return 1;
}

/* A piece of work begins at a whole number of chunks, on each of its queues. */
static void align_queues(const struct lane *lane) {
    for (const struct slice *s = lane->slices; s < lane->slices + lane->count; s++) {
        if (s->out) s->out->step = round_up(s->out->step, s->round_to);
        if (s->in) __atomic_store_n(s->in->head, s->in->step = round_up(s->in->step, s->round_to), __ATOMIC_RELEASE);
    }
}

static bool is_allocated(const void *buffer, size_t bytes) { return !buffer || !bytes || standin_view(buffer, bytes); }

static bool touches_only_cuda_memory(const struct launch *launch) {
    for (const struct lane *lane = launch->lanes; lane < launch->lanes + launch->count; lane++)
        for (const struct slice *s = lane->slices; s < lane->slices + lane->count; s++)
            if (!is_allocated(s->source, s->bytes) || !is_allocated(s->target, s->bytes)) return false;
    return true;
}

bool kernel_run(const void *bytes, const atomic_int *fault) {
    const struct arguments *arguments = bytes;
    volatile uint32_t *aborted = FIELD(uint32_t *, arguments->communicator, nccl.abort_flag);
    struct launch launch = plan(arguments);
    bool is_legal = touches_only_cuda_memory(&launch);

    for (int waiting = is_legal, pause = 20; waiting && !*aborted && !*fault;) {
        int moved = 0;
        const struct lane *open = NULL; /* the first unfinished lane of the channel at hand */
        waiting = 0;
        for (struct lane *lane = launch.lanes; lane < launch.lanes + launch.count; lane++) {
            if (lane->done == lane->count || (open && open->channel == lane->channel && open->turn != lane->turn)) continue;
            if (!lane->done) align_queues(lane);
            while (lane->done < lane->count && try_slice(&lane->slices[lane->done])) lane->done++, moved = 1;
            if (lane->done < lane->count) waiting = 1, open = lane;
        }
        if (moved) pause = 20;
        else if (waiting) usleep(pause = least(pause * 2, 2000));
    }
    for (size_t i = 0; i < launch.count; i++) free(launch.lanes[i].slices);
    free(launch.lanes);
    return is_legal;
}
