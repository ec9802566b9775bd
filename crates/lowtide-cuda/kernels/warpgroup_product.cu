// Convolution on sm_90 as an implicit GEMM, with TMA copies and `wgmma`. The filter is a weight, there is one group,
// and every tensor's element type is `Factor`.
//
// Layout: the product is that of product.cu, and all tensors are given as tensor maps. The input is loaded in the
// im2col mode if `has_windows`, and otherwise as a matrix. A step is one panel's depth of one tap. Shared memory has,
// in order:
//
//   barriers | each warp's patches | `stages` x (input panel, filter panel) | sums from the cluster's other blocks
//
// A patch is 16 rows of a panel, through which a warp loads its residuals and stores its results.
//
// Threads: the warps are specialised. One producer thread starts all the panels' loads, and GROUPS consumer warpgroups
// multiply, dividing the TILE_M pixels of a tile of TILE_M x TILE_N among them. The kernel is persistent: a block
// computes every `gridDim.x`-th tile. Blocks that differ in `blockIdx.y` form a cluster, and split the steps of a
// single tile.
//
// Loops:
//   producer: for each tile, for each step: wait until the stage is empty, and start its two loads
//   consumer: for each tile
//                 start the sums from the bias, and start loading the residuals
//                 for each step: wait until the stage is full, multiply, and release the previous stage
//                 add up the cluster's sums, apply the residual and ACTIVATION, and store
//
// So the producer loads the next tile while the consumers store the current one. SPLITS compiles the code for clusters,
// and RESIDENT is the number of blocks that a multiprocessor must have registers for.
#include "hopper.cuh"
#include "quick_activation.cuh"

struct Args {
    TensorMap input, filter, output, residual;
    const float *bias, *slopes;
    WindowAxis vertical, horizontal;
    Divisor channel_tiles, width, height, steps_per_tap, window_width, parts;
    u32 stages, tiles, channels, steps, steps_per_block;
    u32 has_windows, has_gaps, has_residual, activate_first, is_independent;
    float low, high;
};

constexpr int WARPS = 4 * GROUPS;
constexpr int BANDS = TILE_M / GROUPS / 64;  // Of 64 rows, for each warpgroup.
constexpr int FILTER_PANEL = TILE_M * ROW_BYTES, STAGE_BYTES = (TILE_M + TILE_N) * ROW_BYTES;
constexpr int MAX_STAGES = 16;

// A warp has PATCHES patches across the tile's channels for each of its bands.
constexpr int PATCH_BYTES = 16 * ROW_BYTES, PATCHES = TILE_N / PANEL_DEPTH;
constexpr int WARP_PATCH_BYTES = BANDS * PATCHES * PATCH_BYTES;

typedef float Sums[BANDS][TILE_N / 2];

// Offsets in shared memory. The barriers are MAX_STAGES for full stages, MAX_STAGES for empty ones, and two for each
// warp.
constexpr int FIRST_PATCH = 1024, FIRST_STAGE = FIRST_PATCH + WARPS * WARP_PATCH_BYTES;

INLINE Barrier residuals_of(int warp) { return barrier(2 * MAX_STAGES + warp); }
INLINE Barrier sums_for(int warp) { return barrier(2 * MAX_STAGES + WARPS + warp); }

INLINE void create_barriers() {
    const int index = threadIdx.x;
    const bool is_for_emptying = index >= MAX_STAGES && index < 2 * MAX_STAGES;
    if (index < 2 * MAX_STAGES + 2 * WARPS) barrier(index).create(is_for_emptying ? WARPS : 1);
    publish_barriers();
    if (gridDim.y > 1) cluster_share();
    else __syncthreads();
}

// A position in the ring of stages. Each stage has one barrier for being filled and one for being emptied. This and
// `Step` advance by counting and not by dividing, since a small tile's step leaves time for only a few instructions.
struct Cursor {
    u32 stage = 0, parity = 0, panels = shared_at(FIRST_STAGE);
    Barrier filled = barrier(0);

    INLINE Barrier emptied() const { return {filled.address + 8 * MAX_STAGES}; }

    INLINE void advance(const Args& args) {
        const bool wraps = stage + 1 == args.stages;
        const int by = wraps ? 1 - args.stages : 1;
        stage += by, panels += by * STAGE_BYTES, filled.address += 8 * by, parity ^= wraps;
    }
};

// A step's first input channel (`depth`), its tap, and that tap's offset in the window.
struct Step {
    u32 depth, tap, right, down;

    INLINE Step(const Args& args, u32 index) {
        depth = args.steps_per_tap.divmod(index) * PANEL_DEPTH;
        tap = index;
        right = args.window_width.divmod(index) * args.horizontal.dilation;
        down = index * args.vertical.dilation;
    }

