/* Unrolls NCCL's Ring algorithm, and its sends and receives, into slices. */
#include "plan.h"
#include <stdlib.h>

static const int type_size[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

static struct lane *add_lane(struct launch *launch, int channel, int turn) {
    launch->lanes = realloc(launch->lanes, ++launch->count * sizeof *launch->lanes);
    launch->lanes[launch->count - 1] = (struct lane){.channel = channel, .turn = turn};
    return &launch->lanes[launch->count - 1];
}

/* Adds a chunk of ELEMENTS as HOW.round_to / HOW.steps slices. Empty ones count too. */
static void add_chunk(struct lane *lane, struct slice how, long elements) {
    long size = type_size[how.type], slices = how.round_to / how.steps, done = 0;
    if (elements < 0) elements = 0;
    long each = round_up(elements, 16 * slices) / slices, floor = how.step_bytes / size * how.steps / 32;
    lane->slices = realloc(lane->slices, (lane->count + slices) * sizeof how);
    for (long i = 0; i < slices; i++) {
        struct slice *slice = &lane->slices[lane->count++];
        *slice = how;
        slice->bytes = least(each > floor ? each : floor, elements - done) * size;
        if (how.source) slice->source += done * size;
        if (how.target) slice->target += done * size;
        done += slice->bytes / size;
    }
}

static void plan_collective(struct lane *lane, struct communicator *comm, struct channel *channel, int function, char *work) {
    struct slice how = {0};
    enum collective collective = decode(function, &how.type, &how.sums);
    long size = type_size[how.type], ranks = comm->ranks;
    int lowest = FIELD(uint8_t, work, 0), highest = FIELD(uint8_t, work, 1), root = FIELD(int, work, 4);
    char *target = FIELD(char *, work, nccl.buffers), *source = FIELD(char *, work, nccl.buffers + 8);
    struct shares *shares = &FIELD(struct shares, work, nccl.shares);
    long total = shares->first + shares->middle * (highest - lowest - 1) + shares->last;
    long begin = 0, count = shares->first, chunk = shares->first_grains;
    if (lane->channel != lowest) {
        begin = shares->first + shares->middle * (lane->channel - lowest - 1);
        count = lane->channel == highest ? shares->last : shares->middle;
        chunk = lane->channel == highest ? shares->last_grains : shares->middle_grains;
    }
    chunk *= 512 / size;
    struct queue *in = &channel->peers[channel->previous]->recv[0], *out = &channel->peers[channel->next]->send[0];
    int rooted = collective == BROADCAST || collective == REDUCE;
    how.steps = rooted ? 1 : 2, how.round_to = rooted ? 1 : 4, how.step_bytes = out->step_bytes;

/* A hop receives or not, sends or not, and reads and writes the user's buffers at an element, or not at all (-1). */
#define HOP(receives, sends, from, to, elements) do { \
        long from_ = (from), to_ = (to); \
        how.in = (receives) ? in : NULL, how.out = (sends) ? out : NULL; \
        how.source = from_ < 0 ? NULL : source + from_ * size, how.target = to_ < 0 ? NULL : target + to_ * size; \
        add_chunk(lane, how, elements); \
    } while (0)

    for (long done = 0; done < count; done += collective == ALL_REDUCE ? ranks * chunk : chunk) {
        long at = begin + done, left = count - done, elements = least(chunk, left);
        switch (collective) {
        case ALL_REDUCE: /* once round the ring to reduce, and once more to spread */
            if (left < ranks * chunk) chunk = round_up(round_up(left, ranks) / ranks, 16 / size);
            for (long hop = 0; hop < 2 * ranks - 1; hop++) {
                long piece = (FIELD(int, channel, nccl.ring_index) + 2 * ranks - 1 - hop) % ranks * chunk;
                HOP(hop > 0, hop < 2 * ranks - 2, hop < ranks ? at + piece : -1, hop >= ranks - 1 ? at + piece : -1,
                    least(chunk, left - piece));
            }
            break;
        case ALL_GATHER:
            for (long hop = 0; hop < ranks; hop++)
                HOP(hop > 0, hop < ranks - 1, hop ? -1 : at, at + channel->ring[(ranks - hop) % ranks] * total, elements);
            break;
        case REDUCE_SCATTER:
            for (long hop = 0; hop < ranks; hop++)
                HOP(hop > 0, hop < ranks - 1, at + channel->ring[ranks - 1 - hop] * total, hop == ranks - 1 ? at : -1, elements);
            break;
        case BROADCAST:
            HOP(comm->rank != root, channel->next != root, comm->rank == root ? at : -1, at, elements);
            break;
        case REDUCE:
            HOP(channel->previous != root, comm->rank != root, at, comm->rank == root ? at : -1, elements);
            break;
        }
    }
}

static void plan_transfer(struct launch *launch, struct communicator *comm, struct channel *channel, int id, int turn, struct transfer *work) {
    int part = (id - work->base) & (work->channels - 1);
    if (nccl.version < 22800) { /* parts are dealt to channels with their bits reversed */
        int reversed = 0;
        for (int bit = 1; bit < work->channels; bit *= 2) reversed = reversed * 2 + !!(part & bit);
        part = reversed;
    }
    for (int receives = 0; receives < 2; receives++) {
        if (part >= work->parts[receives]) continue;
        int to_self = work->peer[0] == comm->rank;
        if (to_self && receives) continue;
        if (!to_self && work->low_latency >> receives & 1) refuse("the LL protocol (set NCCL_P2P_LL_THRESHOLD=-1)");
        long bytes = work->bytes[receives], parts = work->parts[receives], share = round_up(round_up(bytes, parts) / parts, 4096);
        long at = least(part * share, bytes), end = least(at + share, bytes), exponent = work->chunk[receives] >> 3;
        long chunk = to_self ? bytes : exponent ? (8L + (work->chunk[receives] & 7)) << (exponent - 1) : work->chunk[receives];
        struct lane *lane = add_lane(launch, id, turn);
        do {
            struct slice how = {.steps = 1, .round_to = 1, .step_bytes = comm->p2p_step_bytes};
            if (receives || to_self) how.target = work->target + at;
            if (!receives) how.source = work->source + at;
            if (receives) how.in = &channel->peers[work->peer[1]]->recv[1];
            else if (!to_self) how.out = &channel->peers[work->peer[0]]->send[1];
            add_chunk(lane, how, least(chunk, end - at));
        } while ((at += chunk) < end);
    }
}

struct launch plan(const struct arguments *arguments) {
    struct communicator *comm = arguments->communicator;
    char *channels = FIELD(char *, comm, nccl.abort_flag + 8);
    struct launch launch = {0};

    for (int id = 0, block = 0; id < 64; id++) {
        if (!(arguments->channels >> id & 1)) continue;
        struct channel *channel = (struct channel *)(channels + id * nccl.channel_size);
        int turn = 0;
        for (const struct batch *batch = &arguments->batches[block++];; batch += batch->next, turn++) {
            for (int i = 0; i < 64; i++) {
                if (!(batch->works >> i & 1)) continue;
                uint32_t offset = batch->base + i * (batch->type == WORK_P2P ? 48 : nccl.work_size);
                char *work = arguments->storage == WORK_IN_ARGUMENTS ? (char *)arguments + offset : arguments->works + (offset & arguments->mask);
                if (batch->type == WORK_P2P) plan_transfer(&launch, comm, channel, id, turn, (struct transfer *)work);
                else plan_collective(add_lane(&launch, id, turn++), comm, channel, batch->function, work);
            }
            if (!batch->next) break;
        }
    }
    return launch;
}
