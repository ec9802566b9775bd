// Attention for aligned f16 tensors on `mma.sync`, with the scores kept in registers as in FlashAttention-2 (Dao,
// 2023).
//
// Layout: as in attention.cu, with heads of at most HEAD columns, a multiple of 16. Shared memory is a ring of STAGES
// stages, each with a tile of keys and a tile of values, in rows of PITCH bytes.
//
// Threads: a block of four warps takes TILE queries of one head. Each warp holds 16 queries, their scores and their
// outputs in registers. The warps share the keys and values.
//
// Loops:
//   start copying the first STAGES - 1 tiles of keys and values
//   for each tile, up to the diagonal if the mask is causal
//       wait for it, and start copying a later one into the stage that has just become free
//       scores = queries * transpose(keys), then the online softmax, then outputs += weights * values
//   divide the outputs by their totals, and store them
//
// BIASED means that there is a bias.
#include "attention.cuh"

constexpr int THREADS = 128, TILE = 64, STAGES = 3;
// A row has 16 bytes of padding, so that the same chunk of eight neighbouring rows lies in different banks.
constexpr int PITCH = 2 * HEAD + 16, ROW_CHUNKS = HEAD / 8, TILE_BYTES = TILE * PITCH;

// Exponentials are computed in base 2, so scores are multiplied by log2(e). Without a bias that is folded into the
// scale. A bias may be near the largest float, so with one it is done after the row's peak has been subtracted.
constexpr float BEFORE_PEAK = BIASED ? 1 : LOG2_E, AFTER_PEAK = BIASED ? LOG2_E : 1;

// One warp's queries and their running results. A lane has two rows, eight apart, and two neighbouring columns out of
// every eight.
struct Queries {
    int first, lane;
    const Bias* biases[2];
    u32 words[HEAD / 16][4];
    float outputs[HEAD / 8][4] = {}, largest[2] = {-INFINITE, -INFINITE}, totals[2] = {};

    INLINE int row(int r) const { return first + lane / 4 + 8 * r; }

    INLINE Queries(const Args& args, int batch, int head, int first) : first(first), lane(threadIdx.x % 32) {
        UNROLL for (int r = 0; r < 2; r++) {
            const int query = min(row(r), args.queries - 1);
            const u32* own = (const u32*)args.query.row(batch, head, query) + lane % 4;
            UNROLL for (int c = 0; c < ROW_CHUNKS; c++) {
                words[c / 2][c % 2 * 2 + r] = 8 * c < args.depth ? own[4 * c] : 0;
            }
            biases[r] = args.bias.row(batch, head, query);
        }
    }

