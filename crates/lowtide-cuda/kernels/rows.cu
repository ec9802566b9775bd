// SOFTMAX or normalisation of rows. A power of two of `lanes` share a row: part of a warp, or else the whole block.
// The row is read three times, the later two from the cache.
#include "common.cuh"

struct Args {
    const Input* input;
    Output* output;
    const float *scale, *bias;
    Divisor lanes;
    u32 rows, length, logarithm, centered;
    float epsilon;
};

// Gives all of a row's lanes their largest value, or their sum.
template <bool LARGEST>
INLINE float share(float value, u32 lanes) {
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
    const int first = 4 * args.lanes.take(row), length = row < args.rows ? args.length : 0;
    const Input* input = args.input + (i64)row * args.length;
    const auto each = [&](auto visit) {
        for (int at = first; at < length; at += 4 * lanes) {
            const Quad<f32> values = load_floats(input + at, length - at);
            UNROLL for (int i = 0; i < 4; i++) if (at + i < length) visit(values.at[i]);
        }
    };

    float center = SOFTMAX ? -INFINITE : 0, total = 0;
    if (SOFTMAX || args.centered) {
        each([&](float x) { center = SOFTMAX ? fmaxf(center, x) : center + x; });
        center = SOFTMAX ? share<true>(center, lanes) : share<false>(center, lanes) / args.length;
    }
    // The largest elements, whose terms are 1, are counted apart, so that the logarithm keeps terms far below that.
    float peaks = 0;
    each([&](float x) {
        x -= center;
        if (SOFTMAX && x == 0) peaks += 1;
        else total += SOFTMAX ? expf(x) : x * x;
    });
    total = share<false>(total, lanes);
    if (SOFTMAX) peaks = share<false>(peaks, lanes);
    const float factor = 1 / (SOFTMAX ? peaks + total : sqrtf(total / args.length + args.epsilon));
    const float shift = log1pf(peaks - 1 + total);

    for (int at = first; at < length; at += 4 * lanes) {
        Quad<f32> values = load_floats(input + at, length - at);
        const Quad<f32> scale = args.scale ? *(const Quad<f32>*)(args.scale + at) : Quad<f32>{1, 1, 1, 1};
        const Quad<f32> bias = args.bias ? *(const Quad<f32>*)(args.bias + at) : Quad<f32>{};
        UNROLL for (int i = 0; i < 4; i++) {
            const float x = values.at[i] - center;
            if (SOFTMAX) values.at[i] = args.logarithm ? x - shift : expf(x) * factor;
            else values.at[i] = fmaf(x * factor, scale.at[i], bias.at[i]);
        }
        store_quad(args.output + (i64)row * args.length + at, values, length - at);
    }
}
