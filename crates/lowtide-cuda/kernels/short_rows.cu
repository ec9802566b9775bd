// The normalisation of rows.cu, for rows that fit in one warp's registers. It reads each row only once.
//
// Layout: the input and the output are contiguous and aligned `[rows, length]`, with at most `128 * QUADS` columns.
//
// Threads: a warp takes a whole row, of which each lane holds QUADS quads, 128 elements apart. The warp also keeps the
// scales and biases in registers, since they are more bytes than a row.
//
// Loop: over the warp's rows. It loads the next row while it computes the current one.
#include "common.cuh"

struct Args {
    const Input* input;
    Output* output;
    const float *scale, *bias;
    u32 rows, length, centered;
    float epsilon;
};

constexpr int WARPS = 4;

INLINE float sum_over_warp(Quad<f32> terms) {
    float sum = (terms.at[0] + terms.at[1]) + (terms.at[2] + terms.at[3]);
    UNROLL for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, distance);
    return sum;
}

KERNEL(32 * WARPS, 1) {
    const int first = threadIdx.x % 32 * 4;
    const auto exists = [&](int n) { return n < QUADS - 1 || first + 128 * n < args.length; };
    Quad<f32> scales[QUADS], biases[QUADS];
    UNROLL for (int n = 0; n < QUADS; n++) {
        scales[n] = args.scale ? load_quad<true>(args.scale + first + 128 * n, exists(n)) : Quad<f32>{1, 1, 1, 1};
        biases[n] = load_quad<true>(args.bias + first + 128 * n, args.bias && exists(n));
    }
    const float inverse_length = 1.0f / args.length;
    Quad<Input> next[QUADS];
    const auto fetch = [&](u32 row) {
        const Input* input = args.input + (i64)row * args.length + first;
        UNROLL for (int n = 0; n < QUADS; n++) next[n] = load_quad<true>(input + 128 * n, row < args.rows && exists(n));
    };
    await_earlier_steps();
    fetch(thread_index() / 32);

#pragma unroll 1
    for (u32 row = thread_index() / 32; row < args.rows; row += gridDim.x * WARPS) {
        Quad<f32> values[QUADS], sums = {}, rests = {}, squares = {};
        UNROLL for (int n = 0; n < QUADS; n++) values[n] = cast_quad<f32>(next[n]);
        fetch(row + gridDim.x * WARPS);
        const float origin = __shfl_sync(WHOLE_WARP, values[0].at[0], 0);
        UNROLL for (int e = 0; e < 4 * QUADS; e++) {
            sums.at[e % 4] += exists(e / 4) ? values[e / 4].at[e % 4] - origin : 0;
        }
        const float center = args.centered ? fmaf(sum_over_warp(sums), inverse_length, origin) : 0;
        UNROLL for (int e = 0; e < 4 * QUADS; e++) {
            float& x = values[e / 4].at[e % 4];
            x = exists(e / 4) ? x - center : 0;
            rests.at[e % 4] += x;
            squares.at[e % 4] = fmaf(x, x, squares.at[e % 4]);
        }
        // There is no branch between the two sums, so their shuffles overlap.
        const float rest_total = sum_over_warp(rests), square_total = sum_over_warp(squares);
        const float rest = args.centered ? rest_total * inverse_length : 0;
        const float factor = rsqrtf(fmaf(-rest, rest, square_total * inverse_length) + args.epsilon);
        const float shift = rest * factor;
        Output* output = args.output + (i64)row * args.length + first;
        UNROLL for (int n = 0; n < QUADS; n++) {
            UNROLL for (int i = 0; i < 4; i++) {
                values[n].at[i] = fmaf(fmaf(values[n].at[i], factor, -shift), scales[n].at[i], biases[n].at[i]);
            }
            if (exists(n)) *(Quad<Output>*)(output + 128 * n) = cast_quad<Output>(values[n]);
        }
    }
}
