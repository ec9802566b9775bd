// Element types, index arithmetic and memory access, for every kernel.
//
// Counts of threads and sizes of axes fit in 31 bits, which the host checks. Offsets into memory have 64.
#pragma once
#include "ptx.cuh"

// Each kernel takes one `Args`, which the host fills field by field. The macro takes its launch bounds.
#define KERNEL(...)                                                                 \
    static_assert(sizeof(Args) == ARGS_BYTES, "the host fills in other arguments"); \
    extern "C" __global__ __launch_bounds__(__VA_ARGS__) void run(const __grid_constant__ Args args)

// Launch bounds for a kernel whose registers the assembler would spill before sm_90, to fit in one more block.
#if __CUDA_ARCH__ < 900
#define WITHOUT_SPILLS(threads) threads, 1
#else
#define WITHOUT_SPILLS(threads) threads
#endif

#define UNROLL _Pragma("unroll")
#define INFINITE __uint_as_float(0x7f800000)
constexpr u32 WHOLE_WARP = 0xffffffff;

struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct boolean { u8 byte; };

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_float = same<T, f16> || same<T, bf16> || same<T, f32> || same<T, f64>;

// An element as a number of C++.
template <class T> INLINE T number(T x) { return x; }
INLINE float number(f16 x) { return from_half_bits(x.bits); }
INLINE float number(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
INLINE u8 number(boolean x) { return x.byte != 0; }

// An element in the type that arithmetic on it uses: f32, f64 or i64.
template <class T>
INLINE auto wide(T x) {
    if constexpr (is_float<T>) return number(x);
    else return (i64)number(x);
}

// Floats round to nearest. They reach integers by way of i64, where they saturate, and then wrap.
template <class To, class From>
INLINE To cast(From element) {
    const auto x = number(element);
    if constexpr (same<To, boolean>) {
        return {(u8)(x != 0)};
    } else if constexpr (same<To, From>) {
        return element;
    } else if constexpr (same<To, f16>) {
        return {to_half_bits(cast<f32>(x))};
    } else if constexpr (same<To, bf16>) {
        const u32 bits = __float_as_uint(cast<f32>(x));
        return {(u16)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
    } else if constexpr (same<To, f32> && same<From, i64>) {
        return (f32)(f64)x;
    } else if constexpr (is_float<From> && !is_float<To>) {
        return (To)(x != x ? 0 : x >= 0x1p63f ? 0x7fffffffffffffff : x <= -0x1p63f ? (i64)(1ull << 63) : (i64)x);
    } else {
        return (To)x;
    }
}

// Divides numbers below 2^31 with one multiplication.
struct Divisor {
    u32 size, magic, shift;

    // Returns `index % size`, and leaves `index / size`.
    INLINE u32 take(u32& index) const {
        const u32 quotient = (__umulhi(index, magic) + index) >> shift, remainder = index - quotient * size;
        index = quotient;
        return remainder;
    }
};

INLINE u32 thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Four neighbouring elements: what one thread handles in most kernels.
template <class T>
struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) Quad {
    T at[4];
};

template <class T>
INLINE bool holds_quad(const T* address, int count, i64 stride) {
    return stride == 1 && count >= 4 && (u64)address % alignof(Quad<T>) == 0;
}

// Reads at most `count` elements; the rest are zero. With WHOLE the host has made sure that every quad is whole and
// aligned, or absent, which saves a branch and so lets several loads be in flight at once.
template <bool WHOLE = false, class T>
INLINE Quad<T> load_quad(const T* from, int count, i64 stride = 1) {
    Quad<T> quad = {};
    if (WHOLE ? count > 0 : holds_quad(from, count, stride)) {
        quad = *(const Quad<T>*)from;
    } else if (!WHOLE) {
        UNROLL for (int i = 0; i < 4; i++) if (i < count) quad.at[i] = from[i * stride];
    }
    return quad;
}

template <class To, class From>
INLINE Quad<To> cast_quad(Quad<From> from) {
    Quad<To> to;
    UNROLL for (int i = 0; i < 4; i++) to.at[i] = cast<To>(from.at[i]);
    return to;
}

template <bool WHOLE = false, class T>
INLINE Quad<f32> load_floats(const T* from, int count) {
    return cast_quad<f32>(load_quad<WHOLE>(from, count));
}

template <class T, class From>
INLINE void store_quad(T* to, Quad<From> values, int count, i64 stride = 1) {
    const Quad<T> quad = cast_quad<T>(values);
    if (holds_quad(to, count, stride)) {
        *(Quad<T>*)to = quad;
    } else {
        UNROLL for (int i = 0; i < 4; i++) if (i < count) to[i * stride] = quad.at[i];
    }
}

// The strides of `[N, H, W, C]`, whose channels are neighbours.
struct PixelStrides {
    i64 image, row, column;

    INLINE i64 offset(int n, int y, int x) const { return n * image + y * row + x * column; }
};

// One axis of a window, and of the input that it moves over.
struct WindowAxis {
    int extent, size, stride, dilation, before, after;

    INLINE int source(int position, int tap) const { return position * stride + tap * dilation - before; }
    INLINE bool contains(int index) const { return (u32)index < (u32)extent; }
};

// A word of host memory, where the first step that fails on its values leaves its code.
struct Fault {
    volatile u64* word;
    u64 code;

    INLINE void raise() const {
        if (*word == 0) *word = code;
    }
};
