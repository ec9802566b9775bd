// Max pooling, or average pooling if AVERAGE is set.
//
// Layout: the input and the output are `[N, H, W, C]`. With ALIGNED, every quad of the input is whole and aligned.
//
// Threads: each computes four channels of one output pixel. They are numbered by channel quad first, then by column,
// row and image.
//
// Loops: over the rows and then the columns of the part of the window that lies inside the input.
#include "operators.cuh"

struct Args {
    const Input* input;
    PixelStrides input_strides;
    Output* output;
    PixelStrides output_strides;
    WindowAxis vertical, horizontal;
    Divisor channel_quads, width, height;
    u32 channels, count_padding, threads;
};

// The number of taps of the window at `position` whose index in the input is below `limit`.
INLINE int taps_before(const WindowAxis& axis, int position, int limit) {
    const int distance = max(limit - axis.source(position, 0), 0);
    return min(axis.dilation == 1 ? distance : (distance + axis.dilation - 1) / axis.dilation, axis.size);
}

KERNEL(WITHOUT_SPILLS(256)) {
    await_earlier_steps();
    u32 image = thread_index();
    if (image >= args.threads) return;
    const WindowAxis &vertical = args.vertical, &horizontal = args.horizontal;
    const int first = 4 * args.channel_quads.divmod(image), count = args.channels - first;
    const int column = args.width.divmod(image), row = args.height.divmod(image);
    const int top = taps_before(vertical, row, 0), bottom = taps_before(vertical, row, vertical.extent);
    const int left = taps_before(horizontal, column, 0), right = taps_before(horizontal, column, horizontal.extent);

    Quad<f32> result;
    UNROLL for (int i = 0; i < 4; i++) result.at[i] = AVERAGE ? 0 : -INFINITE;
    for (int tap_y = top; tap_y < bottom; tap_y++) {
#pragma unroll 4
        for (int tap_x = left; tap_x < right; tap_x++) {
            const i64 at =
                args.input_strides.offset(image, vertical.source(row, tap_y), horizontal.source(column, tap_x));
            const Quad<f32> values = load_floats<ALIGNED>(args.input + at + first, count);
            UNROLL for (int i = 0; i < 4; i++) {
                result.at[i] = AVERAGE ? result.at[i] + values.at[i] : Max(result.at[i], values.at[i]);
            }
        }
    }
    if (AVERAGE) {
        const float taps = args.count_padding
            ? (float)taps_before(vertical, row, vertical.extent + vertical.after) *
                  taps_before(horizontal, column, horizontal.extent + horizontal.after)
            : (float)(bottom - top) * (right - left);
        UNROLL for (int i = 0; i < 4; i++) result.at[i] /= taps;
    }
    store_quad(args.output + args.output_strides.offset(image, row, column) + first, result, count);
}
