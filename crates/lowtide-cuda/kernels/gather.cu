// Looks rows up by index. A thread moves four elements of the inner axis.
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
    const int first = 4 * args.inner_quads.take(outer), count = args.inner - first;
    Element* output = args.output + (i64)outer * args.inner + first;
    i64 index = args.indices[args.count.take(outer)];
    if (args.from_end && index < 0) index += args.size;
    if (index < 0 || index >= args.size) return args.fault.raise();
    store_quad(output, load_quad(args.data + (outer * args.size + index) * args.inner + first, count), count);
}
