// The general kernel for convolutions and matrix products: an implicit GEMM, on `mma.sync` or in plain f32.
//
// Layout: for each group, `output[pixels, channels] = input[pixels, depth] * transpose(filter[channels, depth])`. The
// depth runs over the window's taps and, within each tap, over the input's channels. That input matrix (im2col) is
// never stored: its rows are read from `[N, H, W, C]` as they are needed. Shared memory is a ring of STAGES stages,
// each with a panel of TILE_M pixels and a panel of TILE_N channels (see panel.cuh).
//
// Threads: a block computes one tile of TILE_M pixels by TILE_N channels. Its warps divide the tile WARPS_M x WARPS_N
// ways, and the slices of each panel WARPS_K ways. `blockIdx.x` numbers channel tiles first, then pixel tiles and
// groups. Blocks that differ in `blockIdx.y` split the depth (split-K). They either form a cluster and add up their
// sums themselves, or leave them in `partial_sums` for product_finish.cu.
//
// Loops:
//   start loading the first STAGES - 1 steps' panels
//   for each step, which is one panel's depth
//       wait for its panels
//       for each of the warp's slices: multiply, and after the first, start loading a later step
//   add up the sums through shared memory, apply the epilogue and store
//
// With COPY_INPUT or COPY_FILTER, that factor is copied asynchronously in 16-byte chunks. Otherwise it is gathered and
// converted element by element. PACKED means that the filter is a weight, which is padded and can be read before the
// previous step has ended.
#include "epilogue.cuh"
#include "panel.cuh"

struct Args {
    Epilogue epilogue;
    const Input* input;
    PixelStrides input_strides;
    i64 input_channel_stride, input_group_strides[2];
    const Filter* filter;
    i64 filter_row_stride, filter_depth_stride, filter_group_strides[2];
    Quad<f32>* partial_sums;
    WindowAxis vertical, horizontal;
    Divisor channel_tiles, pixel_tiles, inner_groups, input_channels, window_width;
    u32 groups, depth, steps_per_block;
};

constexpr int THREADS = 32 * WARPS_M * WARPS_N * WARPS_K;
constexpr int ROWS_AT_ONCE = THREADS / 8;
constexpr int STAGE_BYTES = (TILE_M + TILE_N) * ROW_BYTES;
constexpr int WARP_ROWS = TILE_M / WARPS_M, WARP_COLUMNS = TILE_N / WARPS_N;

struct alignas(16) Chunk {
    Factor at[CHUNK];
};

// A panel's row is filled by eight threads. Each thread fills the same chunk of every ROWS_AT_ONCE-th row.
INLINE int own_row(int i) { return threadIdx.x / 8 + i * ROWS_AT_ONCE; }
INLINE char* own_chunk(char* first, int i) { return first + i * ROWS_AT_ONCE * ROW_BYTES; }
INLINE u32 own_depth(int step) { return step * PANEL_DEPTH + threadIdx.x % 8 * CHUNK; }

// Loads this thread's chunks of the input's panels. It remembers where each of its pixels' windows starts.
struct InputReader {
    static constexpr int ROWS = TILE_M / ROWS_AT_ONCE;
    const Input* corners[ROWS];
    int top[ROWS], left[ROWS];

    INLINE InputReader(const Args& args, const Input* input, u32 first_pixel) {
        UNROLL for (int i = 0; i < ROWS; i++) {
            u32 pixel = first_pixel + own_row(i);
            const bool exists = pixel < args.epilogue.pixels;
            left[i] = args.horizontal.source(args.epilogue.width.divmod(pixel), 0);
            top[i] = args.vertical.source(args.epilogue.height.divmod(pixel), 0);
            corners[i] = in_register(input + args.input_strides.offset(pixel, top[i], left[i]));
            if (!exists) top[i] = args.vertical.extent;
        }
    }

