/* The job whose CPU time the overhead benchmarks take. It is linked with the real libcuda, NCCL and
 * libibverbs, and calls their real entry points. There is no GPU or NIC, so where an entry point
 * passes the call on to a driver, that driver is a function which succeeds at once.
 *
 * It prints how many rounds it computes before a launch. Then it reads orders, and
 * answers each with the CPU time that it took, in nanoseconds:
 *   FUNCTION N   N calls
 *   train N      N steps of a trainer, of which 200 take a second
 *   rush N       the same steps, with no work between the calls
 *   rounds N     compute so many instead
 *   churn N      N threads, one after another, that make, use and destroy an event */
#define _GNU_SOURCE
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

int cuEventCreate(void **event, unsigned flags);
int cuEventDestroy_v2(void *event);
int cuEventRecord(void *event, void *stream);
int cuEventQuery(void *event);
int cuStreamWaitEvent(void *stream, void *event, unsigned flags);
int cuStreamIsCapturing(void *stream, int *status);
int cuMemGetAllocationGranularity(size_t *granularity, const void *properties, int option);
int cuLaunchKernel(void *f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, void *stream, void **parameters, void **extra);
int ncclGetVersion(int *version);
int ncclGroupStart(void);
int ncclAllReduce(const void *send, void *receive, size_t count, int type, int op, void *comm, void *stream);
int ncclCommGetAsyncError(void *comm, int *error);

#ifdef STANDIN_NCCL
/* Real NCCL makes no communicator without a GPU. Like its functions, these begin with a `push`. */
#define STANDIN __attribute__((noipa, optimize("O0")))
STANDIN int ncclAllReduce(const void *send, void *receive, size_t count, int type, int op, void *comm, void *stream) {
    return 0;
}
STANDIN int ncclCommGetAsyncError(void *comm, int *error) { return *error = 0; }
#endif

enum { LAUNCHES = 100, STEPS_A_SECOND = 200, EVENTS = 64 };
#define STREAM ((void *)0x5100)
#define NCCL_STREAM ((void *)0x5200)
#define COMM ((void *)0xc000)

static void *event(long number) { return (void *)(0xe000 + 16 * (number % EVENTS)); }

static void need(int holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "job: %s\n", what);
        exit(1);
    }
}

static int64_t cpu_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

static int succeed(void) { return 0; }

static int create_event(void **made) {
    static uintptr_t next = 0x100000;
    *made = (void *)(next += 16);
    return 0;
}

/* Each export of libcuda goes on by `call *slot(%rip)`. */
static void replace_driver(void *export, void *driver) {
    const uint8_t *call = memmem(export, 64, "\xff\x15", 2);
    need(call != NULL, "an export of libcuda calls through no table");
    int32_t distance;
    memcpy(&distance, call + 2, sizeof distance);
    void **slot = (void **)(call + 6 + distance);
    need(!mprotect((void *)((uintptr_t)slot & ~4095UL), 4096, PROT_READ | PROT_WRITE), "mprotect");
    *slot = driver;
}

static struct ibv_srq *create_srq(void) {
    static struct ibv_srq made;
    return &made;
}

/* libibverbs finds a provider's functions in the private part of the context. Here all are `driver`. */
static struct ibv_context *context_of(void *driver) {
    enum { FUNCTIONS = 256 };
    static struct ibv_device device = {.name = "bench0"};
    void **provider = calloc(FUNCTIONS, sizeof *provider);
    struct verbs_context *context = calloc(1, sizeof *context);
    need(provider && context, "no memory");
    for (int at = 0; at < FUNCTIONS; at++)
        provider[at] = driver;
    context->priv = (void *)provider;
    context->context.device = &device;
    return &context->context;
}

/* Work that takes the same number of cycles each time. */
static void compute(long rounds) {
    uint64_t word = 1;
    while (rounds--) {
        word = word * 0x9e3779b97f4a7c15 + 1;
        __asm__ volatile("" : "+r"(word));
    }
}

static atomic_long enqueued;
static atomic_int training;

/* As PyTorch's does: ten times a second, it asks after each collective that it has not seen end. */
static void *watchdog(void *unused) {
    long seen = 0;
    for (int last = 0; !last;) {
        usleep(100000);
        last = !training;
        for (int error; seen < enqueued; seen++)
            need(!ncclCommGetAsyncError(COMM, &error) && !cuEventQuery(event(seen)), "a poll failed");
    }
    return unused;
}

