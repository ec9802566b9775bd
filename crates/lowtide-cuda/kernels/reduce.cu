// Reduces the middle axis of `[outer, count, inner]` by OP.
//
// A team of `columns` x `lanes` threads takes neighbouring columns of the inner axis, with `lanes` threads sharing
// each. Where there are few teams, a first launch leaves a state for each of `gridDim.y` parts, and a second one
// reduces those.
#include "operators.cuh"

enum class Op { Sum, Mean, Product, Max, Min, ArgMax, ArgMin };
constexpr Op op = Op::OP;
constexpr int THREADS = 256;

// Floats are summed in f64. The mean of equal values is then that value, as a normalisation that is spelled out needs.
template <class T>
INLINE auto term(T x) {
    if constexpr (is_float<T> && (op == Op::Sum || op == Op::Mean)) return (f64)number(x);
    else return wide(x);
}
typedef decltype(term(Input{})) Value;

// The reduction of some elements, or of none if `index` is negative.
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

INLINE State combine(State a, State b) {
    if (a.index < 0) return b;
    if (b.index < 0) return a;
    if constexpr (op == Op::Sum || op == Op::Mean) return {Add(a.value, b.value), 0};
    if constexpr (op == Op::Product) return {Mul(a.value, b.value), 0};
    if constexpr (op == Op::Max) return {Max(a.value, b.value), 0};
    if constexpr (op == Op::Min) return {Min(a.value, b.value), 0};
    const State early = a.index < b.index ? a : b, late = a.index < b.index ? b : a;
    const bool beats = op == Op::ArgMax ? late.value > early.value : late.value < early.value;
    return beats || (late.value != late.value && early.value == early.value) ? late : early;
}

KERNEL(THREADS) {
    await_earlier_steps();
    u32 row = thread_index();
    u32 column = args.columns.take(row);
    const u32 lane = args.lanes.take(row);
    column += args.teams_per_row.take(row) * args.columns.size;
    const bool exists = row < args.outer && column < args.inner;

    State state = {0, -1};
    const i64 line = (i64)row * args.count * args.inner + column;
    const u32 first = blockIdx.y * args.lanes.size + lane, step = gridDim.y * args.lanes.size;
    const u32 end = exists ? args.count : 0;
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
    else args.output[at] = cast<Output>(op == Op::Mean ? state.value / (Value)args.whole_count : state.value);
}