    INLINE void advance(const Args& args) {
        depth += PANEL_DEPTH;
        if (depth != args.steps_per_tap.size * PANEL_DEPTH) return;
        depth = 0, tap++, right += args.horizontal.dilation;
        if (right == args.horizontal.size * args.horizontal.dilation) right = 0, down += args.vertical.dilation;
    }
};

// A tile's first channel and first pixel.
struct Corner {
    u32 channel, pixel;

    INLINE Corner(const Args& args, u32 tile)
        : channel(args.channel_tiles.divmod(tile) * TILE_N), pixel(tile * TILE_M) {}
};

// An independent step has no conflict in memory with those that may still be running, so it does not wait for them.
INLINE void await_inputs(const Args& args) {
    if (args.is_independent) let_next_step_start();
    else await_earlier_steps();
}

// The producer's loop, over this block's `steps` steps from `begin` on.
INLINE void fetch_panels(const Args& args, u32 begin, u32 steps) {
    const Step first_step(args, begin);
    const auto fetch_filter = [&](Cursor cursor, Corner corner, Step step) {
        cursor.filled.arrive_expecting(STAGE_BYTES);
        load_box(cursor.panels + FILTER_PANEL, args.filter, cursor.filled, step.depth, step.tap, corner.channel);
    };
    // Weights are slow to load, since they are rarely cached, but they do not depend on the previous kernel. So the
    // first stages' weights are requested before the wait for it.
    u32 ahead = min(args.stages, steps);
    Corner corner(args, blockIdx.x);
    Cursor cursor;
    Step step = first_step;
#pragma unroll 1
    for (u32 n = 0; n < ahead; n++, step.advance(args), cursor.advance(args)) fetch_filter(cursor, corner, step);

    cursor = {};
#pragma unroll 1
    for (u32 tile = blockIdx.x; tile < args.tiles; tile += gridDim.x, ahead = 0) {
        corner = Corner(args, tile), step = first_step;
        u32 image = corner.pixel;
        const int left = args.horizontal.source(args.width.divmod(image), 0);
        const int top = args.vertical.source(args.height.divmod(image), 0);
        const auto fetch_input = [&] {
            if (args.has_windows) {
                load_taps(cursor.panels, args.input, cursor.filled, step.depth, left, top, image, step.right,
                          step.down);
            } else {
                load_box(cursor.panels, args.input, cursor.filled, step.depth, corner.pixel);
            }
            step.advance(args), cursor.advance(args);
        };
        if (ahead > 0) await_inputs(args);
#pragma unroll 1
        for (u32 n = 0; n < ahead; n++) fetch_input();
#pragma unroll 1
        for (u32 n = ahead; n < steps; n++) {
            cursor.emptied().await(cursor.parity ^ 1);
            fetch_filter(cursor, corner, step);
            fetch_input();
        }
    }
    // Even an independent kernel must not end before the earlier ones, since later kernels wait only for it.
    if (args.is_independent && blockIdx.x == gridDim.x - 1) await_earlier_steps();
}

// `has_gaps` means that the output's pixels are not evenly spaced, so that it is mapped with four axes.
INLINE void store_patch(const Args& args, u32 patch, u32 channel, u32 pixel) {
    if (!args.has_gaps) return store_box(args.output, patch, channel, pixel);
    const int x = args.width.divmod(pixel), y = args.height.divmod(pixel);
    store_pixels(args.output, patch, channel, x, y, pixel);
}

// One consumer warp. It has 16 rows of each of its warpgroup's bands.
struct Warp {
    int index;
    int lane = threadIdx.x % 32;
    float2 slopes[(TILE_N + 63) / 64];

    INLINE int group_row() const { return index / 4 * BANDS * 64; }
    INLINE int row(int band) const { return group_row() + 64 * band + index % 4 * 16; }

    INLINE int patch(int band, int column) const {
        return FIRST_PATCH + index * WARP_PATCH_BYTES + (band * PATCHES + column) * PATCH_BYTES;
    }

    // Reads two neighbouring biases or slopes. These vectors are padded to a multiple of 64 elements.
    INLINE float2 pair_of(const float* vector, const Args& args, Corner corner, int column, int pair) const {
        const bool exists = vector && corner.channel + column / 64 * 64 < args.channels;
        return exists ? __ldg((const float2*)(vector + corner.channel) + column / 2 + pair) : float2{};
    }

