// The elementwise operators, on f32, f64 and i64, named as in the IR. NaN passes through them.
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
UNARY(Sign, (x > 0) - (x < 0))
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
UNARY(Sigmoid, 1 / (1 + exp(-x)))
UNARY(Silu, x * Sigmoid(x))
UNARY(Gelu, T(0.5) * x * (1 + erf(x * T(0.7071067811865476))))
UNARY(GeluTanh, T(0.5) * x * (1 + tanh(T(0.7978845608028654) * (x + T(0.044715) * x * x * x))))
UNARY(HardSigmoid, clamp<T>(x * T(1.0 / 6) + T(0.5), 0, 1))
UNARY(HardSwish, x * HardSigmoid(x))

BINARY(Add, a + b)
BINARY(Sub, a - b)
BINARY(Mul, a * b)
BINARY(Div, a / b)
BINARY(Rem, fmod(a, b))
BINARY(Pow, b == 2 ? a * a : pow(a, b))
BINARY(Atan2, atan2(a, b))
BINARY(PRelu, a < 0 ? a * b : a)
BINARY(Min, a < b || a != a ? a : b)
BINARY(Max, a > b || a != a ? a : b)
BINARY(Equal, a == b)
BINARY(Less, a < b)
BINARY(LessEqual, a <= b)
BINARY(And, a & b)
BINARY(Or, a | b)
BINARY(Xor, a ^ b)

// Integers wrap, which C++ promises for unsigned ones only. Callers report a zero divisor.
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
