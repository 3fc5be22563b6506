/* What NCCL's host code hands to its kernels. The structures give the places of the fields that are read here, as
 * src/include/device.h has them in NCCL 2.22 and later. */
#pragma once
#include <stdint.h>
#include <sys/types.h>

#pragma GCC visibility push(hidden)
enum { SLOTS = 8, SIMPLE = 2, PROTOCOLS = 3, REDUCTIONS = 5, SLOT_HAS_OFFSET = 1, WORK_IN_ARGUMENTS = 0, WORK_P2P = 0 };
enum collective { ALL_GATHER, BROADCAST, ALL_REDUCE, REDUCE, REDUCE_SCATTER };
enum type { I8, U8, I32, U32, I64, U64, F16, F32, F64 };

struct slot { int mode, offset; ssize_t size; void *unused; };
struct wide_slot { int mode; ssize_t offset, size; void *unused; };
struct queue {
    char *buffers[PROTOCOLS];
    void *unused0[PROTOCOLS];
    uint64_t *tail, *head;
    int unused1[2], step_bytes;
    void *unused2[2];
    char *slots;
    uint64_t step;
    char unused3[40];
};
struct peer { struct queue send[2], recv[2]; };
struct channel { struct peer **peers; int previous, next; int *ring; };
struct communicator { int rank, ranks, unused[5], p2p_step_bytes; };
struct batch { uint32_t next : 14, unused : 1, type : 2, function : 11, more : 4, base; uint64_t works; };
struct arguments { struct communicator *communicator; uint64_t channels; uint8_t storage; uint32_t mask; char *works; struct batch batches[]; };
struct shares { size_t first, middle, last; uint64_t first_grains : 21, middle_grains : 21, last_grains : 21; };
struct transfer { char *source, *target; size_t bytes[2]; int peer[2]; uint8_t channels, base, parts[2], chunk[2], low_latency; };

/* What differs between versions. */
extern struct layout {
    int version, channel_size, wide_slots, abort_flag, ring_index, work_size, buffers, shares, types, more_rows;
    const int *rows; /* ncclDevFuncRowToId */
    void *base;
} nccl;

#define FIELD(type, base, offset) (*(type *)((char *)(base) + (offset)))

/* Finds the collective and the type of a device function, and whether it sums. */
enum collective decode(int function, int *type, int *sums);
/* Ends the process, saying that WHAT is not modelled. */
_Noreturn void refuse(const char *what);
#pragma GCC visibility pop
