/* A program on a card, and one sequence's use of it. Both are plain data that start as zeros. */
#ifndef GK_CUDA_SESSION_CUH
#define GK_CUDA_SESSION_CUH

#include "runtime/cuda/steps.cuh"

namespace gk_cuda {

struct Weights {
    const gk_program *program;
    Queue queue;
    Step *steps;
};

/* It has its own stream and memory, so sessions in different threads share only the weights. */
class Session {
  public:
    Queue queue;

    /* With a queue that is not open, this only counts the memory. */
    void allocate(const Weights &weights, const gk_capacity &capacity);
    void record_decode();
    void close();

    gk_status run(const gk_batch &batch, gk_error *err);
    gk_status read(gk_buffer buffer, int first_row, int count, float *dst, gk_error *err);
    gk_status write(gk_buffer buffer, int first_row, int count, const float *src, gk_error *err);
    gk_status score(const int32_t *targets, int count, float *loss, gk_error *err);
    size_t save(void *dst);
    void restore(const void *src);

  private:
    void allocate_linear(const gk_capacity &capacity);
    void allocate_states(const gk_capacity &capacity);
    void run_linear(const gk_linear_step &source, const Linear &step, int first, int count);
    void run_sequences(const gk_step &source, const Sequences &sequences);
    void run_segments(int index, const gk_batch &batch);
    void run_steps(const gk_batch &batch);

    const Weights *weights;
    Rows buffers[GK_BUF_COUNT];
    State *states, *host_states;
    uint8_t *fixed; /* The rings and recurrent states, end to end. */
    size_t fixed_bytes;
    Token *tokens, *host_tokens;
    int32_t *device_targets;
    float *device_loss;
    LinearScratch linear_scratch;
    SplitScratch split_scratch;
    cudaGraphExec_t decode; /* The whole program for one token. */
};

} // namespace gk_cuda
#endif
