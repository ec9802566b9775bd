// attention.cu on sm_90, for f16 heads that are at most PANELS panels wide. A warpgroup keeps the scores and results of
// TILE queries in registers. The block's warpgroups share the keys and values, of which STAGES tiles are on their way.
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

// Shared memory has a barrier for each stage and for the queries, the stages, and the queries, which results replace.
constexpr int FIRST_STAGE = 1024, FIRST_QUERY = FIRST_STAGE + STAGES * 2 * TILE_BYTES;

INLINE u32 keys_of(u32 tile) { return shared_at(FIRST_STAGE + tile % STAGES * 2 * TILE_BYTES); }

// A lane has two rows, eight apart, and in each two neighbours of every eight columns.
struct Rows {
    int first, own_column = threadIdx.x % 4 * 2;
    const Bias* biases[2];
    float scores[1][TILE / 2], mixed[PANELS][TILE / 2] = {}, largest[2] = {-INFINITE, -INFINITE}, totals[2] = {};

    INLINE static int at(int r, int n) { return n / 2 * 4 + 2 * r + n % 2; }

    INLINE void start_scores(u32 queries, u32 keys) {
        UNROLL for (int slice = 0; slice < PANELS * SLICES; slice++) {
            const int offset = (slice / SLICES * PANEL_BYTES + slice % SLICES * 32) / 16;
            if (slice == 0) start_first_product(scores[0], describe_panel(queries), describe_panel(keys));
            else start_product(scores[0], describe_panel(queries) + offset, describe_panel(keys) + offset);
        }
    }

    // Turns scores into weights, and rescales what was summed before.
    INLINE void weigh(const Args& args, int first_key, bool is_edge) {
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
            const float base = peak == -INFINITE ? 0 : peak, shrink = quick_exp2((largest[r] - base) * to_exponent);
            largest[r] = peak;
            totals[r] *= shrink;
            UNROLL for (int n = 0; n < TILE / 4; n++) {
                UNROLL for (int panel = 0; panel < PANELS; panel++) mixed[panel][at(r, n)] *= shrink;
                float& score = scores[0][at(r, n)];
                score = quick_exp2((score - base) * to_exponent);
                totals[r] += score;
            }
        }
    }

    // With NEXT, the next tile's scores are made meanwhile.
    template <bool NEXT>
    INLINE void mix(u32 tile, u32 queries) {
        u32 weights[SLICES][4];
        UNROLL for (int i = 0; i < TILE / 4; i++) {
            weights[i / 4][i % 4] = to_half_pair(scores[0][2 * i], scores[0][2 * i + 1]);
        }
        if (NEXT) barrier((tile + 1) % STAGES).await((tile + 1) / STAGES & 1);
        const u64 values = describe_panel(keys_of(tile) + TILE_BYTES);
        settle(mixed);
        begin_products();
        UNROLL for (int slice = 0; slice < SLICES; slice++) {
            UNROLL for (int panel = 0; panel < PANELS; panel++) {
                start_plain_product(mixed[panel], weights[slice],
                                    values + (panel * PANEL_BYTES + 16 * slice * ROW_BYTES) / 16);
            }
        }
        if (NEXT) start_scores(queries, keys_of(tile + 1));
        close_product_group();
        await_product_groups<0>();
        settle(mixed);
        if (NEXT) settle(scores);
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
                const float* pair = mixed[j / SLICES] + j % SLICES * 8 + 2 * i;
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
    const int first_query = args.query_tiles.take(batch) * groups * TILE, head = args.heads.take(batch);
    const u32 tiles = ((args.causal ? min(args.keys, first_query + groups * TILE) : args.keys) + TILE - 1) / TILE;
    const auto fetch = [&](u32 to, const TensorMap& map, Barrier done, int row) {
        UNROLL for (int p = 0; p < PANELS; p++) {
            load_box(to + p * PANEL_BYTES, map, done, p * PANEL_DEPTH, row, head, batch);
        }
    };
    const auto fetch_tile = [&](u32 tile) {
        barrier(tile % STAGES).announce(2 * TILE_BYTES);
        fetch(keys_of(tile), args.key, barrier(tile % STAGES), tile * TILE);
        fetch(keys_of(tile) + TILE_BYTES, args.value, barrier(tile % STAGES), tile * TILE);
    };
    if (threadIdx.x <= STAGES) barrier(threadIdx.x).create(1);
    if (threadIdx.x == 32) args.query.prefetch(), args.key.prefetch(), args.value.prefetch(), args.output.prefetch();
    publish_barriers();
    __syncthreads();
    if (BIASED || warp == 0) await_earlier_steps();
    if (warp == 0 && is_elected()) {
        barrier(STAGES).announce(groups * TILE_BYTES);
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
    settle(rows.scores);
#pragma unroll 1
    for (u32 tile = 0;; tile++) {
        if (warp_query < args.queries) rows.weigh(args, tile * TILE, (tile + 1) * TILE > seen_by_all);
        if (tile + 1 == tiles) break;
        rows.mix<true>(tile, shared_at(group_offset));
        if (tile + STAGES < tiles) {
            __syncthreads();
            if (warp == 0 && is_elected()) fetch_tile(tile + STAGES);
            __syncwarp();
        }
    }
    rows.mix<false>(tiles - 1, 0);

    __syncthreads();
    const int patches = group_offset + warp % 4 * 16 * ROW_BYTES;
    rows.store(args, shared_memory() + patches);
    show_to_copies();
    __syncwarp();
    if (!is_elected()) return;
    UNROLL for (int p = 0; p < PANELS; p++) {
        store_box(args.output, shared_at(patches + p * PANEL_BYTES), p * PANEL_DEPTH, warp_query, head, batch);
    }
    await_stores();
}
