// The epilogue of a convolution, which is what follows its sums: bias, residual, activation and the store.
//
// It works on a quad of channels at one pixel, where pixels are numbered through `[N, H, W]`. The residual is added
// before the activation, or after it with `activate_first`. All of this is selected at run time, because a few uniform
// branches cost less than compiling each combination.
#pragma once
#include "operators.cuh"

// The host passes these by number: see `activation` in launch/product.rs.
enum Activation { NONE, CLAMP, PRELU, SIGMOID, TANH, SILU, GELU, GELU_TANH, HARD_SIGMOID, HARD_SWISH };

// A tensor `[N, H, W, groups, channels]` of f32 or f16.
struct FloatTensor {
    void* data;
    PixelStrides strides;
    i64 group_stride, is_half;
};

// A quad of channels of one group, with their biases and PReLU slopes. `count` is the number of the group's channels
// from `first` on, so the quad is partial if that is below four.
struct Channels {
    int group, first, count;
    Quad<f32> bias, slopes;
};

struct Epilogue {
    FloatTensor output, residual;
    const float *bias, *slopes;
    Divisor width, height;
    int group_channels, activation, activate_first;
    float low, high;
    u32 pixels;

    INLINE void prefetch_channels(int group, int first) const {
        if (first >= group_channels) return;
        if (bias) prefetch(bias + group * group_channels + first);
        if (slopes) prefetch(slopes + group * group_channels + first);
    }

    INLINE Channels channels(int group, int first) const {
        Channels channels = {group, first, group_channels - first};
        if (bias) channels.bias = load_quad(bias + group * group_channels + first, channels.count);
        if (slopes) channels.slopes = load_quad(slopes + group * group_channels + first, channels.count);
        return channels;
    }

    INLINE void activate(Quad<f32>& values, const Channels& channels) const {
#define CASE(name, expression)                   \
    case name:                                   \
        UNROLL for (int i = 0; i < 4; i++) {     \
            const float x = values.at[i];        \
            values.at[i] = expression;           \
        }                                        \
        break;
        switch (activation) {
            CASE(CLAMP, clamp(x, low, high))
            CASE(PRELU, PRelu(x, channels.slopes.at[i]))
            CASE(SIGMOID, Sigmoid(x))
            CASE(TANH, Tanh(x))
            CASE(SILU, Silu(x))
            CASE(GELU, Gelu(x))
            CASE(GELU_TANH, GeluTanh(x))
            CASE(HARD_SIGMOID, HardSigmoid(x))
            CASE(HARD_SWISH, HardSwish(x))
        }
    }

    INLINE i64 offset(const FloatTensor& tensor, u32 pixel, const Channels& channels) const {
        const int x = width.divmod(pixel), y = height.divmod(pixel);
        return tensor.strides.offset(pixel, y, x) + channels.group * tensor.group_stride + channels.first;
    }

    // This is separate from `finish` so that a kernel can start the load early, and hide its latency.
    INLINE Quad<f32> load_residual(u32 pixel, const Channels& channels) const {
        if (!residual.data || pixel >= pixels) return {};
        const i64 at = offset(residual, pixel, channels);
        return residual.is_half ? load_floats((const f16*)residual.data + at, channels.count)
                                : load_floats((const f32*)residual.data + at, channels.count);
    }

    // Applies the whole epilogue to a quad of sums, and stores the results.
    INLINE void finish(u32 pixel, const Channels& channels, Quad<f32> sums, Quad<f32> residuals) const {
        UNROLL for (int i = 0; i < 4; i++) sums.at[i] += channels.bias.at[i];
        UNROLL for (int i = 0; i < 4; i++) if (!activate_first) sums.at[i] += residuals.at[i];
        activate(sums, channels);
        UNROLL for (int i = 0; i < 4; i++) if (activate_first) sums.at[i] += residuals.at[i];
        const i64 at = offset(output, pixel, channels);
        if (output.is_half) store_quad((f16*)output.data + at, sums, channels.count);
        else store_quad((f32*)output.data + at, sums, channels.count);
    }
};

INLINE void accumulate(Quad<f32>& sums, Quad<f32> terms) {
    UNROLL for (int i = 0; i < 4; i++) sums.at[i] += terms.at[i];
}
