// The arguments that attention.cu and half_attention.cu share.
//
// The host defines the element types Query, Key, Value, Bias and Output. `depth` is the number of columns in the
// queries and keys, and `width` the number in the values and the output. The bias is `[batch, heads, queries, keys]`,
// and its `data` is null if there is none.
#pragma once
#include "common.cuh"

// A tensor `[batch, heads, rows, columns]` whose columns are contiguous.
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
