// Resamples one axis by weighted sums of a few positions, which is how images are resized.
//
// Layout: the input is a strided `[outer, middle, size, inner]`, and the output is a contiguous
// `[outer, middle, positions, inner]`. `indices` and `weights` are tables `[positions, taps]`.
//
// Threads: each computes one quad of the inner axis at one output position.
//
// Loop: over the taps. An input whose weight is zero is not read, so an infinity there does not become NaN.
#include "common.cuh"

struct Args {
    const Input* input;
    PixelStrides input_strides;
    const i32* indices;
    const float* weights;
    Output* output;
    Divisor inner_quads, positions, middle;
    u32 inner, taps, threads;
};

KERNEL(256) {
    await_earlier_steps();
    u32 index = thread_index();
    if (index >= args.threads) return;
    const int first = 4 * args.inner_quads.divmod(index), count = args.inner - first;
    Output* output = args.output + (i64)index * args.inner + first;
    const i64 table = (i64)args.positions.divmod(index) * args.taps;
    const int middle = args.middle.divmod(index);
    Quad<f32> sums = {};
    for (u32 tap = 0; tap < args.taps; tap++) {
        const float weight = args.weights[table + tap];
        const i64 at = args.input_strides.offset(index, middle, args.indices[table + tap]);
        const Quad<f32> values = load_floats(args.input + at + first, weight == 0 ? 0 : count);
        UNROLL for (int i = 0; i < 4; i++) sums.at[i] = fmaf(values.at[i], weight, sums.at[i]);
    }
    store_quad(output, sums, count);
}
