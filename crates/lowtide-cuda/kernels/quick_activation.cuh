// Fast approximations of the activations, for the epilogues of the tensor-core kernels.
//
// Sums from tensor cores are accurate only to about 1e-4, so approximations that are accurate to 1e-6 lose nothing, and
// they take a third of the instructions. They all propagate NaN.
#pragma once
#include "epilogue.cuh"

#if __CUDA_ARCH__ >= 800
INLINE float larger(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

INLINE float smaller(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#else
INLINE float larger(float a, float b) { return Max(a, b); }
INLINE float smaller(float a, float b) { return Min(a, b); }
#endif

INLINE float quick_sigmoid(float x) { return __fdividef(1, 1 + quick_exp2(-LOG2_E * x)); }

// The polynomial is a minimax fit to the logarithm of the normal distribution's tail, and the result is within 6e-7. It
// keeps falling beyond the fitted range, so at a distance of 16 the tail is exactly zero.
INLINE float quick_gelu(float x) {
    const float distance = fminf(fabsf(x), 16);
    float exponent = fmaf(-0.000487530371f, distance, 0.00719375722f);
    exponent = fmaf(exponent, distance, -0.0521302596f);
    exponent = fmaf(exponent, distance, -0.459621429f);
    exponent = fmaf(exponent, distance, -1.15098178f);
    exponent = fmaf(exponent, distance, -1.00000513f);
    return fmaf(-distance, quick_exp2(exponent), larger(x, 0));
}

template <Activation KIND>
INLINE float quick_activation(float x, float low, float high, float slope) {
    switch (KIND) {
        case CLAMP: return smaller(larger(x, low), high);
        case PRELU: return PRelu(x, slope);
        case SIGMOID: return quick_sigmoid(x);
        case TANH: return Tanh(x);
        case SILU: return x * quick_sigmoid(x);
        case GELU: return quick_gelu(x);
        case GELU_TANH: return x * quick_sigmoid(x * fmaf(x * x, 0.0713548163f, 1.59576912f));
        case HARD_SIGMOID: return HardSigmoid(x);
        case HARD_SWISH: return x * __saturatef(fmaf(x, 1.0f / 6, 0.5f));
        default: return x;
    }
}
