/* Small programs with known memory habits, for `lowtide watch`.
 *
 *   patterns NAME SECONDS
 *
 * Each does its steps by the clock, and catches up if it falls behind, so its rate is true on a busy machine too.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { STEPS_PER_SECOND = 64, KIB = 1 << 10, MIB = 1 << 20 };

static int steps;

static char *mapped(size_t bytes, int sharing) {
    return memset(mmap(NULL, bytes, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0), 1, bytes);
}

static void run(void (*step)(int)) {
    struct timespec start;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int index = 0; index < steps; ++index) {
        step(index);
        long long nanoseconds = start.tv_nsec + (index + 1) * 1000000000LL / STEPS_PER_SECOND;
        struct timespec due = {start.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
    }
}

static void start_thread(void *(*body)(void *)) {
    pthread_t thread;
    pthread_create(&thread, NULL, body, NULL);
}

static void flat(int index) {
    if (index == 0) mapped(4 * MIB, MAP_PRIVATE);
    free(memset(malloc(64 * KIB), 1, 64 * KIB));
}

/* 4 MiB a second. */
static void malloc_leak(int index) {
    for (int block = 0; block < 4; ++block) memset(malloc(16 * KIB), index, 16 * KIB);
}

static void warm_up(int index) {
    if (index < steps * 2 / 5) malloc_leak(index);
}

/* A start that takes far more than the leak does, and of another kind. */
static void leak_after_start(int index) {
    if (index < steps / 6) mapped(MIB, MAP_PRIVATE);
    malloc_leak(index);
}

/* 8 MiB a second. */
static void mapping_leak(int index) { mapped(128 * KIB, MAP_PRIVATE); }

static void *leak_in_thread(void *unused) { return run(malloc_leak), unused; }

/* The main thread leaves, and another leaks 4 MiB a second. */
static void arena_leak(int index) {
    start_thread(leak_in_thread);
    pthread_exit(NULL);
}

static void *wait_for_ever(void *unused) {
    for (;;) pause();
}

static void *end_at_once(void *unused) { return unused; }

/* These three leak 16 a second. */
static void thread_leak(int index) {
    if (index % 4 == 0) start_thread(wait_for_ever);
}

static void unjoined(int index) {
    if (index % 4 == 0) start_thread(end_at_once);
}

static void descriptor_leak(int index) {
    if (index % 4 == 0) open("/dev/null", O_RDONLY);
}

/* Teeth of 12 MiB, each 0.75 seconds long. */
static void sawtooth(int index) {
    static char *blocks[48];
    blocks[index % 48] = mapped(256 * KIB, MAP_PRIVATE);
    for (int block = 0; index % 48 == 47 && block < 48; ++block) munmap(blocks[block], 256 * KIB);
}

/* Three children share 32 MiB of private pages and 16 MiB of shared ones with it, and touch them all. */
static void sharing(int index) {
    if (index > 0) return;
    mapped(32 * MIB, MAP_PRIVATE);
    char *shared = mapped(16 * MIB, MAP_SHARED);
    for (int child = 0; child < 3; ++child) {
        if (fork() == 0) {
            memset(shared, 2, 16 * MIB);
            break;
        }
    }
}

/* Children of 8 MiB come and go. */
static void passing_children(int index) {
    while (waitpid(-1, NULL, WNOHANG) > 0) continue;
    if (index % 32 == 0 && fork() == 0) {
        mapped(8 * MIB, MAP_PRIVATE);
        usleep(250000);
        _exit(0);
    }
}

/* A grandchild whose parent has gone leaks 4 MiB a second. */
static void orphan_leak(int index) {
    if (index > 0 || fork() != 0) return;
    if (fork() == 0) run(malloc_leak);
    _exit(0);
}

/* It leaks 4 MiB a second, and lets only a privileged process read its mappings. */
static void secretive(int index) {
    prctl(PR_SET_DUMPABLE, 0);
    malloc_leak(index);
}

#define PATTERN(name) \
    if (strcmp(arguments[1], #name) == 0) return run(name), 0

int main(int count, char **arguments) {
    if (count < 3) return 2;
    steps = (int)(atof(arguments[2]) * STEPS_PER_SECOND);
    PATTERN(flat);
    PATTERN(warm_up);
    PATTERN(malloc_leak);
    PATTERN(leak_after_start);
    PATTERN(mapping_leak);
    PATTERN(arena_leak);
    PATTERN(thread_leak);
    PATTERN(unjoined);
    PATTERN(descriptor_leak);
    PATTERN(sawtooth);
    PATTERN(sharing);
    PATTERN(passing_children);
    PATTERN(orphan_leak);
    PATTERN(secretive);
    return 2;
}
