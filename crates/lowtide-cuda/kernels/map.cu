// A fused chain of elementwise operators, whose code the host generates.
//
// Layout: the INPUTS inputs and the output have one shape, of at most RANK axes, and each has its own strides. A stride
// of 0 broadcasts, and other strides make this kernel a copy or a transpose too.
//
// Threads: each computes one quad along the innermost axis, and finds its offsets by splitting its index into
// coordinates.
//
// Loop: over the quad's four elements, after all the inputs have been loaded.
//
// The host defines the type Output, the count LITERALS, and two macros of code: LOADS reads a quad of each input, and
// COMPUTE sets element `i` of `result`.
#include "operators.cuh"

// Strides count elements. They start with the innermost axis, as do `axes` below, whose first size counts quads.
struct Operand {
    void* data;
    i64 strides[RANK];
};

struct Args {
    Operand operands[INPUTS + 1];  // The output is the last.
    Fault zero_divisor, failed_check;
    u64 literals[LITERALS];
    Divisor axes[RANK];
    u32 rank, row_length, quads;
};

template <class T>
INLINE T literal(u64 bits) {
    T element;
    memcpy(&element, &bits, sizeof element);
    return element;
}

#define ADDRESS(type, n) ((type*)args.operands[n].data + offsets[n])
#define LOAD(type, n) const Quad<type> input##n = load_quad(ADDRESS(type, n), count, args.operands[n].strides[0]);

KERNEL(256) {
    await_earlier_steps();
    u32 index = thread_index();
    if (index >= args.quads) return;
    const u32 first = 4 * args.axes[0].divmod(index);
    const int count = args.row_length - first;
    i64 offsets[INPUTS + 1];
    UNROLL for (int n = 0; n <= INPUTS; n++) offsets[n] = first * args.operands[n].strides[0];
    UNROLL for (int axis = 1; axis < RANK; axis++) {
        if (axis >= args.rank) break;
        const u32 position = args.axes[axis].divmod(index);
        UNROLL for (int n = 0; n <= INPUTS; n++) offsets[n] += position * args.operands[n].strides[axis];
    }
    LOADS
    Quad<Output> result;
    UNROLL for (int i = 0; i < 4; i++) { COMPUTE }
    store_quad(ADDRESS(Output, INPUTS), result, count, args.operands[INPUTS].strides[0]);
}
