// Prints the highest rate, in GFLOP/s, at which one core does f32 multiply-adds on values in registers.

#include <stdio.h>
#include <time.h>

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif

typedef float Vector __attribute__((vector_size(BYTES)));

// Twelve independent sums are enough to hide the latency of two multiply-add units.
enum { SUMS = 12, STEPS = 2000000, TRIES = 50 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

int main(void) {
    volatile float unknown = 0.5f;
    double shortest = 1e9;
    for (int attempt = 0; attempt < TRIES; attempt++) {
        Vector factor = (Vector){0} + unknown, sums[SUMS];
        for (int sum = 0; sum < SUMS; sum++) sums[sum] = factor * (float)sum;
        double start = now();
        for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 12
            for (int sum = 0; sum < SUMS; sum++) sums[sum] = sums[sum] * factor + factor;
        }
        volatile Vector total = factor;
        for (int sum = 0; sum < SUMS; sum++) total += sums[sum];
        double time = now() - start;
        if (time < shortest) shortest = time;
    }
    printf("%f\n", 2.0 * SUMS * STEPS * (BYTES / sizeof(float)) / shortest / 1e9);
}
