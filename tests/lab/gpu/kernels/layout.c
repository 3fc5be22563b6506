/* Learns, from the NCCL that is loaded, how it lays out its work and numbers its device functions. */
#include "layout.h"
#include "../symbols.h"
#include "kernel.h"
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct layout nccl;

void refuse(const char *what) {
    fprintf(stderr, "stand-in: %s is not modelled\n", what);
    abort();
}

bool kernel_is_modelled(const void *function) {
    Dl_info where;
    if (!dladdr(function, &where) || !strstr(where.dli_fname, "libnccl.so")) return false;
    struct symbols symbols;
    if (!nccl.base && symbols_open(&symbols, where.dli_fname, nccl.base = where.dli_fbase)) {
        const Elf64_Sym *rows = symbols_find(&symbols, "ncclDevFuncRowToId");
        ((int (*)(int *))(symbols.base + symbols_find(&symbols, "ncclGetVersion")->st_value))(&nccl.version);
        if (rows && nccl.version >= 22200) {
            nccl.rows = (const int *)(symbols.base + rows->st_value);
            nccl.types = (rows->st_size / sizeof(int) - 17) / 165; /* 17 fixed rows, and 165 for each type */
            nccl.more_rows = (rows->st_size / sizeof(int) - 17) % 165;
            nccl.channel_size = nccl.version / 100 == 225 ? 352 : nccl.version < 23206 ? 368 : 400;
            nccl.wide_slots = nccl.version >= 23100;
            nccl.abort_flag = nccl.version < 22700 ? 56 : 48;
            nccl.ring_index = nccl.version < 22900 ? 24 : 32;
            int padded = nccl.version >= 23000 && nccl.version < 23200;
            nccl.work_size = padded ? 128 : 96;
            nccl.buffers = padded ? 24 : 8;
            nccl.shares = padded ? 80 : 56;
        }
        symbols_close(&symbols);
    }
    return nccl.rows != NULL;
}

/* A function is known by its first row in NCCL's table. */
enum collective decode(int function, int *type, int *sums) {
    int kinds = REDUCTIONS * nccl.types, row = 0;
    const struct { int kinds, algorithms, ring, gap; } parts[] = {
        [ALL_GATHER] = {1, 4, 0, 1}, [BROADCAST] = {1, 1, 0, 0}, [ALL_REDUCE] = {kinds, 6, 1, nccl.more_rows},
        [REDUCE] = {kinds, 1, 0, 0}, [REDUCE_SCATTER] = {kinds, 4, 0, 0}};
    for (int c = ALL_GATHER; c <= REDUCE_SCATTER; c++) {
        row += parts[c].gap;
        for (int kind = 0; kind < parts[c].kinds; kind++, row += parts[c].algorithms * PROTOCOLS)
            if (nccl.rows[row + parts[c].ring * PROTOCOLS + SIMPLE] == function)
                return *type = kind % nccl.types, *sums = kind < nccl.types, c;
    }
    refuse("this kernel (set NCCL_ALGO=Ring and NCCL_PROTO=Simple)");
}
