/* A program on a card, and one sequence's use of it. Both are plain data that start as zeros. */
#ifndef GK_CUDA_SESSION_CUH
#define GK_CUDA_SESSION_CUH

#include "runtime/cuda/steps.cuh"

namespace gk_cuda {

struct Weights {
    const gk_program *program;
    Card card;
    Queue queue;
    Step *steps;
};

/* It has its own stream, cuBLAS handle and memory, so sessions in different threads share only the weights. */
class Session {
  public:
    Queue queue;

    /* With a queue that is not open, this only counts the memory. */
    void allocate(const Weights &weights, const gk_capacity &capacity);
    void start();
    void close();

    gk_status run(const gk_batch &batch, gk_error *err);
    gk_status read(gk_buffer buffer, int first_row, int count, float *dst, gk_error *err);
    gk_status write(gk_buffer buffer, int first_row, int count, const float *src, gk_error *err);
    gk_status score(const int32_t *targets, int count, float *loss, gk_error *err);

  private:
    void allocate_matmul(const gk_capacity &capacity);
    void allocate_attention(int context);
    void record_decode();
    void run_linear(const gk_step &whole, const Linear &step, const gk_batch &batch);
    void run_steps(const gk_batch &batch);

    const Weights *weights;
    Rows buffers[GK_BUF_COUNT];
    Cache *caches; /* Indexed by step. */
    Cursor cursor;
    int32_t *host_cursor, *device_targets;
    float *device_loss;
    void *blas_workspace;
    MatmulScratch matmul_scratch;
    SplitScratch split_scratch;
    cudaGraphExec_t decode; /* The whole program for one token; null if it could not do without cuBLAS. */
};

} // namespace gk_cuda
#endif
