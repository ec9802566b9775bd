/* Each test prints one line that starts with "passed", "failed" or "skipped", which run.sh counts.
 * The programs run in the repository's root. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <lowtide.h>

#define DIGITS "examples/digits/digits.pt"
#define VIDEO "examples/digits/digits.mp4"
#define NESTED "crates/lowtide-c/tests/fixtures/nested.pt"
#define CHAIN "crates/lowtide-c/tests/fixtures/chain.onnx"

#define CHECK(...) check((__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)
#define RUN(test) (test(), finish(#test))

static bool is_failing;

static inline bool check(bool holds, const char *text, const char *file, int line) {
    if (!holds) printf("  %s:%d: %s\n", file, line, text);
    is_failing |= !holds;
    return holds;
}

static inline void finish(const char *name) {
    printf("%s %s\n", is_failing ? "failed" : "passed", name);
    fflush(stdout);
    is_failing = false;
}

static inline bool are_close(const float *got, const float *expected, size_t count, float tolerance) {
    for (size_t index = 0; index < count; ++index) {
        if (!got || !(fabsf(got[index] - expected[index]) <= tolerance)) {
            printf("  element %zu is %g, not %g\n", index, got ? got[index] : NAN, expected[index]);
            return false;
        }
    }
    return true;
}

/* An RGB picture whose rows are further apart than they are long. */
enum { PICTURE_HEIGHT = 20, PICTURE_WIDTH = 24, PICTURE_PITCH = 101, PICTURE_BYTES = PICTURE_HEIGHT * PICTURE_PITCH };

static inline void draw_picture(uint8_t *pixels) {
    memset(pixels, 0xEE, PICTURE_BYTES);
    for (int y = 0; y < PICTURE_HEIGHT; ++y) {
        for (int at = 0; at < 3 * PICTURE_WIDTH; ++at) {
            const int x = at / 3, channel = at % 3;
            pixels[y * PICTURE_PITCH + at] = (uint8_t)(7 * x + 13 * y + 50 * channel + x * y);
        }
    }
}

/* Whether these are the ten probabilities that PyTorch gives for that picture with DIGITS. */
static inline bool are_answers(const float *got) {
    const float answers[10] = {
#include "fixtures/answers.inc"
    };
    return are_close(got, answers, 10, 1e-4f);
}
