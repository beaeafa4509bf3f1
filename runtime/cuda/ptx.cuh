/* All the inline assembly. Without nvcc, the stand-in of tests/mocks/cuda_host declares the same names. */
#ifndef GK_CUDA_PTX_CUH
#define GK_CUDA_PTX_CUH

#include <cuda_runtime.h>
#include <stdint.h>

#ifdef __CUDACC__

/* On sm_90 a kernel may start while the one before it runs. Every thread calls this before it exits or touches what
 * kernels write; from then on the next kernel may start in its turn. No pointer to such data may be __restrict__ or
 * go through __ldg, since the compiler could then move the load ahead of the wait. */
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/* Starts a range on its way into the L2 cache. Both ends are multiples of 16. */
__device__ inline void prefetch([[maybe_unused]] const void *start, [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(start)), "r"(bytes));
#endif
}

__device__ inline uint4 *dynamic_shared() {
    extern __shared__ uint4 memory[];
    return memory;
}

/* Four 8x8 matrices of halves from shared memory. Lanes 8i to 8i+7 point at the rows of matrix i; lane l receives
 * row l/4, columns 2(l%4) and the next, of each matrix or of its transpose. */
template <bool transpose> __device__ inline void load_fragments(uint32_t (&out)[4], const void *row) {
    uint32_t address = (uint32_t)__cvta_generic_to_shared(row);
    if (transpose)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                     : "r"(address)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                     : "r"(address)
                     : "memory");
}

/* c (16x8 floats) += a (16x16 halves) * b (16x8 halves), in the fragment layouts of PTX's mma.m16n8k16. */
__device__ inline void multiply_fragments(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
                 "{%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};"
                 "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
                 : "+&f"(c[0]), "+&f"(c[1]), "+&f"(c[2]), "+&f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
}

#endif
#endif
