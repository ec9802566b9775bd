// Attention for f16 tensors on sm_90, with TMA copies and `wgmma`. The algorithm is that of attention.cu.
//
// Layout: Q, K, V and the output are tensor maps of `[batch, heads, rows, columns]`. A tile is TILE rows of PANELS
// panels side by side, each with 64 columns. Shared memory has, in order:
//
//   barriers | STAGES x (tile of keys, tile of values) | a tile of queries for each warpgroup
//
// The outputs finally overwrite the queries.
//
// Threads: a block has one or two warpgroups, which share the keys and values. Each takes TILE queries of one head, and
// keeps their scores and outputs in registers. One thread of the first warp starts all the loads.
//
// Loops:
//   load the queries and the first STAGES tiles, and compute the first tile's scores
//   for each tile, up to the diagonal if the mask is causal
//       online softmax of its scores
//       outputs += weights * values, together with the next tile's scores
//       refill its stage with a later tile
//   divide the outputs by their totals, and store them
//
// BIASED means that there is a bias.
#include "hopper.cuh"

struct Args {
    TensorMap query, key, value, output;
    const Bias* bias;
    PixelStrides bias_strides;
    i64 bias_key_stride;
    Divisor query_tiles, heads;
    int queries, keys, causal, zero_masked_rows;
    float scale;  // Positive.
};

constexpr int TILE = 64, PANEL_BYTES = TILE * ROW_BYTES, TILE_BYTES = PANELS * PANEL_BYTES;

// Offsets in shared memory. There is a barrier for each stage, and then one for the queries.
constexpr int FIRST_STAGE = 1024, FIRST_QUERY = FIRST_STAGE + STAGES * 2 * TILE_BYTES;

INLINE u32 keys_of(u32 tile) { return shared_at(FIRST_STAGE + tile % STAGES * 2 * TILE_BYTES); }

// One lane's scores and running results. It has two rows, eight apart, and two neighbouring columns out of every eight.
struct Rows {
    int first, own_column = threadIdx.x % 4 * 2;
    const Bias* biases[2];
    float scores[1][TILE / 2], outputs[PANELS][TILE / 2] = {}, largest[2] = {-INFINITE, -INFINITE}, totals[2] = {};

    INLINE static int at(int r, int n) { return n / 2 * 4 + 2 * r + n % 2; }

    INLINE void start_scores(u32 queries, u32 keys) {
        UNROLL for (int slice = 0; slice < PANELS * SLICES; slice++) {
            const int offset = (slice / SLICES * PANEL_BYTES + slice % SLICES * 32) / 16;
            if (slice == 0) start_first_product(scores[0], describe_panel(queries), describe_panel(keys));
            else start_product(scores[0], describe_panel(queries) + offset, describe_panel(keys) + offset);
        }
    }

    // Turns the scores into weights, and rescales the outputs so far if a row's largest score has grown. `is_edge`
    // means that some of the tile's keys are past the end or masked causally.
    INLINE void online_softmax(const Args& args, int first_key, bool is_edge) {
        UNROLL for (int r = 0; r < 2; r++) {
            UNROLL for (int n = 0; BIASED && n < TILE / 4; n++) {
                const int key = min(first_key + own_column + n / 2 * 8 + n % 2, args.keys - 1);
                scores[0][at(r, n)] =
                    fmaf(scores[0][at(r, n)], args.scale, number(biases[r][key * args.bias_key_stride]));
            }
        }
        if (is_edge) {
            UNROLL for (int r = 0; r < 2; r++) {
                const int visible =
                    (args.causal ? min(args.keys, first + 8 * r + 1) : args.keys) - first_key - own_column;
                UNROLL for (int n = 0; n < TILE / 4; n++) {
                    if (n / 2 * 8 + n % 2 >= visible) scores[0][at(r, n)] = -INFINITE;
                }
            }
        }
        const float to_exponent = BIASED ? LOG2_E : args.scale * LOG2_E;
        UNROLL for (int r = 0; r < 2; r++) {
            float peaks[2] = {scores[0][at(r, 0)], scores[0][at(r, 1)]};
            UNROLL for (int n = 2; n < TILE / 4; n++) peaks[n % 2] = fmaxf(peaks[n % 2], scores[0][at(r, n)]);
            float peak = fmaxf(fmaxf(peaks[0], peaks[1]), largest[r]);
            UNROLL for (int by = 1; by < 4; by *= 2) peak = fmaxf(peak, __shfl_xor_sync(WHOLE_WARP, peak, by));
            // While a row has only masked scores, its weights must be 0 and not NaN.
            const float base = peak == -INFINITE ? 0 : peak, rescale = quick_exp2((largest[r] - base) * to_exponent);
            largest[r] = peak;
            totals[r] *= rescale;
            UNROLL for (int n = 0; n < TILE / 4; n++) {
                UNROLL for (int panel = 0; panel < PANELS; panel++) outputs[panel][at(r, n)] *= rescale;
                float& score = scores[0][at(r, n)];
                score = quick_exp2((score - base) * to_exponent);
                totals[r] += score;
            }
        }
    }

