// Convolution in f16 on `mma.sync`, for inputs such as images, whose pixels have too few channels to be copied in
// 16-byte chunks. There is one group.
//
// Layout: the input is `[N, H, W, C]` with no gaps between a row's pixels, and the filter is
// `[channels, taps, inputs]`. Shared memory holds the filter, the results, a table of each term's offset in a window,
// and the region of the input that one tile's windows cover.
//
// Threads: a block computes CHANNELS channels, selected by `blockIdx.y`, of tiles of 8 x 16 pixels. Each of its four
// warps has two of a tile's rows.
//
// Loops:
//   load the filter, and fill the table of offsets
//   for each tile that belongs to this block
//       load its region, once
//       for each of the SLICES slices of 16 terms: pick the factors from the region by the table, and multiply
//       apply the bias and ACTIVATION, and store
#include "quick_activation.cuh"

struct Args {
    const f16* input;
    PixelStrides input_strides;
    f16* output;
    PixelStrides output_strides;
    const f16* filter;
    const float *bias, *slopes;
    WindowAxis vertical, horizontal;
    Divisor inputs, window_width, region_pitch, tiles_across, tiles_down;
    u32 tiles, height, width, channels, depth, region_size;
    float low, high;
};

constexpr int THREADS = 128, TILE_WIDTH = 16, TILE_HEIGHT = 8;

// Rows have 16 bytes of padding, which puts them in different banks of shared memory.
constexpr int ROW_CHUNKS = CHANNELS / 8, RESULT_PITCH = 16 * (ROW_CHUNKS + 1), FILTER_PITCH = 32 * SLICES + 16;

struct Shared {
    char filter[CHANNELS * FILTER_PITCH], results[TILE_HEIGHT][TILE_WIDTH * RESULT_PITCH];
    float bias[CHANNELS], slopes[CHANNELS];
    // For each slice of the depth and each value of `lane % 4`, the offsets of that lane's four factors from their
    // window's corner.
    ushort4 offsets[SLICES][4];
    u16 region[1];  // It has `region_size` elements.
};

INLINE void load_constants(const Args& args, Shared& shared, u32 first_channel) {
    const u32 filter_pitch = (args.depth + 7) / 8 * 8;
    for (int chunk = threadIdx.x; chunk < CHANNELS * 2 * SLICES; chunk += THREADS) {
        const u32 row = chunk / (2 * SLICES), k = chunk % (2 * SLICES) * 8, channel = first_channel + row;
        start_copy(shared.filter + row * FILTER_PITCH + 2 * k, args.filter + (i64)channel * filter_pitch + k,
                   channel < args.channels && k < args.depth);
    }
    close_copy_group();
    if (threadIdx.x < CHANNELS) {
        const u32 channel = min(first_channel + threadIdx.x, args.channels - 1);
        shared.bias[threadIdx.x] = args.bias ? args.bias[channel] : 0;
        shared.slopes[threadIdx.x] = args.slopes ? args.slopes[channel] : 0;
    }
    for (u32 at = threadIdx.x; at < 16 * SLICES; at += THREADS) {
        u32 tap = min(at / 16 * 16 + at / 4 % 4 * 2 + at / 2 % 2 * 8 + at % 2, args.depth - 1);
        const u32 channel = args.inputs.divmod(tap), x = args.window_width.divmod(tap) * args.horizontal.dilation;
        ((u16*)shared.offsets)[at] =
            tap * args.vertical.dilation * args.region_pitch.size + x * args.inputs.size + channel;
    }
    await_copy_groups<0>();
}

// There are no gaps between the input's pixels, so each row of the region is one contiguous run of elements.
INLINE void load_region(const Args& args, Shared& shared, u32 image, int top, int left) {
    constexpr int IN_FLIGHT = SLICES <= 2 ? 5 : 10;
    const u16* corner = (const u16*)args.input + args.input_strides.offset(image, top, left);
    const u32 first = left * args.inputs.size, row_length = args.horizontal.extent * args.inputs.size;
#pragma unroll 1
    for (u32 start = threadIdx.x; start < args.region_size; start += IN_FLIGHT * THREADS) {
        u16 values[IN_FLIGHT];
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
            u32 row = min(start + i * THREADS, args.region_size - 1);
            const u32 along = args.region_pitch.divmod(row);
            const bool inside = args.vertical.contains(top + row) & (first + along < row_length);
            values[i] = inside ? corner[row * args.input_strides.row + along] : 0;
        }
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
            if (start + i * THREADS < args.region_size) shared.region[start + i * THREADS] = values[i];
        }
    }
}

