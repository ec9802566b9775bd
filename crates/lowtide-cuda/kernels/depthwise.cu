// Depthwise convolution, in which each group has one input channel. The arithmetic is plain f32.
//
// Layout: the input and the output are `[N, H, W, C]`. The filter is f32 `[channels / 32, taps, 32]`.
//
// Threads: each computes four neighbouring channels of PIXELS neighbouring pixels in a row. Threads are numbered by
// channel quad first, then by run of pixels, row and image.
//
// Loops: over the window's rows, then its columns, then the thread's pixels.
//
// WIDTH and STRIDE are the window's size and stride along a row. With them, a thread loads each row's span once and its
// pixels share it. They are 0 if the window is dilated or too large to unroll. HEIGHT is the window's height if its
// rows are unrolled too, and otherwise 0. MULTIPLIED means that a group has several output channels, and ALIGNED that
// every quad of the input is whole and aligned.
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

// Reads the inputs of the four output channels from `first` on, at one pixel.
INLINE Quad<Input> read_channels(const Args& args, const Input* pixel, int first, int count) {
    if constexpr (!MULTIPLIED) return load_quad<ALIGNED>(pixel + first, count);
    Quad<Input> quad = {};
    UNROLL for (int i = 0; i < 4; i++) {
        u32 group = first + i;
        args.multiplier.divmod(group);
        if (i < count) quad.at[i] = pixel[group];
    }
    return quad;
}

// Without the second bound, the assembler spills registers to fit more blocks.
KERNEL(128, 2) {
    const Epilogue& epilogue = args.epilogue;
    u32 image = min(thread_index(), args.threads - 1);
    const int first = 4 * args.channel_quads.divmod(image), left = PIXELS * args.runs.divmod(image);
    const u32 first_pixel = image * epilogue.width.size + left;
    const int row = epilogue.height.divmod(image), width = WIDTH ? WIDTH : args.horizontal.size;
    const Channels channels = epilogue.channels(0, first);
    const float* weights = args.filter + (i64)(first / BLOCK) * args.vertical.size * width * BLOCK + first % BLOCK;
    await_earlier_steps();
    if (thread_index() >= args.threads) return;

    Quad<f32> sums[PIXELS] = {};
    const int first_x = args.horizontal.source(left, 0);
    const auto add_row = [&](int tap_y) {
        const int y = args.vertical.source(row, tap_y);
        const Input* line = args.input + args.input_strides.offset(image, y, first_x);
        const auto read = [&](int x) {
            const bool inside = args.vertical.contains(y) & args.horizontal.contains(first_x + x);
            const Input* pixel = line + x * args.input_strides.column;
            return cast_quad<f32>(read_channels(args, pixel, first, inside ? channels.count : 0));
        };
        Quad<f32> span[WIDTH ? (PIXELS - 1) * STRIDE + WIDTH : 1];
        UNROLL for (int x = 0; WIDTH && x < sizeof span / sizeof *span; x++) span[x] = read(x);
#pragma unroll(WIDTH ? WIDTH : 1)
        for (int tap_x = 0; tap_x < width; tap_x++) {
            const Quad<f32> weight = *(const Quad<f32>*)(weights + (tap_y * width + tap_x) * BLOCK);
            UNROLL for (int p = 0; p < PIXELS; p++) {
                const Quad<f32> values = WIDTH ? span[p * STRIDE + tap_x]
                                               : read(p * args.horizontal.stride + tap_x * args.horizontal.dilation);
                UNROLL for (int i = 0; i < 4; i++) sums[p].at[i] = fmaf(values.at[i], weight.at[i], sums[p].at[i]);
            }
        }
    };
#pragma unroll(HEIGHT ? HEIGHT : 1)
    for (int tap_y = 0; tap_y < (HEIGHT ? HEIGHT : args.vertical.size); tap_y++) add_row(tap_y);
    UNROLL for (int p = 0; p < PIXELS; p++) {
        if (left + p >= epilogue.width.size) break;
        epilogue.finish(first_pixel + p, channels, sums[p], epilogue.load_residual(first_pixel + p, channels));
    }
}
