// The arguments of both attention kernels.
#pragma once
#include "common.cuh"

// `[B, H, rows, columns]`.
template <class T>
struct Heads {
    T* data;
    PixelStrides strides;

    INLINE T* row(int batch, int head, int index) const { return data + strides.offset(batch, head, index); }
    INLINE i64 pitch() const { return strides.column; }
};

struct Args {
    Heads<const Query> query;
    Heads<const Key> key;
    Heads<const Value> value;
    Heads<Output> output;
    Heads<const Bias> bias;
    i64 bias_key_stride;
    Divisor column_tiles, query_tiles, heads;
    int queries, keys, depth, width, causal, zero_masked_rows;
    float scale;
};
