// Gathers slices along one axis by index, as an embedding lookup does.
//
// Layout: `data` is `[outer, size, inner]`, `indices` is `[count]` and the output is `[outer, count, inner]`, all
// contiguous. Element is an unsigned type of the elements' size, since they are only moved.
//
// Threads: each copies one quad of the inner axis, so there is no loop.
//
// With `from_end`, a negative index counts from the end. An index out of range raises a fault, and nothing is read.
#include "common.cuh"

struct Args {
    const Element* data;
    const Index* indices;
    Element* output;
    Fault fault;
    i64 size;
    Divisor inner_quads, count;
    u32 inner, from_end, threads;
};

KERNEL(256) {
    await_earlier_steps();
    u32 outer = thread_index();
    if (outer >= args.threads) return;
    const int first = 4 * args.inner_quads.divmod(outer), count = args.inner - first;
    Element* output = args.output + (i64)outer * args.inner + first;
    i64 index = args.indices[args.count.divmod(outer)];
    if (args.from_end && index < 0) index += args.size;
    if (index < 0 || index >= args.size) return args.fault.raise();
    store_quad(output, load_quad(args.data + (outer * args.size + index) * args.inner + first, count), count);
}
