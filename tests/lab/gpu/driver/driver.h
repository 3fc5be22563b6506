/* What the parts of libcuda.so.1 share. One lock guards all of it, and these functions are called with that held. */
#pragma once
#include "../standin.h"
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC visibility push(hidden)
#define OK CUDA_SUCCESS
#define TRY(call) do { CUresult result_ = (call); if (result_) return result_; } while (0)
#define NEW(type, ...) ((type *)copy_of(&(type){__VA_ARGS__}, sizeof(type)))

/* driver.c: the way into every call, the lock, and the switches */

enum need {
    ANY_TIME,
    STARTED, /* cuInit has succeeded, in this very process */
    HEALTHY, /* and no GPU of the process has faulted */
    CONTEXT, /* and the thread has a context */
};
int lock(void);
void unlock(int *unused);
CUresult refusal(const char *call, enum need);
void await_change(bool may_spin);
void announce_change(void);
#define LOCKED __attribute__((cleanup(unlock))) int held_ = lock()
#define UNLOCKED(statement) do { unlock(NULL); statement; lock(); } while (0)
/* Opens each function of the API. The lock is held until it returns. */
#define ENTER(need) LOCKED; TRY(refusal(__func__, need))

long setting(const char *name, long otherwise);
/* For a switch N[:CODE]: counts an occasion, and gives CODE (or OTHERWISE) at the Nth since it was set, else 0. */
int strikes(const char *name, long *occasions, int otherwise);
void *copy_of(const void *bytes, size_t size);
extern __thread bool is_stream_thread;
extern atomic_int fault; /* once set, it stays, and no GPU does more work for the process */

/* devices.c */

struct CUctx_st {
    int device, users;
    bool in_host_function;
    CUstream standard;
};
extern bool started;
extern __thread CUcontext current;

/* queues.c: the work of streams. Handles are never freed, so one that was destroyed is always refused. */

struct mark { CUstream stream; unsigned long position; }; /* reached once the stream has done so many items */
struct item {
    enum { WAIT, RECORD, COPY, FILL, HOST_FUNCTION, NCCL_KERNEL, OTHER_KERNEL } kind;
    struct mark mark;         /* WAIT */
    CUevent event;            /* RECORD; and WAIT, in a graph */
    void (*function)(void *); /* HOST_FUNCTION and OTHER_KERNEL call it with the target */
    void *target;
    const void *source;
    void *owned; /* a staged copy, or the arguments of NCCL's kernel */
    size_t bytes;
    int value;
    struct { long delay; const char *freeze; int fault; bool stuck, corrupt; } spoiled; /* by the switches */
    struct item *next;
};
/* A place in a graph under capture: the nodes that the next one will depend on. */
struct tips { CUgraph graph; CUgraphNode *nodes; size_t count; };
struct CUstream_st {
    CUcontext context;
    struct item *first, *last;
    unsigned long queued, done;
    bool is_blocking, has_thread, destroyed;
    int priority;
    struct tips tips;
    CUstream next;
};
struct CUevent_st { CUcontext context; struct mark mark; double seconds; bool is_timed, destroyed; struct tips tips; };

CUstream new_stream(CUcontext, bool is_blocking);
struct mark end_of(CUstream);
bool reached(struct mark);
void enqueue(CUstream, struct item);
/* These wait on the caller's thread, and give the fault if there is one. */
CUresult await(struct mark);
CUresult await_context(void);

/* streams.c */

/* Puts the context's own stream in place of a default stream's name, and refuses one that is of no more use. */
CUresult resolve(CUstream *);
/* Adds work to a stream, or to the graph that it is captured into. */
CUresult submit(CUstream, struct item);

/* graphs.c */

bool is_capturing(const struct tips *);
CUresult capture(CUstream, struct item);
CUresult capture_record(CUevent, CUstream);
CUresult capture_wait(CUstream, CUevent);
/* Each of these refuses what a capture forbids, and then invalidates that capture. */
CUresult forbid_capture(CUstream);   /* a wait for a stream under capture, or what follows */
CUresult forbid_implicit(CUstream);  /* a use of the default stream, while a blocking stream is captured */
CUresult forbid_captured(CUevent);   /* a look at an event that was last recorded in a capture */
CUresult forbid_any_capture(void);   /* a wait for the whole context */
CUresult forbid_unsafe_call(void);   /* a call that no graph would repeat, unless the capture's mode or the thread's allows it */

/* memory.c */

/* Where the bytes at ADDRESS lie, if CUDA has allocated or registered them; else null. */
void *view(const void *address, size_t size);
#pragma GCC visibility pop
