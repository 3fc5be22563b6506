/* A launch, unrolled into slices, each of which takes a slot from a queue, or fills one, or both. The slices of one piece
 * of work on one channel are a lane. Lanes advance independently, as a GPU's blocks and warps do. */
#pragma once
#include "layout.h"

#pragma GCC visibility push(hidden)
struct slice {
    struct queue *in, *out;
    const char *source;
    char *target;
    size_t bytes, step_bytes;
    int steps, round_to, sums, type;
};
struct lane { struct slice *slices; size_t count, done; int channel, turn; };
struct launch { struct lane *lanes; size_t count; };

static inline long least(long a, long b) { return a < b ? a : b; }
static inline long round_up(long a, long b) { return (a + b - 1) / b * b; }

/* The caller frees the lanes and their slices. */
struct launch plan(const struct arguments *);
#pragma GCC visibility pop
