// Attention, softmax(scale * Q * transpose(K) + bias) * V, for any element types, strides and head sizes. As in
// FlashAttention (Dao et al., 2022), the scores are never stored in global memory.
//
// Layout: Q, K, V and the output are `[batch, heads, rows, columns]` with contiguous columns. Shared memory holds four
// tiles of TILE x TILE factors, each made of panels (see panel.cuh): queries, keys, transposed values and softmax
// weights.
//
// Threads: a block of four warps computes TILE columns of the output for TILE queries of one head. Each warp has 16 of
// the queries. Blocks are numbered by column tile first, then by query tile, head and batch.
//
// Loops:
//   for each tile of keys, up to the diagonal if the mask is causal
//       for each TILE of the depth: load queries and keys, and add their product to the scores
//       online softmax: if a row's largest score has grown, rescale its outputs and its total
//       outputs += weights * values
//   divide the outputs by their totals, and store them
//
// With ALIGNED, every quad of the inputs is whole and aligned.
#include "attention.cuh"
#include "panel.cuh"

constexpr int THREADS = 128, TILE = 64;
constexpr int PANEL_BYTES = TILE * ROW_BYTES, TILE_BYTES = TILE * TILE * sizeof(Factor);

typedef float WarpTile[1][TILE / 8][4];

// The address of an element in a tile.
INLINE Factor* element(char* tile, int row, int column) {
    char* panel = tile + column / PANEL_DEPTH * PANEL_BYTES;
    return (Factor*)(panel + chunk_offset(row, column % PANEL_DEPTH / CHUNK)) + column % CHUNK;
}

// Loads a tile from a matrix, starting at `corner`. The matrix has `rows` and `columns` left from there, and the rest
// of the tile is filled with zeros.
template <bool TRANSPOSE, class T>
INLINE void load_tile(char* tile, const T* corner, i64 pitch, int rows, int columns) {
    constexpr int QUADS = TILE * TILE / 4 / THREADS;
    // When transposing, a warp's lanes take different rows, so that their stores go to different banks.
    const int t = threadIdx.x, first_row = TRANSPOSE ? t / 2 : t / 16, first_column = 4 * (TRANSPOSE ? t % 2 : t % 16);
    constexpr int ROW_STEP = TRANSPOSE ? 0 : 8, COLUMN_STEP = TRANSPOSE ? 8 : 0;
    Quad<T> quads[QUADS];
    UNROLL for (int n = 0; n < QUADS; n++) {
        const int row = first_row + n * ROW_STEP, column = first_column + n * COLUMN_STEP;
        quads[n] = load_quad<ALIGNED>(corner + row * pitch + column, row < rows ? columns - column : 0);
    }
    UNROLL for (int n = 0; n < QUADS; n++) {
        const int row = first_row + n * ROW_STEP, column = first_column + n * COLUMN_STEP;
        Quad<Factor> factors;
        UNROLL for (int i = 0; i < 4; i++) factors.at[i] = to_factor(quads[n].at[i]);
        if (!TRANSPOSE) *(Quad<Factor>*)element(tile, row, column) = factors;
        UNROLL for (int i = 0; i < 4; i++) if (TRANSPOSE) *element(tile, column + i, row) = factors.at[i];
    }
}

// Adds the warp's 16 rows of `a * transpose(b)` to `sums`. Both tiles are zero from column `depth` on.
INLINE void multiply_tiles(WarpTile& sums, const char* a, const char* b, int depth) {
    const LaneOffsets lane(threadIdx.x / 32 * 16, 0, 0);
#pragma unroll(PRECISION == F32 ? 1 : 8)
    for (int slice = 0; slice < TILE / (2 * CHUNK); slice++) {
        const int panel = slice / SLICES * PANEL_BYTES;
        if (slice * 2 * CHUNK < depth) multiply_slice<false, false>(sums, a + panel, b + panel, lane, slice % SLICES);
    }
}