/* A step has 100 launches, 10 event and stream calls, and a collective. */
static void train(long steps, long rounds) {
    pthread_t thread;
    enqueued = 0;
    training = 1;
    need(!pthread_create(&thread, NULL, watchdog, NULL), "no thread");
    for (long step = 0; step < steps; step++) {
        int status = 0, failed = 0;
        void *ready = (void *)0xd000, *own = (void *)0xd010;
        for (int launch = 0; launch < LAUNCHES; launch++) {
            compute(rounds);
            failed |= cuLaunchKernel((void *)0xf000, 128, 1, 1, 256, 1, 1, 0, STREAM, NULL, NULL);
        }
        failed |= cuStreamIsCapturing(STREAM, &status) | cuEventRecord(ready, STREAM);
        failed |= cuStreamWaitEvent(NCCL_STREAM, ready, 0) | cuStreamIsCapturing(NCCL_STREAM, &status);
        failed |= ncclAllReduce(&status, &status, 1 << 20, 7, 0, COMM, NCCL_STREAM);
        failed |= cuEventRecord(own, NCCL_STREAM) | cuStreamWaitEvent(STREAM, own, 0);
        failed |= cuEventRecord(event(step), NCCL_STREAM);
        failed |= cuStreamWaitEvent(STREAM, event(step), 0);
        failed |= cuEventQuery(ready) | cuStreamIsCapturing(STREAM, &status);
        need(!failed, "a step failed");
        enqueued++;
    }
    training = 0;
    pthread_join(thread, NULL);
}

static void *short_life(void *unused) {
    void *own;
    need(!cuEventCreate(&own, 2) && !cuEventRecord(own, STREAM), "no event");
    need(!cuEventQuery(own) && !cuEventQuery(own) && !cuEventDestroy_v2(own), "a poll failed");
    return unused;
}

/* The rounds of `compute` that take a launch's share of a second. */
static long calibrate(void) {
    const long rounds = 10000000;
    int64_t least = INT64_MAX;
    for (int trial = 0; trial < 10; trial++) {
        int64_t start = cpu_ns();
        compute(rounds);
        int64_t took = cpu_ns() - start;
        least = took < least ? took : least;
    }
    return rounds * (1000000000L / STEPS_A_SECOND / LAUNCHES) / least;
}

int main(void) {
    void *exports[] = {cuEventDestroy_v2,   cuEventRecord,  cuEventQuery,                 cuStreamWaitEvent,
                       cuStreamIsCapturing, cuLaunchKernel, cuMemGetAllocationGranularity};
    for (size_t at = 0; at < sizeof exports / sizeof *exports; at++)
        replace_driver(exports[at], succeed);
    replace_driver(cuEventCreate, create_event);
    struct ibv_qp qp = {.context = context_of(succeed), .qp_num = 17, .qp_type = IBV_QPT_RC};
    struct ibv_pd pd = {.context = context_of(create_srq)};
    struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_RTS, .timeout = 20, .retry_cnt = 7, .rnr_retry = 7};
    const int mask = IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                     IBV_QP_MAX_QP_RD_ATOMIC;
    struct ibv_srq_init_attr queue = {.attr = {.max_wr = 512, .max_sge = 1}};
    const uint32_t properties[8] = {1, 1, 1, 0};
    size_t size = 0;
    int version;
    long rounds = calibrate(), count;
    pthread_t thread;
    char order[64];

    for (printf("%ld\n", rounds), fflush(stdout); scanf("%63s %ld", order, &count) == 2; fflush(stdout)) {
        int64_t start = cpu_ns();
#define ON(name, body)        \
    if (!strcmp(order, name)) \
        for (; count; count--) body;
        ON("cuEventQuery", cuEventQuery(event(0)))
        ON("cuEventRecord", cuEventRecord(event(count), STREAM))
        ON("cuMemGetAllocationGranularity", cuMemGetAllocationGranularity(&size, properties, 0))
        ON("ncclGetVersion", ncclGetVersion(&version))
        ON("ncclGroupStart", ncclGroupStart())
        ON("ncclAllReduce", ncclAllReduce(&size, &size, 1, 7, 0, NULL, STREAM))
        ON("ibv_fork_init", ibv_fork_init())
        ON("ibv_modify_qp", ibv_modify_qp(&qp, &attributes, mask))
        ON("ibv_create_srq", ibv_create_srq(&pd, &queue))
        ON("churn", need(!pthread_create(&thread, NULL, short_life, NULL) && !pthread_join(thread, NULL), "no thread"))
        if (!strcmp(order, "train"))
            train(count, rounds);
        else if (!strcmp(order, "rounds"))
            rounds = count;
        else if (!strcmp(order, "rush"))
            train(count, 0);
        else
            need(count == 0, "no such order");
        printf("%ld\n", (long)(cpu_ns() - start));
    }
    return 0;
}
