// Convolution whose groups have one input channel. A thread makes four channels of PIXELS pixels in a row.
//
// WIDTH is the window's, or 0 if that is too large to unroll. With MULTIPLIED, a group has several output channels.
#include "epilogue.cuh"

constexpr int BLOCK = 32;  // The filter is `[channels / BLOCK, taps, BLOCK]`.

struct Args {
    Epilogue epilogue;
    const Input* input;
    PixelStrides input_strides;
    const float* filter;
    WindowAxis vertical, horizontal;
    Divisor channel_quads, runs, multiplier;
    u32 threads;
};

INLINE Quad<Input> read_channels(const Args& args, const Input* pixel, int first, int count) {
    if constexpr (!MULTIPLIED) return load_quad<ALIGNED>(pixel + first, count);
    Quad<Input> quad = {};
    UNROLL for (int i = 0; i < 4; i++) {
        u32 group = first + i;
        args.multiplier.take(group);
        if (i < count) quad.at[i] = pixel[group];
    }
    return quad;
}

// Left to choose its own occupancy, the assembler spills registers.
KERNEL(128, 2) {
    const Epilogue& epilogue = args.epilogue;
    u32 image = min(thread_index(), args.threads - 1);
    const int first = 4 * args.channel_quads.take(image), left = PIXELS * args.runs.take(image);
    const u32 first_pixel = image * epilogue.width.size + left;
    const int row = epilogue.height.take(image), width = WIDTH ? WIDTH : args.horizontal.size;
    const Channels channels = epilogue.channels(0, first);
    const float* weights = args.filter + (i64)(first / BLOCK) * args.vertical.size * width * BLOCK + first % BLOCK;
    await_earlier_steps();
    if (thread_index() >= args.threads) return;

    Quad<f32> sums[PIXELS] = {};
#pragma unroll(WIDTH == 3 ? 3 : 1)
    for (int tap_y = 0; tap_y < args.vertical.size; tap_y++) {
        const int y = args.vertical.source(row, tap_y);
#pragma unroll(WIDTH ? WIDTH : 1)
        for (int tap_x = 0; tap_x < width; tap_x++, weights += BLOCK) {
            const Quad<f32> weight = *(const Quad<f32>*)weights;
            UNROLL for (int p = 0; p < PIXELS; p++) {
                const int x = args.horizontal.source(left + p, tap_x);
                const bool inside = args.vertical.contains(y) & args.horizontal.contains(x);
                const Input* pixel = args.input + args.input_strides.offset(image, y, x);
                const Quad<Input> values = read_channels(args, pixel, first, inside ? channels.count : 0);
                UNROLL for (int i = 0; i < 4; i++) sums[p].at[i] = fmaf(number(values.at[i]), weight.at[i], sums[p].at[i]);
            }
        }
    }
    UNROLL for (int p = 0; p < PIXELS; p++) {
        if (left + p >= epilogue.width.size) break;
        epilogue.finish(first_pixel + p, channels, sums[p], epilogue.load_residual(first_pixel + p, channels));
    }
}
