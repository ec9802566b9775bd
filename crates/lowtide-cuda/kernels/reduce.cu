// Reduces one axis by OP: a sum, mean, product, maximum or minimum, or the index of one of the last two.
//
// Layout: the input is contiguous `[outer, count, inner]`, and the output is `[outer, inner]`.
//
// Threads: a team of `columns * lanes` threads takes `columns` neighbouring positions of the inner axis, so that its
// loads are coalesced, and `lanes` threads share each of these columns.
//
// Loops: each thread strides along the middle axis, and then a column's lanes combine their states in a tree through
// shared memory.
//
// If there are too few teams to fill the card, `gridDim.y` blocks share each column and leave their states in `parts`.
// A second launch of this kernel then reduces those.
#include "operators.cuh"

enum class Op { Sum, Mean, Product, Max, Min, ArgMax, ArgMin };
constexpr Op op = Op::OP;
constexpr bool SUMS = op == Op::Sum || op == Op::Mean;
constexpr int THREADS = 256;

// Floats are summed in f64, so that the mean of equal values is exactly that value. A normalisation that a model builds
// from separate operators depends on that.
template <class T>
INLINE auto term(T x) {
    if constexpr (is_float<T> && SUMS) return (f64)number(x);
    else return wide(x);
}
typedef decltype(term(Input{})) Value;

// The reduction of some elements, or of none if `index` is negative. A sum starts from -0, and ignores the index.
struct State {
    Value value;
    int index;
};

struct Args {
    const Input* input;
    Output* output;
    const State* earlier_parts;  // Read in place of the input, if given.
    State* parts;                // Written in place of the output, if given.
    Divisor columns, lanes, teams_per_row;
    u32 outer, count, inner, whole_count;
};

// For ArgMax and ArgMin, the earlier index wins a tie, and NaN beats any number.
INLINE State combine(State a, State b) {
    if constexpr (SUMS) return {Add(a.value, b.value), 0};
    if (a.index < 0) return b;
    if (b.index < 0) return a;
    if constexpr (op == Op::Product) return {Mul(a.value, b.value), 0};
    if constexpr (op == Op::Max) return {Max(a.value, b.value), 0};
    if constexpr (op == Op::Min) return {Min(a.value, b.value), 0};
    const State early = a.index < b.index ? a : b, late = a.index < b.index ? b : a;
    const bool beats = op == Op::ArgMax ? late.value > early.value : late.value < early.value;
    return beats || (late.value != late.value && early.value == early.value) ? late : early;
}

KERNEL(THREADS) {
    u32 row = thread_index();
    u32 column = args.columns.divmod(row);
    const u32 lane = args.lanes.divmod(row);
    column += args.teams_per_row.divmod(row) * args.columns.size;
    const bool exists = row < args.outer && column < args.inner;

    State state = {(Value)-0.0, -1};
    const i64 line = (i64)row * args.count * args.inner + column;
    const u32 first = blockIdx.y * args.lanes.size + lane, step = gridDim.y * args.lanes.size;
    const u32 end = exists ? args.count : 0;
    // Dividing in f64 is slow, so it is done while the earlier step still runs. A narrower result hides the rounding.
    constexpr bool multiplies = op == Op::Mean && is_float<Output> && !same<Output, f64>;
    const Value inverse_count = multiplies ? (Value)1 / args.whole_count : 0;
    await_earlier_steps();
    if (args.earlier_parts) {
        for (u32 i = first; i < end; i += step) state = combine(state, args.earlier_parts[line + (i64)i * args.inner]);
    } else {
#pragma unroll 4
        for (u32 i = first; i < end; i += step) {
            state = combine(state, {term(args.input[line + (i64)i * args.inner]), (int)i});
        }
    }

    State* states = (State*)shared_memory() + threadIdx.x;
    for (u32 half = args.lanes.size / 2; half > 0; half /= 2) {
        if (lane >= half && lane < 2 * half) *states = state;
        __syncthreads();
        if (lane < half) state = combine(state, states[half * args.columns.size]);
    }

    if (!exists || lane != 0) return;
    const i64 at = ((i64)row * gridDim.y + blockIdx.y) * args.inner + column;
    if (args.parts) args.parts[at] = state;
    else if (op == Op::ArgMax || op == Op::ArgMin) args.output[at] = cast<Output>(state.index);
    else if (multiplies) args.output[at] = cast<Output>(state.value * inverse_count);
    else args.output[at] = cast<Output>(op == Op::Mean ? state.value / (Value)args.whole_count : state.value);
}
