// Element types, index arithmetic and memory access, which every kernel uses.
//
// The host compiles each kernel with macros that choose its variant, such as its element types. Sizes and strides are
// arguments. Counts of threads and sizes of axes fit in 31 bits, which the host checks, and offsets into memory have
// 64.
//
// A quad is four neighbouring elements. Most kernels give each thread one quad, so that it can use one vector load.
#pragma once
#include "ptx.cuh"

// Declares a file's kernel, which is always named `run` and takes one `Args`. The macro's arguments are the launch
// bounds. The host fills `Args` field by field, and passes the size that it arrived at as ARGS_BYTES.
#define KERNEL(...)                                                                 \
    static_assert(sizeof(Args) == ARGS_BYTES, "the host fills in other arguments"); \
    extern "C" __global__ __launch_bounds__(__VA_ARGS__) void run(const __grid_constant__ Args args)

// Launch bounds that ask for only one resident block before sm_90. Without that, the assembler spills these kernels'
// registers in order to fit one more block.
#if __CUDA_ARCH__ < 900
#define WITHOUT_SPILLS(threads) threads, 1
#else
#define WITHOUT_SPILLS(threads) threads
#endif

#define UNROLL _Pragma("unroll")
#define INFINITE __uint_as_float(0x7f800000)
constexpr u32 WHOLE_WARP = 0xffffffff;

// These types only hold bits. `number` and `cast` convert them.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct boolean { u8 byte; };

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_float = same<T, f16> || same<T, bf16> || same<T, f32> || same<T, f64>;

// Converts an element to a built-in type of C++.
template <class T> INLINE T number(T x) { return x; }
INLINE float number(f16 x) { return from_half_bits(x.bits); }
INLINE float number(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
INLINE u8 number(boolean x) { return x.byte != 0; }

// Converts an element to the type that arithmetic on it uses: f32, f64 or i64.
template <class T>
INLINE auto wide(T x) {
    if constexpr (is_float<T>) return number(x);
    else return (i64)number(x);
}

// Converts between element types. Floats round to nearest. A float becomes an integer by way of i64, where it saturates
// and NaN becomes 0, and then wraps to the narrower type.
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

// Divides numbers below 2^31 by `size` with a multiplication and a shift, since the GPU has no integer division.
struct Divisor {
    u32 size, magic, shift;

    // Returns `index % size`, and replaces `index` by `index / size`. Repeated calls split a flat index into
    // coordinates, the innermost first.
    INLINE u32 divmod(u32& index) const {
        const u32 quotient = (__umulhi(index, magic) + index) >> shift, remainder = index - quotient * size;
        index = quotient;
        return remainder;
    }
};

INLINE u32 thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Four neighbouring elements, aligned for a vector load.
template <class T>
struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) Quad {
    T at[4];
};

// Whether the next four elements exist, are contiguous, and are aligned for a vector access.
template <class T>
INLINE bool holds_quad(const T* address, int count, i64 stride) {
    return stride == 1 && count >= 4 && (u64)address % alignof(Quad<T>) == 0;
}

// Reads the first `count` elements of a quad, and makes the rest zero. With WHOLE, the host guarantees that every quad
// is either whole and aligned, or absent. That saves a branch, and so lets several loads be in flight at once.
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

// Converts the values, and writes the first `count` of them.
template <class T, class From>
INLINE void store_quad(T* to, Quad<From> values, int count, i64 stride = 1) {
    const Quad<T> quad = cast_quad<T>(values);
    if (holds_quad(to, count, stride)) {
        *(Quad<T>*)to = quad;
    } else {
        UNROLL for (int i = 0; i < 4; i++) if (i < count) to[i * stride] = quad.at[i];
    }
}

// The strides, in elements, of a tensor `[N, H, W, C]` whose channels are contiguous.
struct PixelStrides {
    i64 image, row, column;

    INLINE i64 offset(int n, int y, int x) const { return n * image + y * row + x * column; }
};

// One axis of a sliding window. `extent` is the input's size, `size` is the number of taps (positions in the window),
// and `before` and `after` are the padding.
struct WindowAxis {
    int extent, size, stride, dilation, before, after;

    INLINE int source(int position, int tap) const { return position * stride + tap * dilation - before; }
    INLINE bool contains(int index) const { return (u32)index < (u32)extent; }
};

// Reports a bad value, such as an index out of range, by writing `code` to a word of host memory. An earlier step's
// code is not overwritten.
struct Fault {
    volatile u64* word;
    u64 code;

    INLINE void raise() const {
        if (*word == 0) *word = code;
    }
};
