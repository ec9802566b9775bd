// Panels, which are the tiles of a product's factors in shared memory, and one warp's product of two of them.
//
// A panel's rows are pixels or channels. Each row has 128 bytes of the summed axis (the depth), in eight chunks of 16
// bytes. The chunks are swizzled: chunk `c` of row `r` is stored at position `c ^ (r % 8)`.
//
//   row 0:  0 1 2 3 4 5 6 7
//   row 1:  1 0 3 2 5 4 7 6
//   row 2:  2 3 0 1 6 7 4 5
//
// So the same chunk of eight neighbouring rows lies in different banks, and a warp reads them without conflicts. This
// is also the 128-byte swizzle of the TMA and of `wgmma`. A slice is two chunks, which is the depth of one tensor-core
// instruction.
//
// The host defines PRECISION as F32, TF32 or F16.
#pragma once
#include "common.cuh"

#define F32 0
#define TF32 1
#define F16 2

#if PRECISION == F16
typedef f16 Factor;
#else
typedef f32 Factor;
#endif

constexpr int ROW_BYTES = 128;
constexpr int CHUNK = 16 / sizeof(Factor), PANEL_DEPTH = 8 * CHUNK;
constexpr int SLICES = 4;  // Of two chunks each: the depth of one tensor-core instruction.

// The offset in bytes of a row's chunk from the start of its panel.
INLINE int chunk_offset(int row, int chunk) { return row * ROW_BYTES + ((chunk ^ (row & 7)) << 4); }

// Converts an element to a factor, rounding it to tf32 at that precision.
template <class T>
INLINE Factor to_factor(T x) {
#if PRECISION == TF32
    return __uint_as_float(round_to_tf32(__float_as_uint(number(x))));
#else
    return cast<Factor>(x);
#endif
}

// The offsets at which a lane reads two panels, for a warp whose rows start at multiples of 16. An exclusive or on bits
// 4 to 6 of an offset leads to the row's other chunks.
struct LaneOffsets {
    int a, b;

    INLINE LaneOffsets(int a_row, int b_row, int slice) {
        const int lane = threadIdx.x % 32;
#if PRECISION == F32
        a = in_register(chunk_offset(a_row + lane / 4, 2 * slice));
        b = in_register(chunk_offset(b_row + lane % 4 * 2, 2 * slice));
#else
        a = in_register(chunk_offset(a_row + lane % 16, 2 * slice + lane / 16));
        b = in_register(chunk_offset(b_row + lane / 16 * 8 + lane % 8, 2 * slice + lane / 8 % 2));
#endif
    }
};

// One warp adds one slice of `a * transpose(b)` to its M x N tiles of 16 x 8 sums. A lane's element `e` of a tile is in
// row `lane / 4 + e / 2 * 8` and column `lane % 4 * 2 + e % 2`. RAW means that a panel was copied without `to_factor`,
// so it is rounded here.
template <bool RAW_A, bool RAW_B, int M, int N>
INLINE void multiply_slice(float (&sums)[M][N][4], const char* a, const char* b, LaneOffsets lane, int slice) {
#if PRECISION == F32
    UNROLL for (int half = 0; half < 2; half++) {
        const int flip = (2 * slice + half) << 4;
        Quad<f32> rows[2 * M];
        UNROLL for (int i = 0; i < 2 * M; i++) rows[i] = *(const Quad<f32>*)(a + (lane.a ^ flip) + 8 * i * ROW_BYTES);
        UNROLL for (int j = 0; j < 2 * N; j++) {
            const int at = (lane.b ^ flip ^ j % 2 << 4) + (j / 2 * 8 + j % 2) * ROW_BYTES;
            const Quad<f32> column = *(const Quad<f32>*)(b + at);
            UNROLL for (int i = 0; i < 2 * M; i++) {
                float& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
                UNROLL for (int k = 0; k < 4; k++) sum = fmaf(rows[i].at[k], column.at[k], sum);
            }
        }
    }
#else
    u32 rows[M][4], columns[N / 2][4];
    const char *a_lane = a + (lane.a ^ slice << 5), *b_lane = b + (lane.b ^ slice << 5);
    UNROLL for (int i = 0; i < M; i++) load_matrices(rows[i], a_lane + 16 * i * ROW_BYTES);
    UNROLL for (int j = 0; j < N / 2; j++) load_matrices(columns[j], b_lane + 16 * j * ROW_BYTES);
    if constexpr (PRECISION == TF32) {
        UNROLL for (int e = 0; e < 4; e++) {
            UNROLL for (int i = 0; i < M; i++) if (RAW_A) rows[i][e] = round_to_tf32(rows[i][e]);
            UNROLL for (int j = 0; j < N / 2; j++) if (RAW_B) columns[j][e] = round_to_tf32(columns[j][e]);
        }
    }
    UNROLL for (int i = 0; i < M; i++) {
        UNROLL for (int j = 0; j < N; j++) {
            const u32 b0 = columns[j / 2][j % 2 * 2], b1 = columns[j / 2][j % 2 * 2 + 1];
            if constexpr (PRECISION == TF32) mma_tf32(sums[i][j], rows[i], b0, b1);
            else mma_f16(sums[i][j], rows[i], b0, b1);
        }
    }
#endif
}