    // Processes one tile of keys and values. EDGE means that some of its keys are past the end or masked causally.
    template <bool EDGE>
    INLINE void attend(const Args& args, const char* keys, int first_key) {
        const int keys_left = args.keys - first_key;
        float scores[TILE / 8][4] = {};
        const char* own = keys + (lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2 * 16;
        UNROLL for (int k = 0; k < TILE / 16; k++) {
            if (EDGE && 16 * k >= keys_left) break;
            UNROLL for (int d = 0; d < HEAD / 16; d++) {
                u32 b[4];
                load_matrices(b, own + 16 * k * PITCH + 32 * d);
                mma_f16(scores[2 * k], words[d], b[0], b[1]);
                mma_f16(scores[2 * k + 1], words[d], b[2], b[3]);
            }
        }

        UNROLL for (int r = 0; r < 2; r++) {
            const int visible = args.causal ? min(args.keys, row(r) + 1) : args.keys;
            float peak = largest[r];
            UNROLL for (int n = 0; n < TILE / 4; n++) {
                const int key = first_key + n / 2 * 8 + lane % 4 * 2 + n % 2;
                float& score = scores[n / 2][2 * r + n % 2];
                if (EDGE && key >= visible) score = -INFINITE;
                else if (BIASED) score = fmaf(score, args.scale, number(biases[r][key * args.bias_key_stride]));
                else score *= args.scale * BEFORE_PEAK;
                peak = fmaxf(peak, score);
            }
            UNROLL for (int by = 1; by < 4; by *= 2) peak = fmaxf(peak, __shfl_xor_sync(WHOLE_WARP, peak, by));
            // While a row has only masked scores, its weights must be 0 and not NaN.
            const float base = peak == -INFINITE ? 0 : peak, rescale = quick_exp2((largest[r] - base) * AFTER_PEAK);
            largest[r] = peak;
            totals[r] *= rescale;
            UNROLL for (int n = 0; n < HEAD / 4; n++) outputs[n / 2][2 * r + n % 2] *= rescale;
            UNROLL for (int n = 0; n < TILE / 4; n++) {
                float& score = scores[n / 2][2 * r + n % 2];
                score = quick_exp2((score - base) * AFTER_PEAK);
                totals[r] += score;
            }
        }

        own = keys + TILE_BYTES + lane % 16 * PITCH + lane / 16 * 16;
        UNROLL for (int k = 0; k < TILE / 16; k++) {
            if (EDGE && 16 * k >= keys_left) break;
            u32 weights[4];
            UNROLL for (int i = 0; i < 4; i++) {
                weights[i] = to_half_pair(scores[2 * k + i / 2][i % 2 * 2], scores[2 * k + i / 2][i % 2 * 2 + 1]);
            }
            UNROLL for (int d = 0; d < HEAD / 16; d++) {
                u32 b[4];
                load_transposed_matrices(b, own + 16 * k * PITCH + 32 * d);
                mma_f16(outputs[2 * d], weights, b[0], b[1]);
                mma_f16(outputs[2 * d + 1], weights, b[2], b[3]);
            }
        }
    }

    // The outputs pass through 16 rows of shared memory, so that neighbouring lanes write neighbouring addresses.
    INLINE void store(const Args& args, int batch, int head, char* rows) {
        UNROLL for (int r = 0; r < 2; r++) {
            UNROLL for (int by = 1; by < 4; by *= 2) totals[r] += __shfl_xor_sync(WHOLE_WARP, totals[r], by);
            const bool is_zero = args.zero_masked_rows && totals[r] == 0;
            const float factor = 1 / totals[r];
            u32* own = (u32*)(rows + (lane / 4 + 8 * r) * PITCH) + lane % 4;
            UNROLL for (int c = 0; c < ROW_CHUNKS; c++) {
                own[4 * c] = is_zero ? 0 : to_half_pair(outputs[c][2 * r] * factor, outputs[c][2 * r + 1] * factor);
            }
        }
        __syncwarp();
        UNROLL for (int i = 0; i < ROW_CHUNKS / 2; i++) {
            const int r = (32 * i + lane) / ROW_CHUNKS, c = (32 * i + lane) % ROW_CHUNKS;
            if (first + r < args.queries && 8 * c < args.width) {
                ((uint4*)args.output.row(batch, head, first + r))[c] = *(const uint4*)(rows + r * PITCH + 16 * c);
            }
        }
    }
};

KERNEL(THREADS, 1) {
    u32 batch = blockIdx.x;
    const int first_query = args.query_tiles.divmod(batch) * TILE;
    const int head = args.heads.divmod(batch), warp = threadIdx.x / 32;
    const int end = args.causal ? min(args.keys, first_query + TILE) : args.keys;
    const auto fetch = [&](int first_key, int stage) {
        const f16 *keys = args.key.row(batch, head, first_key), *values = args.value.row(batch, head, first_key);
        // Only whole groups of 16 keys are multiplied.
        const int rows = first_key < end ? min(TILE, args.keys - first_key + 15 & ~15) : 0;
#pragma unroll 1
        for (u32 chunk = threadIdx.x; chunk < rows * ROW_CHUNKS; chunk += THREADS) {
            const int row = chunk / ROW_CHUNKS, column = chunk % ROW_CHUNKS * 8;
            const bool exists = first_key + row < args.keys;
            char* to = shared_memory() + 2 * stage * TILE_BYTES + row * PITCH + 2 * column;
            start_copy(to, keys + row * args.key.pitch() + column, exists && column < args.depth);
            start_copy(to + TILE_BYTES, values + row * args.value.pitch() + column, exists && column < args.width);
        }
        close_copy_group();
    };
    await_earlier_steps();
    Queries queries(args, batch, head, first_query + 16 * warp);
    UNROLL for (int stage = 0; stage < STAGES - 1; stage++) fetch(stage * TILE, stage);

    int stage = 0;
#pragma unroll 1
    for (int first_key = 0; first_key < end; first_key += TILE) {
        await_copy_groups<STAGES - 2>();
        __syncthreads();
        fetch(first_key + (STAGES - 1) * TILE, stage == 0 ? STAGES - 1 : stage - 1);
        const char* keys = shared_memory() + 2 * stage * TILE_BYTES;
        const int seen_by_all = args.causal ? min(args.keys, queries.first + 1) : args.keys;
        stage = stage == STAGES - 1 ? 0 : stage + 1;
        if (queries.first >= args.queries) continue;
        if (first_key + TILE <= seen_by_all) queries.attend<false>(args, keys, first_key);
        else queries.attend<true>(args, keys, first_key);
    }
    __syncthreads();
    queries.store(args, batch, head, shared_memory() + 16 * warp * PITCH);
}