KERNEL(WITHOUT_SPILLS(THREADS)) {
    await_earlier_steps();
    u32 batch = blockIdx.x;
    const int first_column = args.column_tiles.divmod(batch) * TILE;
    const int first_query = args.query_tiles.divmod(batch) * TILE;
    const int head = args.heads.divmod(batch);
    char *const queries = shared_memory(), *const keys = queries + TILE_BYTES;
    char *const values = keys + TILE_BYTES, *const weights = values + TILE_BYTES;
    // As in every tensor-core result, a thread has two rows, eight apart, and two neighbouring columns out of every
    // eight.
    const int own_row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, own_column = threadIdx.x % 4 * 2;

    WarpTile outputs = {};
    float largest[2] = {-INFINITE, -INFINITE}, totals[2] = {};
    const int end = args.causal ? min(args.keys, first_query + TILE) : args.keys;
    for (int first_key = 0; first_key < end; first_key += TILE) {
        WarpTile scores = {};
        const int keys_left = args.keys - first_key;
        for (int d = 0; d < args.depth; d += TILE) {
            __syncthreads();
            if (first_key == 0 || args.depth > TILE) {
                const Query* corner = args.query.row(batch, head, first_query) + d;
                load_tile<false>(queries, corner, args.query.pitch(), args.queries - first_query, args.depth - d);
            }
            load_tile<false>(keys, args.key.row(batch, head, first_key) + d, args.key.pitch(), keys_left,
                             args.depth - d);
            if (d == 0) {
                const Value* corner = args.value.row(batch, head, first_key) + first_column;
                load_tile<true>(values, corner, args.value.pitch(), keys_left, args.width - first_column);
            }
            __syncthreads();
            multiply_tiles(scores, queries, keys, args.depth - d);
        }

        UNROLL for (int r = 0; r < 2; r++) {
            const int query = first_query + own_row + 8 * r;
            const int visible = args.causal ? min(args.keys, query + 1) : args.keys;
            const Bias* bias = args.bias.row(batch, head, min(query, args.queries - 1));
            float peak = largest[r];
            UNROLL for (int n = 0; n < TILE / 4; n++) {
                const int key = first_key + n / 2 * 8 + own_column + n % 2;
                float& score = scores[0][n / 2][2 * r + n % 2];
                const Bias added = args.bias.data && key < visible ? bias[key * args.bias_key_stride] : Bias{};
                score = key < visible ? fmaf(score, args.scale, number(added)) : -INFINITE;
                peak = fmaxf(peak, score);
            }
            UNROLL for (int lane = 1; lane < 4; lane *= 2) peak = fmaxf(peak, __shfl_xor_sync(WHOLE_WARP, peak, lane));
            // While a row has only masked scores, its weights must be 0 and not NaN.
            const float base = peak == -INFINITE ? 0 : peak, rescale = expf(largest[r] - base);
            largest[r] = peak;
            totals[r] *= rescale;
            UNROLL for (int n = 0; n < TILE / 4; n++) {
                const float weight = expf(scores[0][n / 2][2 * r + n % 2] - base);
                totals[r] += weight;
                outputs[0][n / 2][2 * r + n % 2] *= rescale;
                *element(weights, own_row + 8 * r, n / 2 * 8 + own_column + n % 2) = to_factor(weight);
            }
        }
        __syncwarp();
        multiply_tiles(outputs, weights, values, keys_left);
    }

    UNROLL for (int r = 0; r < 2; r++) {
        UNROLL for (int lane = 1; lane < 4; lane *= 2) totals[r] += __shfl_xor_sync(WHOLE_WARP, totals[r], lane);
        const int query = first_query + own_row + 8 * r;
        const bool is_zero = args.zero_masked_rows && totals[r] == 0;
        const float factor = 1 / totals[r];
        Output* output = args.output.row(batch, head, query);
        UNROLL for (int n = 0; n < TILE / 4; n++) {
            const int column = first_column + n / 2 * 8 + own_column + n % 2;
            const float value = is_zero ? 0 : outputs[0][n / 2][2 * r + n % 2] * factor;
            if (query < args.queries && column < args.width) output[column] = cast<Output>(value);
        }
    }
}
