// Weighted sums of a few positions along one axis. A thread makes four elements of the inner axis.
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
    const int first = 4 * args.inner_quads.take(index), count = args.inner - first;
    Output* output = args.output + (i64)index * args.inner + first;
    const i64 table = (i64)args.positions.take(index) * args.taps;
    const int middle = args.middle.take(index);
    Quad<f32> sums = {};
    for (u32 tap = 0; tap < args.taps; tap++) {
        const float weight = args.weights[table + tap];
        const i64 at = args.input_strides.offset(index, middle, args.indices[table + tap]);
        const Quad<f32> values = load_floats(args.input + at + first, weight == 0 ? 0 : count);
        UNROLL for (int i = 0; i < 4; i++) sums.at[i] = fmaf(values.at[i], weight, sums.at[i]);
    }
    store_quad(output, sums, count);
}