    // Adds the weights times the tile's values to the outputs. With NEXT, it computes the next tile's scores in the
    // same group of products.
    template <bool NEXT>
    INLINE void add_values(u32 tile, u32 queries) {
        u32 weights[SLICES][4];
        UNROLL for (int i = 0; i < TILE / 4; i++) {
            weights[i / 4][i % 4] = to_half_pair(scores[0][2 * i], scores[0][2 * i + 1]);
        }
        if (NEXT) barrier((tile + 1) % STAGES).await((tile + 1) / STAGES & 1);
        const u64 values = describe_panel(keys_of(tile) + TILE_BYTES);
        fence_accumulators(outputs);
        begin_products();
        UNROLL for (int slice = 0; slice < SLICES; slice++) {
            UNROLL for (int panel = 0; panel < PANELS; panel++) {
                start_plain_product(outputs[panel], weights[slice],
                                    values + (panel * PANEL_BYTES + 16 * slice * ROW_BYTES) / 16);
            }
        }
        if (NEXT) start_scores(queries, keys_of(tile + 1));
        close_product_group();
        await_product_groups<0>();
        fence_accumulators(outputs);
        if (NEXT) fence_accumulators(scores);
    }

    INLINE void store(const Args& args, char* patches) {
        float factors[2];
        bool are_zero[2];
        UNROLL for (int r = 0; r < 2; r++) {
            UNROLL for (int by = 1; by < 4; by *= 2) totals[r] += __shfl_xor_sync(WHOLE_WARP, totals[r], by);
            factors[r] = __fdividef(1, totals[r]), are_zero[r] = args.zero_masked_rows && totals[r] == 0;
        }
        const int lane = threadIdx.x % 32;
        UNROLL for (int j = 0; j < PANELS * SLICES; j++) {
            u32 words[4];
            UNROLL for (int i = 0; i < 4; i++) {
                const float* pair = outputs[j / SLICES] + j % SLICES * 8 + 2 * i;
                words[i] = are_zero[i % 2] ? 0 : to_half_pair(pair[0] * factors[i % 2], pair[1] * factors[i % 2]);
            }
            store_matrices(patches + j / SLICES * PANEL_BYTES + chunk_offset(lane % 16,
                           j % SLICES * 2 + lane / 16), words);
        }
    }
};

KERNEL(256, PANELS == 1 && !BIASED ? 2 : 1) {
    const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0), groups = blockDim.x / 128;
    u32 batch = blockIdx.x;
    const int first_query = args.query_tiles.divmod(batch) * groups * TILE, head = args.heads.divmod(batch);
    const u32 tiles = ((args.causal ? min(args.keys, first_query + groups * TILE) : args.keys) + TILE - 1) / TILE;
    const auto fetch = [&](u32 to, const TensorMap& map, Barrier done, int row) {
        UNROLL for (int p = 0; p < PANELS; p++) {
            load_box(to + p * PANEL_BYTES, map, done, p * PANEL_DEPTH, row, head, batch);
        }
    };
    const auto fetch_tile = [&](u32 tile) {
        barrier(tile % STAGES).arrive_expecting(2 * TILE_BYTES);
        fetch(keys_of(tile), args.key, barrier(tile % STAGES), tile * TILE);
        fetch(keys_of(tile) + TILE_BYTES, args.value, barrier(tile % STAGES), tile * TILE);
    };
    if (threadIdx.x <= STAGES) barrier(threadIdx.x).create(1);
    if (threadIdx.x == 32) args.query.prefetch(), args.key.prefetch(), args.value.prefetch(), args.output.prefetch();
    publish_barriers();
    __syncthreads();
    if (BIASED || warp == 0) await_earlier_steps();
    if (warp == 0 && is_elected()) {
        barrier(STAGES).arrive_expecting(groups * TILE_BYTES);
#pragma unroll 1
        for (int g = 0; g < groups; g++) {
            fetch(shared_at(FIRST_QUERY + g * TILE_BYTES), args.query, barrier(STAGES), first_query + g * TILE);
        }
#pragma unroll 1
        for (u32 tile = 0; tile < min(tiles, STAGES); tile++) fetch_tile(tile);
    }
    __syncwarp();

    const int warp_query = first_query + 16 * warp, group_offset = FIRST_QUERY + warp / 4 * TILE_BYTES;
    const int seen_by_all = args.causal ? min(args.keys, warp_query + 1) : args.keys;
    Rows rows = {warp_query + (int)threadIdx.x % 32 / 4};
    UNROLL for (int r = 0; r < 2; r++) {
        rows.biases[r] = args.bias + args.bias_strides.offset(batch, head, min(rows.first + 8 * r, args.queries - 1));
    }
    barrier(STAGES).await(0);
    barrier(0).await(0);
    begin_products();
    rows.start_scores(shared_at(group_offset), keys_of(0));
    close_product_group();
    await_product_groups<0>();
    fence_accumulators(rows.scores);
#pragma unroll 1
    for (u32 tile = 0;; tile++) {
        if (warp_query < args.queries) rows.online_softmax(args, tile * TILE, (tile + 1) * TILE > seen_by_all);
        if (tile + 1 == tiles) break;
        rows.add_values<true>(tile, shared_at(group_offset));
        if (tile + STAGES < tiles) {
            __syncthreads();
            if (warp == 0 && is_elected()) fetch_tile(tile + STAGES);
            __syncwarp();
        }
    }
    rows.add_values<false>(tiles - 1, 0);

    __syncthreads();
    const int patches = group_offset + warp % 4 * 16 * ROW_BYTES;
    rows.store(args, shared_memory() + patches);
    fence_async_proxy();
    __syncwarp();
    if (!is_elected()) return;
    UNROLL for (int p = 0; p < PANELS; p++) {
        store_box(args.output, shared_at(patches + p * PANEL_BYTES), p * PANEL_DEPTH, warp_query, head, batch);
    }
    await_stores();
}
