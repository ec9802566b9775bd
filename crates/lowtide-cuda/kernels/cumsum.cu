// Cumulative sums along one axis.
//
// Layout: the input and the output are contiguous `[outer, count, inner]`, and the sums run along the middle axis.
//
// Threads: one warp for each of the `outer * inner` lines.
//
// Loop: along the line, 32 elements at a time. The warp scans them with shuffles, and adds the total so far.
//
// Floats are summed in f64, so that rounding errors do not build up along a long line.
#include "operators.cuh"

struct Args {
    const Input* input;
    Output* output;
    Divisor inner;
    u32 count, lines;
};

template <class T>
INLINE auto term(T x) {
    if constexpr (is_float<T>) return (f64)number(x);
    else return wide(x);
}

KERNEL(256) {
    await_earlier_steps();
    u32 outer = thread_index() / 32;
    if (outer >= args.lines) return;
    const u32 column = args.inner.divmod(outer), lane = threadIdx.x % 32;
    auto carried = term(Input{});
    for (u32 first = 0; first < args.count; first += 32) {
        const bool exists = first + lane < args.count;
        const i64 at = ((i64)outer * args.count + first + lane) * args.inner.size + column;
        auto sum = term(exists ? args.input[at] : Input{});
        UNROLL for (int distance = 1; distance < 32; distance *= 2) {
            const auto earlier = __shfl_up_sync(WHOLE_WARP, sum, distance);
            if (lane >= distance) sum = Add(earlier, sum);
        }
        sum = Add(carried, sum);
        if (exists) args.output[at] = cast<Output>(sum);
        carried = __shfl_sync(WHOLE_WARP, sum, 31);
    }
}
