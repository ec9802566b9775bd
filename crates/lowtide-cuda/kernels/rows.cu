// Softmax if SOFTMAX is set, and otherwise normalisation, along the rows of a matrix.
//
// Layout: the input and the output are contiguous `[rows, length]`. The scale and the bias have one f32 for each
// column.
//
// Threads: `lanes` threads, a power of two, share a row and take its quads in turn. They are part of a warp, or else
// the whole block.
//
// Loops: three passes over the row, of which the later two read from the cache. The first finds the maximum or the
// mean, the second sums exponentials or squares, and the third writes the results.
//
// Normalisation uses the corrected two-pass algorithm (Chan, Golub and LeVeque, 1983). A small epsilon magnifies any
// error in the mean of a nearly constant row, so the first pass only estimates the mean, as `center`. The second sums
// the deviations from that as well as their squares, which corrects the estimate. The first pass sums differences from
// the row's first element, so that a constant row's center is exact and its sum cannot overflow.
#include "common.cuh"

struct Args {
    const Input* input;
    Output* output;
    const float *scale, *bias;
    Divisor lanes;
    u32 rows, length, logarithm, centered;
    float epsilon;
};

// Gives each of a row's lanes the largest of their values, or else the sum.
template <bool LARGEST>
INLINE float all_reduce(float value, u32 lanes) {
    const auto combine = [](float a, float b) { return LARGEST ? fmaxf(a, b) : a + b; };
    for (u32 distance = min(lanes, 32u) / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
    }
    if (lanes <= 32) return value;
    float* warps = (float*)shared_memory();
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = warps[0];
    for (u32 warp = 1; warp < lanes / 32; warp++) value = combine(value, warps[warp]);
    return value;
}

KERNEL(1024) {
    await_earlier_steps();
    u32 row = thread_index();
    const u32 lanes = args.lanes.size;
    const int first = 4 * args.lanes.divmod(row), length = row < args.rows ? args.length : 0;
    const Input* input = args.input + (i64)row * args.length;
    const auto each = [&](auto visit) {
        for (int at = first; at < length; at += 4 * lanes) {
            const Quad<f32> values = load_floats(input + at, length - at);
            UNROLL for (int i = 0; i < 4; i++) if (at + i < length) visit(values.at[i]);
        }
    };

    float center = SOFTMAX ? -INFINITE : 0, total = 0;
    if (SOFTMAX || args.centered) {
        const float origin = SOFTMAX || length == 0 ? 0 : number(*input);
        each([&](float x) { center = SOFTMAX ? fmaxf(center, x) : center + (x - origin); });
        center = SOFTMAX ? all_reduce<true>(center, lanes) : origin + all_reduce<false>(center, lanes) / args.length;
    }
    // In softmax, the largest elements have terms of exactly 1. They are counted separately, so that `log1pf` keeps the
    // precision of much smaller terms.
    float peaks = 0, rest = 0;
    each([&](float x) {
        x -= center;
        if (SOFTMAX && x == 0) peaks += 1;
        else total += SOFTMAX ? expf(x) : x * x;
        rest += x;
    });
    total = all_reduce<false>(total, lanes);
    if (SOFTMAX) peaks = all_reduce<false>(peaks, lanes);
    rest = !SOFTMAX && args.centered ? all_reduce<false>(rest, lanes) / args.length : 0;
    const float factor = 1 / (SOFTMAX ? peaks + total : sqrtf(fmaf(-rest, rest, total / args.length) + args.epsilon));
    const float shift = SOFTMAX ? log1pf(peaks - 1 + total) : rest * factor;

    for (int at = first; at < length; at += 4 * lanes) {
        Quad<f32> values = load_floats(input + at, length - at);
        const Quad<f32> scale = args.scale ? *(const Quad<f32>*)(args.scale + at) : Quad<f32>{1, 1, 1, 1};
        const Quad<f32> bias = args.bias ? *(const Quad<f32>*)(args.bias + at) : Quad<f32>{};
        UNROLL for (int i = 0; i < 4; i++) {
            const float x = values.at[i] - center;
            if (SOFTMAX) values.at[i] = args.logarithm ? x - shift : expf(x) * factor;
            else values.at[i] = fmaf(fmaf(x, factor, -shift), scale.at[i], bias.at[i]);
        }
        store_quad(args.output + (i64)row * args.length + at, values, length - at);
    }
}
