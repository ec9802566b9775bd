// Wrappers for the instructions of sm_90 (Hopper), which the two warpgroup kernels use:
//
// - mbarriers, which are barriers in shared memory that also count the bytes of asynchronous copies;
// - the Tensor Memory Accelerator (TMA), which copies a box of a tensor to or from shared memory;
// - `wgmma`, with which a warpgroup of four warps multiplies panels straight from shared memory.
//
// Addresses in shared memory are 32-bit numbers here, and not pointers. A box has the layout of a panel: see panel.cuh.
#pragma once
#include "panel.cuh"

// The driver's encoding of a tensor, and of the box that one copy moves.
struct alignas(64) TensorMap {
    u64 opaque[16];

    INLINE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }
};

// An mbarrier. Its phase completes when the expected number of threads have arrived, and the copies have delivered all
// the bytes that those threads said to expect.
struct Barrier {
    u32 address;

    INLINE void create(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }

    INLINE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

    // Arrives, and adds `bytes` to what the current phase waits for.
    INLINE void arrive_expecting(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }

    // Waits until the latest phase of this parity has completed. A new barrier counts as having just completed an odd
    // one. FOR_CLUSTER also makes other blocks' writes visible.
    template <bool FOR_CLUSTER = false>
    INLINE void await(u32 parity) const {
#define TRY_WAIT(scope)                                                                                           \
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.acquire." scope ".shared::cta.b64 p, [%1], %2;"        \
                 "selp.u32 %0, 1, 0, p; }"                                                                        \
                 : "=r"(has_ended)                                                                                \
                 : "r"(address), "r"(parity)                                                                      \
                 : "memory")
        u32 has_ended;
        do {
            if constexpr (FOR_CLUSTER) TRY_WAIT("cluster");
            else TRY_WAIT("cta");
        } while (!has_ended);
    }
};

INLINE u32 shared_at(u32 offset) { return shared_address(shared_memory()) + offset; }

// Barriers are at the start of shared memory, and take eight bytes each.
INLINE Barrier barrier(int index) { return {shared_at(8 * index)}; }

// Makes newly created barriers visible to the cluster's other blocks.
INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// True in exactly one lane of a warp. Unlike a test of the lane's number, this lets the compiler use uniform registers.
INLINE bool is_elected() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

#define LOAD_BOX(mode) "cp.async.bulk.tensor." mode ".mbarrier::complete_tx::bytes [%0], [%1, "

// Starts copying a box to shared memory, and counts its bytes on `done`. Coordinates start with the innermost axis.
// Elements outside the tensor are loaded as zero, and stores skip them.
INLINE void load_box(u32 to, const TensorMap& map, Barrier done, int x, int y) {
    asm volatile(LOAD_BOX("2d.shared::cluster.global") "{%3, %4}], [%2];" ::"r"(to), "l"(&map), "r"(done.address),
                 "r"(x), "r"(y)
                 : "memory");
}

INLINE void load_box(u32 to, const TensorMap& map, Barrier done, int x, int y, int z) {
    asm volatile(LOAD_BOX("3d.shared::cluster.global") "{%3, %4, %5}], [%2];" ::"r"(to), "l"(&map), "r"(done.address),
                 "r"(x), "r"(y), "r"(z)
                 : "memory");
}

INLINE void load_box(u32 to, const TensorMap& map, Barrier done, int x, int y, int z, int w) {
    asm volatile(LOAD_BOX("4d.shared::cluster.global") "{%3, %4, %5, %6}], [%2];" ::"r"(to), "l"(&map),
                 "r"(done.address), "r"(x), "r"(y), "r"(z), "r"(w)
                 : "memory");
}

// An im2col load: one tap of consecutive windows, the first of which has its corner at `left` and `top`. The tap lies
// `right` and `down` from each corner.
INLINE void load_taps(u32 to, const TensorMap& map, Barrier done, int channel, int left, int top, int image, u16 right,
                      u16 down) {
    asm volatile(LOAD_BOX("4d.shared::cluster.global.im2col") "{%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(to),
                 "l"(&map), "r"(done.address), "r"(channel), "r"(left), "r"(top), "r"(image), "h"(right), "h"(down)
                 : "memory");
}

// Makes this thread's writes to shared memory visible to the TMA. Each thread that wrote part of a box calls this
// before one of them stores the box.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

#define STORE_BOX(mode, place) \
    "cp.async.bulk.tensor." mode ".bulk_group [%0, " place "], [%1]; cp.async.bulk.commit_group;"

INLINE void store_box(const TensorMap& map, u32 from, int x, int y) {
    asm volatile(STORE_BOX("2d.global.shared::cta", "{%2, %3}")::"l"(&map), "r"(from), "r"(x), "r"(y) : "memory");
}

INLINE void store_box(const TensorMap& map, u32 from, int x, int y, int z, int w) {
    asm volatile(STORE_BOX("4d.global.shared::cta", "{%2, %3, %4, %5}")::"l"(&map), "r"(from), "r"(x), "r"(y), "r"(z),
                 "r"(w)
                 : "memory");
}

