// Max or AVERAGE pooling. A thread makes four channels of one pixel.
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

// How many of a window's taps lie before `limit`.
INLINE int taps_before(const WindowAxis& axis, int position, int limit) {
    const int distance = max(limit - axis.source(position, 0), 0);
    return min(axis.dilation == 1 ? distance : (distance + axis.dilation - 1) / axis.dilation, axis.size);
}

KERNEL(WITHOUT_SPILLS(256)) {
    await_earlier_steps();
    u32 image = thread_index();
    if (image >= args.threads) return;
    const WindowAxis &vertical = args.vertical, &horizontal = args.horizontal;
    const int first = 4 * args.channel_quads.take(image), count = args.channels - first;
    const int column = args.width.take(image), row = args.height.take(image);
    const int top = taps_before(vertical, row, 0), bottom = taps_before(vertical, row, vertical.extent);
    const int left = taps_before(horizontal, column, 0), right = taps_before(horizontal, column, horizontal.extent);

    Quad<f32> result;
    UNROLL for (int i = 0; i < 4; i++) result.at[i] = AVERAGE ? 0 : -INFINITE;
    for (int tap_y = top; tap_y < bottom; tap_y++) {
#pragma unroll 4
        for (int tap_x = left; tap_x < right; tap_x++) {
            const i64 at = args.input_strides.offset(image, vertical.source(row, tap_y), horizontal.source(column, tap_x));
            const Quad<f32> values = load_floats<ALIGNED>(args.input + at + first, count);
            UNROLL for (int i = 0; i < 4; i++) {
                result.at[i] = AVERAGE ? result.at[i] + values.at[i] : Max(result.at[i], values.at[i]);
            }
        }
    }
    if (AVERAGE) {
        const float taps = args.count_padding ? (float)taps_before(vertical, row, vertical.extent + vertical.after) *
                                                    taps_before(horizontal, column, horizontal.extent + horizontal.after)
                                              : (float)(bottom - top) * (right - left);
        UNROLL for (int i = 0; i < 4; i++) result.at[i] /= taps;
    }
    store_quad(args.output + args.output_strides.offset(image, row, column) + first, result, count);
}
