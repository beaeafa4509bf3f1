/* The inline assembly of sm_90a: bulk copies that report to a barrier, and products by a group of four warps. The
 * stand-in has none of it, so only a card can check it. */
#ifndef GK_CUDA_HOPPER_CUH
#define GK_CUDA_HOPPER_CUH

#include "runtime/cuda/ptx.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* Each phase of the barrier ends when the bytes that one thread announced have arrived. */
__device__ inline void create_barrier(uint64_t *barrier) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(barrier)) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void announce_bytes(uint64_t *barrier, uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
                 : "memory");
}

__device__ inline void start_bulk_copy(void *dst, const void *src, uint32_t bytes, uint64_t *barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(dst)),
                 "l"(__cvta_generic_to_global(src)), "r"(bytes), "r"(shared_address(barrier))
                 : "memory");
}

__device__ inline void await_phase(uint64_t *barrier, uint32_t parity) {
    asm volatile("{\n.reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again;\n}" ::"r"(shared_address(barrier)),
                 "r"(parity)
                 : "memory");
}

/* Two groups of four warps take turns: each waits for its own, and gives the other its. */
__device__ inline void await_turn(int group) {
    if (group == 0)
        asm volatile("bar.sync 1, 256;" ::: "memory");
    else
        asm volatile("bar.sync 2, 256;" ::: "memory");
}

__device__ inline void give_turn(int group) {
    if (group == 0)
        asm volatile("bar.arrive 1, 256;" ::: "memory");
    else
        asm volatile("bar.arrive 2, 256;" ::: "memory");
}

__device__ inline void begin_group_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void commit_group_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* The sums are named so that the compiler reads none of them before the wait. */
template <int COUNT> __device__ inline void await_group_products(float (&c)[COUNT][4]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])::"memory");
}

/* As multiply_fragments, for 64 columns of b at once. Each column is a row of 128 swizzled bytes in shared memory, and
 * `b` is where the 16 halves would start in the first if it were not swizzled. */
__device__ inline void start_group_product(float (*c)[4], uint4 a, uint32_t b) {
    const uint64_t swizzle_128 = 1ull << 62, eight_rows_apart = 1024 / 16;
    uint64_t descriptor = swizzle_128 | eight_rows_apart << 32 | 1 << 16 | b / 16;
#define SUMS(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
                 "{%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
                 : SUMS(0), SUMS(1), SUMS(2), SUMS(3), SUMS(4), SUMS(5), SUMS(6), SUMS(7)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(descriptor));
#undef SUMS
}

#endif
#endif
