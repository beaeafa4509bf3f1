/* What the stand-in's own files share. */
#ifndef CUDA_HOST_INSIDE_H
#define CUDA_HOST_INSIDE_H

#include <mutex>

#include "cuda_runtime.h"

namespace cuda_host {

/* Held for the length of every call, since there is one pretend card. It also counts calls, to lose the card at the
 * one that was asked for. */
class Call {
  public:
    enum Kind { ORDINARY, WAITS_FOR_DEVICE };
    explicit Call(Kind kind = ORDINARY);
    cudaError_t result;

  private:
    std::lock_guard<std::mutex> guard;
};

/* Work runs as late as it may, when something waits for it, so a missing wait gives a wrong answer. */
void enqueue(cudaStream_t stream, std::function<void()> work);

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, bool must_await, const std::function<void()> &thread);

} // namespace cuda_host
#endif