    INLINE void start_from_bias(const Args& args, Sums& sums, Corner corner) const {
        UNROLL for (int j = 0; j < TILE_N / 8; j++) {
            const float2 bias = pair_of(blockIdx.y == 0 ? args.bias : nullptr, args, corner, 8 * j, lane % 4);
            UNROLL for (int e = 0; e < 4 * BANDS; e++) sums[e / 4][4 * j + e % 4] = e % 2 ? bias.y : bias.x;
        }
    }

    // To save registers, a lane holds the slopes of only one pair of channels in every 64. `slopes_at` shuffles them to
    // the lanes that need them.
    INLINE void load_slopes(const Args& args, Corner corner) {
        UNROLL for (int i = 0; 64 * i < TILE_N; i++) slopes[i] = pair_of(args.slopes, args, corner, 64 * i, lane);
    }

    INLINE float2 slopes_at(int column) const {
        const int from = column % 64 / 2 + lane % 4;
        return {__shfl_sync(WHOLE_WARP, slopes[column / 64].x, from),
                __shfl_sync(WHOLE_WARP, slopes[column / 64].y, from)};
    }

    INLINE void fetch_residuals(const Args& args, Corner corner) const {
        await_stores();
        __syncwarp();
        if (!is_elected()) return;
        residuals_of(index).arrive_expecting(WARP_PATCH_BYTES);
        UNROLL for (int p = 0; p < BANDS * PATCHES; p++) {
            load_box(shared_at(patch(p / PATCHES, p % PATCHES)), args.residual, residuals_of(index),
                     corner.channel + p % PATCHES * PANEL_DEPTH, corner.pixel + row(p / PATCHES));
        }
    }

    INLINE void multiply(const Args& args, Sums& sums, Cursor& cursor, u32 steps) const {
        Barrier spent = {};
        fence_accumulators(sums);
#pragma unroll 1
        for (u32 left = steps; left > 0; left--, cursor.advance(args)) {
            const u64 a = describe_panel(cursor.panels + group_row() * ROW_BYTES);
            const u64 b = describe_panel(cursor.panels + FILTER_PANEL);
            cursor.filled.await(cursor.parity);
            begin_products();
            UNROLL for (int slice = 0; slice < SLICES; slice++) {
                UNROLL for (int band = 0; band < BANDS; band++) {
                    start_product(sums[band], a + band * 64 * ROW_BYTES / 16 + 2 * slice, b + 2 * slice);
                }
            }
            close_product_group();
            await_product_groups<1>();
            if (spent.address && lane == 0) spent.arrive();
            spent = cursor.emptied();
        }
        await_product_groups<0>();
        fence_accumulators(sums);
        if (lane == 0) spent.arrive();
    }

    // The block of the cluster that finishes this warp's rows. The blocks take the warps in turn.
    INLINE u32 finisher(const Args& args) const {
        u32 turn = index;
        return SPLITS ? args.parts.divmod(turn) : 0;
    }

    // Sends this warp's sums to the block that finishes them, or in that block, adds up what the others have sent.
    INLINE void gather(const Args& args, Sums& sums) const {
        constexpr int QUADS = sizeof(Sums) / 16, MESSAGE_BYTES = 32 * sizeof(Sums);
        u32 turn = index;
        const u32 to = args.parts.divmod(turn), senders = args.parts.size - 1;
        u32 inbox = FIRST_STAGE + args.stages * STAGE_BYTES + turn * senders * MESSAGE_BYTES + 16 * lane;
        if (to != blockIdx.y) {
            inbox = in_block(shared_at(inbox + (blockIdx.y - (blockIdx.y > to)) * MESSAGE_BYTES), to);
            const Barrier done = {in_block(sums_for(index).address, to)};
            UNROLL for (int q = 0; q < QUADS; q++) send(inbox + 512 * q, &sums[0][0] + 4 * q, done);
            return;
        }
        if (lane == 0) sums_for(index).arrive_expecting(senders * MESSAGE_BYTES);
        sums_for(index).await<true>(0);
#pragma unroll 1
        for (u32 sender = 0; sender < senders; sender++, inbox += MESSAGE_BYTES) {
            UNROLL for (int q = 0; q < QUADS; q++) {
                const Quad<f32> terms = *(const Quad<f32>*)(shared_memory() + inbox + 512 * q);
                UNROLL for (int e = 0; e < 4; e++) (&sums[0][0])[4 * q + e] += terms.at[e];
            }
        }
    }

    // The address in a patch of this lane's part of 16 columns: all of that part in f16, and otherwise its pair number
    // `i`.
    INLINE char* place(char* patch, int column, int i) const {
        if (PRECISION == F16) return patch + chunk_offset(lane % 16, column / 8 + lane / 16);
        return patch + chunk_offset(lane / 4 + i % 2 * 8, column / 4 + i / 2 * 2 + lane % 4 / 2) + lane % 2 * 8;
    }

