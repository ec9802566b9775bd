// Wrappers for the PTX instructions that CUDA C++ has no syntax for, with substitutes on the cards that lack them.
//
// NVRTC comes without CUDA's headers, so the basic types are defined here too.
#pragma once

typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef short i16;
typedef unsigned u32;
typedef int i32;
typedef unsigned long long u64;
typedef long long i64;
typedef float f32;
typedef double f64;

#define INLINE __forceinline__

INLINE char* shared_memory() {
    extern __shared__ __align__(1024) char bytes[];
    return bytes;
}

// Signals that the next kernel in the graph may start (programmatic dependent launch).
INLINE void let_next_step_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits for the earlier steps to end, and then lets the next one start. A kernel may start while the previous step
// still runs, so until it has called this it may only read weights. Every kernel must call it, so that no step ends
// before the earlier ones.
INLINE void await_earlier_steps() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    let_next_step_start();
}

// Hides a value's origin from the compiler, which then keeps it in a register and does not recompute it in a loop.
INLINE int in_register(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

template <class T>
INLINE const T* in_register(const T* pointer) {
    asm volatile("" : "+l"(pointer));
    return pointer;
}

INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

constexpr float LOG2_E = 1.44269504f;

// 2 to the power `x`, within two units in the last place. Results below 2^-126 are flushed to zero.
INLINE float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float from_half_bits(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE u16 to_half_bits(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

INLINE float2 from_half_pair(u32 bits) { return {from_half_bits(bits), from_half_bits(bits >> 16)}; }

INLINE u32 to_half_pair(float first, float second) {
#if __CUDA_ARCH__ >= 800
    u32 bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
    return bits;
#else
    return to_half_bits(first) | (u32)to_half_bits(second) << 16;
#endif
}

// Rounds to the nearest tf32. Tensor cores would otherwise truncate, which biases every product towards zero.
INLINE u32 round_to_tf32(u32 bits) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
    return bits;
}

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Starts copying 16 bytes to shared memory. If they are not `present`, it writes zeros and reads nothing.
INLINE void start_copy(char* to, const void* from, bool present) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(present ? 16 : 0));
#else
    *(uint4*)to = present ? *(const uint4*)from : make_uint4(0, 0, 0, 0);
#endif
}

// Copies are committed in groups, and awaited until at most UNFINISHED groups are left.
INLINE void close_copy_group() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int UNFINISHED>
INLINE void await_copy_groups() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(UNFINISHED) : "memory");
#endif
}

// Blocks of a cluster (sm_90 and later) can read each other's shared memory between these two barriers.
INLINE void cluster_share() {
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

INLINE void cluster_leave() {
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
}

// The same place in the shared memory of another block of the cluster.
INLINE const float* in_block(const float* own, u32 rank) {
#if __CUDA_ARCH__ >= 900
    asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
#endif
    return own;
}

// Loads four 8 x 8 matrices of 16-bit elements (`ldmatrix`). Lanes 8i to 8i + 7 pass the addresses of matrix i's rows.
// Each lane receives word `lane % 4` of row `lane / 4` of each matrix.
INLINE void load_matrices(u32 (&words)[4], const char* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// The same for matrices of f16, each transposed.
INLINE void load_transposed_matrices(u32 (&words)[4], const char* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// One warp adds a product to a tile of 16 x 8 sums, on tensor cores. Turing does f16 in two halves of the depth.
#define MMA(shape_and_types)                                                                                  \
    asm volatile("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                 \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

INLINE void mma_tf32(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) { MMA("m16n8k8.row.col.f32.tf32.tf32.f32"); }

INLINE void mma_f16(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
    MMA("m16n8k16.row.col.f32.f16.f16.f32");
#else
#pragma unroll
    for (int half = 0; half < 2; half++) {
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                     : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    }
#endif
}
