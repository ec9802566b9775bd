// Direct convolution, for layers with many pixels and short sums, such as a network's first layer or a segmenter's
// last. There is one group, and the arithmetic is plain f32.
//
// Layout: the input and the output are `[N, H, W, C]`, and the filter is `[channels, taps, inputs]`. A term of the sum
// is one input channel at one tap. Shared memory holds each thread's sums, and a table with each term's offset and
// weights.
//
// Threads: each computes CHANNELS channels of one pixel, reading its window straight from global memory. `blockIdx.y`
// selects the channels.
//
// Loops:
//   fill the table of terms
//   for each run of THREADS pixels that belongs to this block
//       for each four terms: load their inputs, and multiply them into every channel's sum
//       transpose the sums through shared memory, apply the epilogue and store
//
// With ALIGNED, every four terms are one aligned quad of the input.
#include "epilogue.cuh"

constexpr int THREADS = 128, QUADS = CHANNELS / 4;

// The quads in a row of sums. An odd number puts the rows in different banks of shared memory.
constexpr int PITCH = QUADS | 1;

struct Args {
    Epilogue epilogue;
    const Input* input;
    PixelStrides input_strides;
    const Filter* filter;
    WindowAxis vertical, horizontal;
    Divisor inputs, window_width;
    u32 depth, filter_pitch;
};

// A term's position relative to its window's top left corner: in elements, and in rows and columns.
struct alignas(16) Place {
    i64 offset;
    int down, across;
};

struct Term {
    Place place;
    Quad<f32> weights[QUADS];
};

// The start of shared memory. The table of terms follows, padded to a multiple of four.
typedef Quad<f32> Results[THREADS][PITCH];

INLINE void load_terms(const Args& args, Term* terms, u32 count) {
    for (u32 k = threadIdx.x; k < count; k += THREADS) {
        u32 tap = k;
        const int channel = args.inputs.divmod(tap), across = args.window_width.divmod(tap) * args.horizontal.dilation;
        const int down = tap * args.vertical.dilation;
        terms[k].place = {args.input_strides.offset(0, down, across) + channel, down, across};
    }
    for (u32 at = threadIdx.x; at < count * CHANNELS; at += THREADS) {
        const u32 k = at / CHANNELS, column = at % CHANNELS, channel = blockIdx.y * CHANNELS + column;
        const bool exists = k < args.depth && channel < args.epilogue.group_channels;
        terms[k].weights[column / 4].at[column % 4] = exists ? number(args.filter[channel * args.filter_pitch + k]) : 0;
    }
}

INLINE void multiply(const Args& args, const Term* terms, u32 pixel, Quad<f32> (&sums)[QUADS]) {
    const int left = args.horizontal.source(args.epilogue.width.divmod(pixel), 0);
    const int top = args.vertical.source(args.epilogue.height.divmod(pixel), 0);
    const Input* corner = args.input + args.input_strides.offset(pixel, top, left);
    const auto is_inside = [&](Place place) {
        return args.vertical.contains(top + place.down) & args.horizontal.contains(left + place.across);
    };
#pragma unroll 4
    for (u32 first = 0; first < args.depth; first += 4) {
        Quad<Input> quad = {};
        if constexpr (ALIGNED) {
            const Place place = terms[first].place;
            quad = load_quad<true>(corner + place.offset, is_inside(place));
        } else {
            UNROLL for (int i = 0; i < 4; i++) {
                const Place place = terms[first + i].place;
                if (is_inside(place) & (first + i < args.depth)) quad.at[i] = corner[place.offset];
            }
        }
        UNROLL for (int i = 0; i < 4; i++) {
            UNROLL for (int q = 0; q < QUADS; q++) {
                const Quad<f32> weights = terms[first + i].weights[q];
                UNROLL for (int e = 0; e < 4; e++)
                    sums[q].at[e] = fmaf(number(quad.at[i]), weights.at[e], sums[q].at[e]);
            }
        }
    }
}

KERNEL(THREADS, 4) {
    const Epilogue& epilogue = args.epilogue;
    Results& results = *(Results*)shared_memory();
    Term* terms = (Term*)(shared_memory() + sizeof(Results));
    const u32 lane = threadIdx.x % 32, warp_start = threadIdx.x - lane;
    load_terms(args, terms, (args.depth + 3) / 4 * 4);
    const Channels channels = epilogue.channels(0, blockIdx.y * CHANNELS + lane % QUADS * 4);
    __syncthreads();
    await_earlier_steps();
#pragma unroll 1
    for (u32 start = blockIdx.x * THREADS; start < epilogue.pixels; start += gridDim.x * THREADS) {
        Quad<f32> sums[QUADS] = {};
        multiply(args, terms, min(start + threadIdx.x, epilogue.pixels - 1), sums);
        // The sums pass through shared memory, so that neighbouring lanes write neighbouring addresses.
        __syncwarp();
        UNROLL for (int q = 0; q < QUADS; q++) results[threadIdx.x][q] = sums[q];
        __syncwarp();
#pragma unroll 1
        for (u32 at = lane; at < 32 * QUADS; at += 32) {
            const u32 row = warp_start + at / QUADS, pixel = start + row;
            if (pixel >= epilogue.pixels || channels.count <= 0) break;
            epilogue.finish(pixel, channels, results[row][at % QUADS], epilogue.load_residual(pixel, channels));
        }
    }
}