    // Applies the epilogue to two tiles of 16 x 8 sums, and writes the results to the patch, over their residuals.
    template <bool RESIDUAL>
    INLINE void finish(const Args& args, const float* sums, char* patch, int column) const {
        float2 slopes_here[2] = {};
        if (ACTIVATION == PRELU) slopes_here[0] = slopes_at(column), slopes_here[1] = slopes_at(column + 8);
        u32 words[4];
        if (RESIDUAL && PRECISION == F16) load_matrices(words, place(patch, column % PANEL_DEPTH, 0));
        UNROLL for (int i = 0; i < 4; i++) {
            float2* const own = (float2*)place(patch, column % PANEL_DEPTH, i);
            const float2 residual = !RESIDUAL ? float2{} : PRECISION == F16 ? from_half_pair(words[i]) : *own;
            const float2 slope = slopes_here[i / 2];
            const auto result = [&](float x, float residual, float slope) {
                if (RESIDUAL && !args.activate_first) x += residual;
                x = quick_activation<ACTIVATION>(x, args.low, args.high, slope);
                return RESIDUAL && args.activate_first ? x + residual : x;
            };
            const float2 pair =
                {result(sums[2 * i], residual.x, slope.x), result(sums[2 * i + 1], residual.y, slope.y)};
            if (PRECISION == F16) words[i] = to_half_pair(pair.x, pair.y);
            else *own = pair;
        }
        if (PRECISION == F16) store_matrices(place(patch, column % PANEL_DEPTH, 0), words);
    }

    template <bool RESIDUAL>
    INLINE void store(const Args& args, const Sums& sums, Corner corner) const {
        UNROLL for (int p = 0; p < BANDS * PATCHES; p++) {
            const int band = p / PATCHES, first = p % PATCHES * PANEL_DEPTH, offset = patch(band, p % PATCHES);
            UNROLL for (int column = first; column < first + PANEL_DEPTH; column += 16) {
                finish<RESIDUAL>(args, sums[band] + column / 2, shared_memory() + offset, column);
            }
            fence_async_proxy();
            __syncwarp();
            if (is_elected()) store_patch(args, shared_at(offset), corner.channel + first, corner.pixel + row(band));
        }
    }

    INLINE void make_tiles(const Args& args, u32 steps) {
        const bool finishes = finisher(args) == blockIdx.y;
        Cursor cursor;
        u32 round = 0;
#pragma unroll 1
        for (u32 tile = blockIdx.x; tile < args.tiles; tile += gridDim.x, round++) {
            const Corner corner(args, tile);
            Sums sums;
            start_from_bias(args, sums, corner);
            if (ACTIVATION == PRELU) load_slopes(args, corner);
            // Residuals may come from the previous kernel, so this waits for it. Storing needs no wait of its own,
            // since the results depend on panels that the producer loaded after its wait.
            if (args.has_residual && round == 0) await_inputs(args);
            if (args.has_residual && finishes) fetch_residuals(args, corner);
            multiply(args, sums, cursor, steps);
            if (SPLITS && gridDim.y > 1) gather(args, sums);
            if (!finishes) return;
            if (args.has_residual) {
                residuals_of(index).await(round & 1);
                store<true>(args, sums, corner);
            } else {
                await_stores();
                __syncwarp();
                store<false>(args, sums, corner);
            }
        }
        await_stores();
    }
};

// With REALLOCATES_REGISTERS the sums need most of the registers. The producer is then launched as a whole warpgroup,
// which gives its registers to the consumers.
constexpr int THREADS = 32 * WARPS + (REALLOCATES_REGISTERS ? 128 : 32);
constexpr int FETCHING_REGISTERS = WARPS == 8 ? 40 : 32, MULTIPLYING_REGISTERS = WARPS == 8 ? 232 : 160;

KERNEL(THREADS, RESIDENT) {
    const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
    if (threadIdx.x == 32 * WARPS) {
        args.filter.prefetch(), args.input.prefetch(), args.output.prefetch();
        if (args.has_residual) args.residual.prefetch();
    }
    create_barriers();
    const u32 begin = blockIdx.y * args.steps_per_block;
    const u32 steps = min(args.steps_per_block, args.steps - begin);
    if (warp < WARPS) {
        if constexpr (REALLOCATES_REGISTERS) increase_registers<MULTIPLYING_REGISTERS>();
        Warp{warp}.make_tiles(args, steps);
    } else {
        if constexpr (REALLOCATES_REGISTERS) decrease_registers<FETCHING_REGISTERS>();
        if (warp == WARPS && is_elected()) fetch_panels(args, begin, steps);
    }
}