// Stores a box to consecutive pixels, continuing from one row or image to the next.
INLINE void store_pixels(const TensorMap& map, u32 from, int channel, int x, int y, int image) {
    asm volatile(STORE_BOX("4d.global.shared::cta.im2col_no_offs", "{%2, %3, %4, %5}")::"l"(&map), "r"(from),
                 "r"(channel), "r"(x), "r"(y), "r"(image)
                 : "memory");
}

// Waits until this thread's stores have read their boxes, so that the shared memory can be reused.
INLINE void await_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// The address of the same place in the shared memory of the cluster's block number `rank`.
INLINE u32 in_block(u32 own, u32 rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(own) : "r"(rank));
    return own;
}

// Writes four floats to another block of the cluster, and counts their bytes on that block's barrier.
INLINE void send(u32 to, const float* values, Barrier done) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
                 " [%0], {%2, %3, %4, %5}, [%1];" ::"r"(to),
                 "r"(done.address), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
                 : "memory");
}

// The reverse of `load_matrices`.
INLINE void store_matrices(char* row, const u32 (&words)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

// These change the registers of each thread in a warpgroup to COUNT. What one warpgroup frees, another can claim.
template <int COUNT>
INLINE void decrease_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
INLINE void increase_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Products are asynchronous. They are started after `begin_products`, committed as a group, and awaited until at most
// UNFINISHED groups are left.
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void close_product_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int UNFINISHED>
INLINE void await_product_groups() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(UNFINISHED) : "memory");
}

// The compiler does not know that products write their sums later, so this stops it from moving any use of the sums
// across this point.
template <int M, int N>
INLINE void fence_accumulators(float (&sums)[M][N]) {
    UNROLL for (int i = 0; i < M * N; i++) asm volatile("" : "+f"(sums[i / N][i % N])::"memory");
}

// The `wgmma` descriptor of a panel: its address, the 1024 bytes from one group of eight rows to the next, and the
// 128-byte swizzle.
INLINE u64 describe_panel(u32 address) { return 1ull << 62 | 64ull << 32 | 64u << 16 | (address & 0x3ffff) >> 4; }

// These macros spell out the long lists of registers that `wgmma` takes.
#define TEN(n) ", %" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9"
#define NAMES_10 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9"
#define NAMES_30 NAMES_10 TEN(1) TEN(2)
#define NAMES_60 NAMES_30 TEN(3) TEN(4) TEN(5)
#define NAMES_90 NAMES_60 TEN(6) TEN(7) TEN(8)
#define NAMES_120 NAMES_90 TEN(9) TEN(10) TEN(11)
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#if PRECISION == F16
#define WGMMA(n, operands) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 " operands ", 1, 1, 1, 0, 0;"
#else
#define WGMMA(n, operands) "wgmma.mma_async.sync.aligned.m64n" #n "k8.f32.tf32.tf32 " operands ", 1, 1, 1;"
#endif

// The warpgroup starts adding one slice of `a * transpose(b)` to 64 rows of sums. Each warp has 16 of the rows, in
// tiles of 16 x 8 that are laid out as in `multiply_slice`. There is an overload for each width.
INLINE void start_product(float (&sums)[16], u64 a, u64 b) {
    asm volatile(WGMMA(32, "{" NAMES_10 ", %10, %11, %12, %13, %14, %15}, %16, %17") : SUMS_16(0) : "l"(a), "l"(b));
}

INLINE void start_product(float (&sums)[32], u64 a, u64 b) {
    asm volatile(WGMMA(64, "{" NAMES_30 ", %30, %31}, %32, %33") : SUMS_32(0) : "l"(a), "l"(b));
}

INLINE void start_product(float (&sums)[64], u64 a, u64 b) {
    asm volatile(WGMMA(128, "{" NAMES_60 ", %60, %61, %62, %63}, %64, %65") : SUMS_32(0), SUMS_32(32) : "l"(a), "l"(b));
}

INLINE void start_product(float (&sums)[96], u64 a, u64 b) {
    asm volatile(WGMMA(192, "{" NAMES_90 ", %90, %91, %92, %93, %94, %95}, %96, %97")
                 : SUMS_32(0), SUMS_32(32), SUMS_32(64)
                 : "l"(a), "l"(b));
}

INLINE void start_product(float (&sums)[128], u64 a, u64 b) {
    asm volatile(WGMMA(256, "{" NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127}, %128, %129")
                 : SUMS_32(0), SUMS_32(32), SUMS_32(64), SUMS_32(96)
                 : "l"(a), "l"(b));
}

#if PRECISION == F16
// Like `start_product`, but it overwrites the sums.
INLINE void start_first_product(float (&sums)[32], u64 a, u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" NAMES_30 ", %30, %31}, %32, %33, 0, 1, 1, 0, 0;"
                 : SUMS_32(0)
                 : "l"(a), "l"(b));
}

// Starts adding `a * b`, with no transpose. Each warp holds its rows of `a` in registers as for `mma_f16`, and `b` is
// 16 rows of a panel.
INLINE void start_plain_product(float (&sums)[32], const u32 (&a)[4], u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" NAMES_30 ", %30, %31},"
                 "{%32, %33, %34, %35}, %36,"
                 "1, 1, 1, 1;"
                 : SUMS_32(0)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}
#endif
