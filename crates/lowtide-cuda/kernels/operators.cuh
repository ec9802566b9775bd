// The elementwise operators, as functions of one element in f32, f64 or i64.
//
// They are named as in the IR, so that the host can generate a call from an operator's name. They all propagate NaN.
#pragma once
#include "common.cuh"

#define UNARY(name, expression) template <class T> INLINE T name(T x) { return expression; }
#define BINARY(name, expression) template <class T> INLINE T name(T a, T b) { return expression; }

template <class T>
INLINE T clamp(T x, T low, T high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

UNARY(Neg, -x)
UNARY(Abs, fabs(x))
UNARY(Sign, x != x ? x : T((x > 0) - (x < 0)))
UNARY(Relu, x < 0 ? 0 : x)
UNARY(Not, ~x)
UNARY(Floor, floor(x))
UNARY(Ceil, ceil(x))
UNARY(Trunc, trunc(x))
UNARY(Round, rint(x))
UNARY(Sqrt, sqrt(x))
UNARY(Rsqrt, 1 / sqrt(x))
UNARY(Exp, exp(x))
UNARY(Expm1, expm1(x))
UNARY(Log, log(x))
UNARY(Log1p, log1p(x))
UNARY(Sin, sin(x))
UNARY(Cos, cos(x))
UNARY(Tanh, tanh(x))
UNARY(Erf, erf(x))
UNARY(Erfc, erfc(x))
UNARY(Sigmoid, 1 / (1 + exp(-x)))
UNARY(Silu, x * Sigmoid(x))
// The usual formulas have `1 + erf` and `1 + tanh`, which lose all their precision for large negative numbers.
UNARY(Gelu, T(0.5) * x * erfc(x * T(-0.7071067811865476)))
UNARY(GeluTanh, x * Sigmoid(T(1.5957691216057308) * (x + T(0.044715) * x * x * x)))
UNARY(HardSigmoid, clamp<T>(x * T(1.0 / 6) + T(0.5), 0, 1))
UNARY(HardSwish, x * HardSigmoid(x))

// This is faster than `erfcf`. The polynomial is the CPU back end's fit to log2 of the normal distribution's tail.
INLINE float Gelu(float x) {
    constexpr float END = 12.9f;
    constexpr float LOG2_TAIL[] = {-1.0f,         -1.1511103f,     -0.4591544f,    -0.05267432f,
                                   0.007322275f,  -0.00031978168f, -0.000125661f,  3.344849e-5f,
                                   -4.094647e-6f, 2.8260433e-7f,   -1.0547123e-8f, 1.6567059e-10f};
    const float distance = fabsf(x);
    float exponent = LOG2_TAIL[11];
    UNROLL for (int degree = 10; degree >= 0; degree--) exponent = fmaf(exponent, distance, LOG2_TAIL[degree]);
    const float tail = distance > END ? 0 : quick_exp2(exponent);
    return x * (x < 0 ? tail : 1 - tail);
}

BINARY(Add, a + b)
BINARY(Sub, a - b)
BINARY(Mul, a * b)
BINARY(Div, a / b)
BINARY(Rem, fmod(a, b))
BINARY(Pow, b == 2 ? a * a : pow(a, b))
BINARY(Atan2, atan2(a, b))
BINARY(PRelu, a > 0 ? a : a * b)
BINARY(Min, a < b || a != a ? a : b)
BINARY(Max, a > b || a != a ? a : b)
BINARY(Equal, a == b)
BINARY(Less, a < b)
BINARY(LessEqual, a <= b)
BINARY(And, a & b)
BINARY(Or, a | b)
BINARY(Xor, a ^ b)

// Integer arithmetic wraps, which C++ guarantees only for unsigned types. Division by zero gives an arbitrary value
// here, and the generated code reports it as a fault.
INLINE i64 Neg(i64 x) { return 0 - (u64)x; }
INLINE i64 Abs(i64 x) { return x < 0 ? Neg(x) : x; }
INLINE i64 Add(i64 a, i64 b) { return (u64)a + (u64)b; }
INLINE i64 Sub(i64 a, i64 b) { return (u64)a - (u64)b; }
INLINE i64 Mul(i64 a, i64 b) { return (u64)a * (u64)b; }
INLINE i64 Div(i64 a, i64 b) { return b == 0 || b == -1 ? Neg(a) : a / b; }
INLINE i64 Rem(i64 a, i64 b) { return b == 0 || b == -1 ? 0 : a % b; }

INLINE i64 Pow(i64 a, i64 b) {
    if (b < 0 && a != 1 && a != -1) return 0;
    i64 power = 1;
    for (u64 left = Abs(b); left != 0; left >>= 1, a = Mul(a, a)) {
        if (left & 1) power = Mul(power, a);
    }
    return power;
}