    INLINE void fetch(const Args& args, char* first_chunk, int step) const {
        Chunk chunks[ROWS];
        UNROLL for (int e = 0; e < (COPY_INPUT ? 1 : CHUNK); e++) {
            u32 tap = own_depth(step) + e;
            const bool exists = tap < args.depth;
            const u32 channel = args.input_channels.divmod(tap);
            const u32 x = args.window_width.divmod(tap) * args.horizontal.dilation, y = tap * args.vertical.dilation;
            const i64 offset = y * args.input_strides.row + x * args.input_strides.column +
                               channel * (COPY_INPUT ? 1 : args.input_channel_stride);
            UNROLL for (int i = 0; i < ROWS; i++) {
                const bool inside = exists & args.vertical.contains(top[i] + y) & args.horizontal.contains(left[i] + x);
                if constexpr (COPY_INPUT) start_copy(own_chunk(first_chunk, i), corners[i] + offset, inside);
                else chunks[i].at[e] = to_factor(inside ? corners[i][offset] : Input{});
            }
        }
        UNROLL for (int i = 0; i < ROWS; i++) if (!COPY_INPUT) *(Chunk*)own_chunk(first_chunk, i) = chunks[i];
    }
};

// Loads this thread's chunks of the filter's panels.
struct FilterReader {
    static constexpr int ROWS = TILE_N / ROWS_AT_ONCE;
    const Filter* rows[ROWS];

    // Rows past the last channel repeat that channel, and their sums are discarded.
    INLINE FilterReader(const Args& args, const Filter* filter, int first_channel) {
        UNROLL for (int i = 0; i < ROWS; i++) {
            const int channel = min(first_channel + own_row(i), args.epilogue.group_channels - 1);
            rows[i] = in_register(filter + channel * args.filter_row_stride);
        }
    }

    INLINE void fetch(const Args& args, char* first_chunk, int step) const {
        const u32 k = own_depth(step);
        UNROLL for (int i = 0; i < ROWS; i++) {
            if constexpr (COPY_FILTER) {
                start_copy(own_chunk(first_chunk, i), rows[i] + k, k < args.depth);
            } else {
                Chunk chunk;
                UNROLL for (int e = 0; e < CHUNK; e++) {
                    chunk.at[e] =
                        to_factor(k + e < args.depth ? rows[i][(k + e) * args.filter_depth_stride] : Filter{});
                }
                *(Chunk*)own_chunk(first_chunk, i) = chunk;
            }
        }
    }
};

typedef float WarpSums[WARP_ROWS / 16][WARP_COLUMNS / 8][4];

INLINE int warp_column() { return threadIdx.x / 32 % WARPS_N * WARP_COLUMNS; }
INLINE int warp_row() { return threadIdx.x / (32 * WARPS_N) % WARPS_M * WARP_ROWS; }
INLINE int warp_slice() { return WARPS_K == 1 ? 0 : threadIdx.x / (32 * WARPS_N * WARPS_M); }

constexpr int TILE_QUADS = TILE_N / 4;
INLINE int own_column() { return threadIdx.x % TILE_QUADS * 4; }

// The floats in a row of sums in shared memory. The padding avoids bank conflicts.
constexpr int PITCH = TILE_N + 8;

// Adds the WARPS_K partial sums of one quad from one block's shared memory.
INLINE void add_slices(Quad<f32>& total, const float* first) {
    UNROLL for (int k = 0; k < WARPS_K; k++) accumulate(total, *(const Quad<f32>*)(first + k * TILE_M * PITCH));
}

// The sums pass through shared memory, so that the warps' and the cluster's parts can be added up, and so that
// neighbouring lanes write neighbouring addresses.
INLINE void store_tile(const Args& args, const WarpSums& sums, u32 group, u32 first_pixel, int first_channel) {
    const Epilogue& epilogue = args.epilogue;
    const Channels channels = epilogue.channels(group, first_channel + own_column());
    // The blocks of a cluster take the rows in turn.
    const int cluster = args.partial_sums ? 1 : gridDim.y, row_step = THREADS / TILE_QUADS * cluster;
    int row = threadIdx.x / TILE_QUADS * cluster + (args.partial_sums ? 0 : blockIdx.y);
    const auto load_residual = [&](int row) {
        return row < TILE_M && !args.partial_sums ? epilogue.load_residual(first_pixel + row, channels) : Quad<f32>{};
    };
    Quad<f32> residuals = load_residual(row);

    float* tile = (float*)shared_memory();
    const int lane = threadIdx.x % 32;
    float* corner = tile + (warp_slice() * TILE_M + warp_row() + lane / 4) * PITCH + warp_column() + lane % 4 * 2;
    __syncthreads();
    UNROLL for (int i = 0; i < WARP_ROWS / 8; i++) {
        UNROLL for (int j = 0; j < WARP_COLUMNS / 8; j++) {
            *(float2*)(corner + 8 * i * PITCH + 8 * j) = {sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]};
        }
    }
    if (cluster > 1) cluster_share();
    else __syncthreads();

