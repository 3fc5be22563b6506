/* libcuda.so.1: what every call goes through, and the calls that are about the driver itself.
 * docs/stand-in-gpu.md lists the STANDIN_* switches. Each is read by the call that it bears on. */
#include "driver.h"
#include "../errors.h"
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static atomic_ulong changes;
static bool forked;
__thread bool is_stream_thread;
atomic_int fault;

int lock(void) { return pthread_mutex_lock(&mutex); }
void unlock(int *unused) { pthread_mutex_unlock(&mutex); }

void announce_change(void) {
    changes++;
    pthread_cond_broadcast(&changed);
}

void await_change(bool may_spin) {
    unsigned long seen = changes;
    if (may_spin && setting("STANDIN_SPIN", 0)) UNLOCKED(while (changes == seen) continue);
    else pthread_cond_wait(&changed, &mutex);
}

/* As with the real driver, the child of a process that has started CUDA cannot use it. */
static void before_fork(void) { lock(); }
static void in_parent(void) { unlock(NULL); }
static void in_child(void) { forked = started, unlock(NULL); }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(before_fork, in_parent, in_child); }

long setting(const char *name, long otherwise) {
    const char *value = getenv(name);
    return value ? atol(value) : otherwise;
}

int strikes(const char *name, long *occasions, int otherwise) {
    const char *value = getenv(name);
    if (!value || ++*occasions != atol(value)) return 0;
    return strchr(value, ':') ? atoi(strchr(value, ':') + 1) : otherwise;
}

void *copy_of(const void *bytes, size_t size) {
    void *copy = malloc(size);
    if (!copy) abort();
    return memcpy(copy, bytes, size);
}

/* As a broken driver may, this leaves half a line on the program's output. */
static void break_down(const char *call, bool crashes) {
    dprintf(STDOUT_FILENO, "stand-in: %s", call);
    if (crashes) signal(SIGSEGV, SIG_DFL), raise(SIGSEGV);
    UNLOCKED(for (;;) pause());
}

/* STANDIN_FAIL=NAME:CODE[:N], where CODE is a number, `hang` or `crash` */
static CUresult spoiled(const char *call) {
    static int uses;
    const char *value = getenv("STANDIN_FAIL");
    char name[64], code[16];
    int nth = 1;
    if (!value || sscanf(value, "%63[^:]:%15[^:]:%d", name, code, &nth) < 2) return OK;
    size_t length = strcspn(call, "_");
    if (length != strlen(name) || strncmp(call, name, length) || ++uses != nth) return OK;
    if (!strcmp(code, "hang") || !strcmp(code, "crash")) break_down(name, !strcmp(code, "crash"));
    return atoi(code);
}

CUresult refusal(const char *call, enum need need) {
    TRY(spoiled(call));
    if (is_stream_thread) return CUDA_ERROR_NOT_PERMITTED;
    if (forked || (need >= STARTED && !started)) return CUDA_ERROR_NOT_INITIALIZED;
    if (need == CONTEXT && (!current || !current->users)) return CUDA_ERROR_INVALID_CONTEXT;
    return need >= HEALTHY ? fault : OK;
}

CUresult cuDriverGetVersion(int *version) {
    ENTER(ANY_TIME);
    *version = setting("STANDIN_VERSION", CUDA_VERSION);
    return OK;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
#define NAME(driver, runtime, text) if (error == driver) return *name = #driver, OK;
    ERRORS(NAME)
    return *name = NULL, CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **string) {
#define TEXT(driver, runtime, text) if (error == driver) return *string = text, OK;
    ERRORS(TEXT)
    return *string = NULL, CUDA_ERROR_INVALID_VALUE;
}

static void *function_named(const char *name) {
    char newer[128];
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    snprintf(newer, sizeof newer, "%s_v2", name);
    void *function = dlsym(self, newer) ?: dlsym(self, name);
    dlerror();
    return function;
}

/* Gives the stand-in's one version of a function, whatever version is asked for. */
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *status) {
    *function = function_named(name);
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return OK;
}

/* NCCL 2.14 to 2.18 ask for the first version by name. */
#undef cuGetProcAddress
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags) {
    *function = function_named(name);
    return OK;
}