typedef float Sums[2][CHANNELS / 8][4];

INLINE void multiply(const Args& args, const Shared& shared, Sums& sums) {
    const int lane = threadIdx.x % 32, across = args.horizontal.stride * args.inputs.size;
    const int down = args.vertical.stride * args.region_pitch.size;
    const u16* own = shared.region + threadIdx.x / 32 * 2 * down + lane / 4 * across;
    const char* filter = shared.filter + (lane / 16 * 8 + lane % 8) * FILTER_PITCH + lane / 8 % 2 * 16;
#pragma unroll 2
    for (int slice = 0; slice < SLICES; slice++) {
        const ushort4 offsets = shared.offsets[slice][lane % 4];
        u32 a[2][4];
        UNROLL for (int i = 0; i < 8; i++) {
            const u16* window = own + i / 4 * down + i % 2 * 8 * across;
            const bool is_late = i % 4 >= 2;
            u32 word = window[is_late ? offsets.z : offsets.x] | window[is_late ? offsets.w : offsets.y] << 16;
            // Past the depth the filter is zero, but zero times an infinite input would be NaN, so the input is masked
            // too.
            const int left = args.depth - (16 * slice + 8 * is_late + lane % 4 * 2);
            if (left < 2) word &= left == 1 ? 0xffff : 0;
            a[i / 4][i % 4] = word;
        }
        UNROLL for (int j = 0; j < CHANNELS / 16; j++) {
            u32 b[4];
            load_matrices(b, filter + 16 * j * FILTER_PITCH + 32 * slice);
            UNROLL for (int i = 0; i < 4; i++) {
                mma_f16(sums[i / 2][2 * j + i % 2], a[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
            }
        }
    }
}

// The results pass through shared memory, so that neighbouring lanes write neighbouring addresses.
INLINE void store(const Args& args, Shared& shared, const Sums& sums, u32 image, u32 top, u32 left, u32 first_channel) {
    const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 2;
    UNROLL for (int j = 0; j < CHANNELS / 8; j++) {
        const int column = 8 * j + lane % 4 * 2;
        const float2 bias = *(float2*)(shared.bias + column), slopes = *(float2*)(shared.slopes + column);
        UNROLL for (int i = 0; i < 4; i++) {
            const float* pair = sums[i / 2][j] + i % 2 * 2;
            *(u32*)(shared.results[row + i / 2] + (lane / 4 + i % 2 * 8) * RESULT_PITCH + 2 * column) =
                to_half_pair(quick_activation<ACTIVATION>(pair[0] + bias.x, args.low, args.high, slopes.x),
                             quick_activation<ACTIVATION>(pair[1] + bias.y, args.low, args.high, slopes.y));
        }
    }
    __syncwarp();
    UNROLL for (int i = 0; i < ROW_CHUNKS; i++) {
        const int y = row + i / (ROW_CHUNKS / 2), at = i % (ROW_CHUNKS / 2) * 32 + lane;
        const int x = at / ROW_CHUNKS, chunk = at % ROW_CHUNKS, channel = first_channel + 8 * chunk;
        if (top + y < args.height && left + x < args.width && channel < args.channels) {
            *(uint4*)(args.output + args.output_strides.offset(image, top + y, left + x) + channel) =
                *(uint4*)(shared.results[y] + x * RESULT_PITCH + 16 * chunk);
        }
    }
}

KERNEL(THREADS, 3) {
    static_assert(sizeof(Shared) <= FIXED_BYTES, "the host gives too little shared memory");
    Shared& shared = *(Shared*)shared_memory();
    load_constants(args, shared, blockIdx.y * CHANNELS);
    await_earlier_steps();
#pragma unroll 1
    for (u32 tile = blockIdx.x; tile < args.tiles; tile += gridDim.x) {
        u32 image = tile;
        const int left = args.tiles_across.divmod(image) * TILE_WIDTH;
        const int top = args.tiles_down.divmod(image) * TILE_HEIGHT;
        load_region(args, shared, image, args.vertical.source(top, 0), args.horizontal.source(left, 0));
        __syncthreads();
        Sums sums = {};
        multiply(args, shared, sums);
        __syncthreads();
        store(args, shared, sums, image, top, left, blockIdx.y * CHANNELS);
    }
}
