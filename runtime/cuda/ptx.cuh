/* The inline assembly that every card runs. Without nvcc, the stand-in of tests/mocks/cuda_host declares the same
 * names. hopper.cuh has what only sm_90a has. */
#ifndef GK_CUDA_PTX_CUH
#define GK_CUDA_PTX_CUH

#include <cuda_runtime.h>
#include <stdint.h>

#ifdef __CUDACC__

/* From sm_90 a kernel may start while the one before it runs. Every thread calls this before it exits or touches what
 * kernels write. No pointer to such data may be __restrict__ or go through __ldg, since the compiler could then move
 * the load ahead of the wait. */
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* The next kernel may start once every block has called this or ended. */
__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/* Starts the 128 bytes around an address on their way into the L2 cache. */
__device__ inline void prefetch_line(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

/* For weights, which are read once and would only crowd the inputs out of the L1 cache. */
__device__ inline uint4 load_once(const uint4 *src) {
    uint4 x;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "l"(__cvta_generic_to_global(src)));
    return x;
}

/* Aligned to 1024 bytes. */
__device__ inline uint4 *dynamic_shared() {
    extern __shared__ __align__(1024) uint4 memory[];
    return memory;
}

__device__ inline uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* To shared memory, where it has arrived for this thread after await_copies. */
__device__ inline void start_copy(uint4 *dst, const uint4 *src) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(dst)),
                 "l"(__cvta_generic_to_global(src))
                 : "memory");
#else
    *dst = *src;
#endif
}

__device__ inline void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

/* Four 8x8 matrices of halves from shared memory. Lanes 8i to 8i+7 point at the rows of matrix i; lane l receives
 * row l/4, columns 2(l%4) and the next, of each matrix or of its transpose. */
template <bool transpose> __device__ inline void load_fragments(uint32_t (&out)[4], const void *row) {
    if (transpose)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                     : "r"(shared_address(row))
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                     : "r"(shared_address(row))
                     : "memory");
}

/* c (16x8 floats) += a (16x16 halves) * b (16x8 halves), in the fragment layouts of PTX's mma.m16n8k16. With g for
 * lane/4 and t for lane%4, a lane holds:
 *
 *   a.x, a.y   rows g and g+8 of columns 2t and 2t+1;  a.z and a.w are the same, eight columns on
 *   b0, b1     column g of rows 2t and 2t+1, and of rows 2t+8 and 2t+9
 *   c          columns 2t and 2t+1 of row g, then of row g+8 */
__device__ inline void multiply_fragments(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
                 "{%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};"
                 "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
                 : "+&f"(c[0]), "+&f"(c[1]), "+&f"(c[2]), "+&f"(c[3])
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
}

/* Keeps what is worked out from a value inside its loop, where registers are scarcer than time. */
__device__ inline int opaque(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

/* (bits & mask) | others in one instruction. Given two constants, the compiler would use two. */
__device__ inline uint32_t mask_and_set(uint32_t bits, uint32_t mask, uint32_t others) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(others));
    return result;
}

#endif
#endif