#pragma unroll 1
    for (; channels.count > 0 && row < TILE_M && first_pixel + row < epilogue.pixels; row += row_step) {
        const u32 pixel = first_pixel + row;
        const float* own = tile + row * PITCH + own_column();
        const Quad<f32> next_residuals = load_residual(row + row_step);
        Quad<f32> total = {};
        if (cluster == 1) {
            add_slices(total, own);
        } else {
#pragma unroll 4
            for (int rank = 0; rank < cluster; rank++) add_slices(total, in_block(own, rank));
        }
        if (args.partial_sums) {
            const i64 line = (i64)(blockIdx.y * args.groups + group) * epilogue.pixels + pixel;
            args.partial_sums[line * ((epilogue.group_channels + 3) / 4) + channels.first / 4] = total;
        } else {
            epilogue.finish(pixel, channels, total, residuals);
        }
        residuals = next_residuals;
    }
    if (cluster > 1) cluster_leave();
}

#if PRECISION == F32
KERNEL(WITHOUT_SPILLS(THREADS)) {
#else
KERNEL(THREADS) {
#endif
    u32 group = blockIdx.x;
    const int first_channel = args.channel_tiles.divmod(group) * TILE_N;
    const u32 first_pixel = args.pixel_tiles.divmod(group) * TILE_M;
    u32 outer = group;
    const u32 inner = args.inner_groups.divmod(outer);
    const InputReader input(
        args, args.input + outer * args.input_group_strides[0] + inner * args.input_group_strides[1], first_pixel);
    const FilterReader filter(
        args, args.filter + outer * args.filter_group_strides[0] + inner * args.filter_group_strides[1], first_channel);
    const int begin = blockIdx.y * args.steps_per_block;
    const int end = min(begin + args.steps_per_block, (args.depth + PANEL_DEPTH - 1) / PANEL_DEPTH);
    char* const stages = shared_memory();
    char* const chunks = stages + in_register(chunk_offset(own_row(0), threadIdx.x % 8));
    const LaneOffsets lane(warp_row(), TILE_M + warp_column(), warp_slice());
    constexpr int FILTER_PANEL = TILE_M * ROW_BYTES;

    // Weights are slow to load, since they are rarely cached, but they do not depend on the previous step. So their
    // loads start before the wait for it.
    if (!PACKED) await_earlier_steps();
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1 && begin + stage < end; stage++) {
        filter.fetch(args, chunks + stage * STAGE_BYTES + FILTER_PANEL, begin + stage);
    }
    if (PACKED) {
        if (threadIdx.x < TILE_QUADS) args.epilogue.prefetch_channels(group, first_channel + own_column());
        await_earlier_steps();
    }
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++) {
        if (begin + stage < end) input.fetch(args, chunks + stage * STAGE_BYTES, begin + stage);
        close_copy_group();
    }

    WarpSums sums = {};
    int ready = 0, spent = (STAGES - 1) * STAGE_BYTES;
#pragma unroll 1
    for (int step = begin; step < end; step++) {
        await_copy_groups<STAGES - 2>();
        __syncthreads();
        UNROLL for (int slice = 0; slice < SLICES; slice += WARPS_K) {
            multiply_slice<COPY_INPUT, COPY_FILTER>(sums, stages + ready, stages + ready, lane, slice);
            // The loads' addresses are computed while the tensor cores work on the first slice.
            if (slice == 0 && step + STAGES - 1 < end) {
                input.fetch(args, chunks + spent, step + STAGES - 1);
                filter.fetch(args, chunks + spent + FILTER_PANEL, step + STAGES - 1);
            }
        }
        close_copy_group();
        spent = ready;
        ready = ready == (STAGES - 1) * STAGE_BYTES ? 0 : ready + STAGE_BYTES;
    }
    store_tile(args, sums, group, first_pixel, first_channel);
}
