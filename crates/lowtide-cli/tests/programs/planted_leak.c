/* Preloaded, it plants a leak for `lowtide soak` to find: munmap keeps every mapping of LEAK_BYTES bytes, or with
 * LEAK_SIZES the first of each size up to 1 MiB. With LEAK_DESCRIPTORS every close of a .pt file does nothing. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int munmap(void *start, size_t bytes) {
    static char seen[1 << 20];
    if (getenv("LEAK_SIZES") && bytes < sizeof seen && !seen[bytes]) {
        seen[bytes] = 1;
        return 0;
    }
    const char *kept = getenv("LEAK_BYTES");
    return kept && bytes == strtoul(kept, NULL, 10) ? 0 : (int)syscall(SYS_munmap, start, bytes);
}

int close(int descriptor) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    ssize_t length = getenv("LEAK_DESCRIPTORS") ? readlink(link, path, sizeof path - 1) : 0;
    return length > 3 && strcmp(path + length - 3, ".pt") == 0 ? 0 : (int)syscall(SYS_close, descriptor);
}
