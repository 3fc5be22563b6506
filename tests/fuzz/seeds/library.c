/* A library with one of each thing that ibtrace looks for in an ELF file. It is never run.
 *
 * for cpu in x86_64 aarch64; do
 *     $cpu-linux-gnu-gcc -O2 -shared -fPIC -nostdlib -ftls-model=initial-exec -fno-ipa-icf \
 *         -Wl,-z,noseparate-code,-z,norelro,-z,max-page-size=16,--build-id=none -o library.$cpu.so library.c
 * done
 */
extern int outside(void *), connect(int, void *, int);

static __thread int error;
char _r_debug[40];

int *__errno_location(void) { return &error; }
void _dl_debug_state(void) {}
void *verbs_open_device(void *device) { return outside(device) ? 0 : device; }
int listen(int socket, int queue) { return connect(socket, 0, queue) + 1; }
int ncclGetVersion(int *version) { return version ? (*version = 22005, 0) : 4; }

static __attribute__((cold, noinline)) int give_up(int code) { return outside(&code) + code; }

int cuStreamSynchronize(void *stream) { return stream ? outside(stream) : give_up(1); }
int ibv_get_cq_event(int (**channel)(void)) { return channel ? (*channel)() : -1; }

int ncclCommAbort(int bytes) {
    char room[bytes];
    while (outside(room))
        if (room[0]) return give_up(room[1]);
    return 0;
}

/* Its frame is found by an expression. */
int cuInit(void *flags) {
    __asm__(".cfi_escape 0x0f, 5, 0x96, 0x96, 0x96, 0x77, 8");
    return flags != 0;
}

int caller(void) __asm__("_ZN4c10d8TCPStore4waitISt6vectorIiEEEvT_");
int caller(void) { return give_up(2) * 3; }
