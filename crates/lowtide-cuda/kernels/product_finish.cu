// The second launch of a product whose depth product.cu has split over blocks. It adds up their partial sums and
// applies the epilogue.
//
// Layout: the partial sums are f32 `[parts, groups, pixels, channel quads]`.
//
// Threads: each finishes one quad of channels of one pixel.
//
// Loop: over the parts, with eight loads in flight. They are added in a fixed order, so the result is reproducible.
#include "epilogue.cuh"

struct Args {
    Epilogue epilogue;
    const Quad<f32>* partial_sums;  // `[parts, groups, pixels, channel quads]`.
    Divisor channel_quads, pixels;
    u32 parts, quads;
};

KERNEL(128) {
    const u32 quad = min(thread_index(), args.quads - 1);
    u32 group = quad;
    const int first = 4 * args.channel_quads.divmod(group);
    const u32 pixel = args.pixels.divmod(group);
    const Channels channels = args.epilogue.channels(group, first);
    await_earlier_steps();
    if (thread_index() >= args.quads) return;
    const Quad<f32> residuals = args.epilogue.load_residual(pixel, channels);
    Quad<f32> sums = {};
    constexpr int IN_FLIGHT = 8;
    for (u32 part = 0; part < args.parts; part += IN_FLIGHT) {
        Quad<f32> terms[IN_FLIGHT] = {};
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
            if (part + i < args.parts) terms[i] = args.partial_sums[(i64)(part + i) * args.quads + quad];
        }
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) accumulate(sums, terms[i]);
    }
    args.epilogue.finish(pixel, channels, sums, residuals);
}
