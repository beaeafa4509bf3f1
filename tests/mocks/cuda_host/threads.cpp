/* Runs a block's threads as fibers. Each runs as far as it can before the next starts, and each launch reverses their
 * order, so a missing barrier shows as a wrong answer. A barrier that cannot complete is reported. */
#undef _FORTIFY_SOURCE /* Its longjmp refuses to change stacks. */

#include <setjmp.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <vector>

#include "cuda_fp16.h"
#include "inside.h"

/* Present only under AddressSanitizer, which must be told of each change of stack. */
extern "C" __attribute__((weak)) void __sanitizer_start_switch_fiber(void **saved, const void *bottom, size_t size);
extern "C" __attribute__((weak)) void __sanitizer_finish_switch_fiber(void *saved, const void **bottom, size_t *size);

/* Changing fibers is most of the work, and the compiler's own jumps are several times quicker than the library's. */
#if defined(__x86_64__)
#define SAVE(place) __builtin_setjmp((void **)(place))
#define RESTORE(place) __builtin_longjmp((void **)(place), 1)
#else
#define SAVE(place) _setjmp(place)
#define RESTORE(place) _longjmp(place, 1)
#endif

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace cuda_host {

float widened[1 << 16];

namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 64 << 10;

enum class State { READY, SYNCWARP, SHUFFLE, LOAD_FRAGMENTS, MULTIPLY_FRAGMENTS, SYNCTHREADS, DONE };

struct Fiber {
    jmp_buf place;
    const void *stack;
    size_t stack_bytes;
    State state;
    bool has_started, awaited;
    std::vector<std::pair<uint4 *, const uint4 *>> copies; /* Made as late as they may be. */
};

/* What a lane brings to an operation of the whole warp. Turns alternate between two sets, since the first lane may
 * reach the next operation before the last has left this one. */
struct Offer {
    int value;
    const uint16_t *row;
    uint4 a;
    uint2 b;
};

struct Warp {
    Offer offers[2][WARP];
    unsigned turn;
    float products[16][8];
};

Fiber fibers[MAX_THREADS], scheduler, *departed;
Warp warps[MAX_THREADS / WARP];
const std::function<void()> *kernel;
void *shared;
bool reversed, any_vote, vote_result;

void arrive(void *saved) {
    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(saved, &departed->stack, &departed->stack_bytes);
}

void pause_at(State state);

void fiber_main() {
    arrive(nullptr);
    for (;;) {
        (*kernel)();
        pause_at(State::DONE);
    }
}

/* ucontext makes a system call each time, so it serves only to get onto a new stack. */
[[noreturn]] __attribute__((noinline, no_sanitize("address"))) void enter(Fiber &fiber) {
    if (fiber.has_started)
        RESTORE(fiber.place);
    static ucontext_t context;
    fiber.has_started = true;
    getcontext(&context);
    context.uc_stack.ss_sp = (void *)fiber.stack;
    context.uc_stack.ss_size = fiber.stack_bytes;
    makecontext(&context, fiber_main, 0);
    setcontext(&context);
    abort();
}

__attribute__((noinline, no_sanitize("address"))) void switch_to(Fiber &from, Fiber &to) {
    void *saved = nullptr;
    departed = &from;
    if (__sanitizer_start_switch_fiber)
        __sanitizer_start_switch_fiber(&saved, to.stack, to.stack_bytes);
    if (SAVE(from.place) == 0)
        enter(to);
    arrive(saved);
}

/* Sizes differ a little, or the tops of all stacks would compete for the same lines of cache. */
void make_stack(unsigned thread) {
    const size_t guard = 16 << 10, bytes = STACK_BYTES + thread % WARP * 704;
    char *area = (char *)mmap(nullptr, guard + bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    require(area != MAP_FAILED && mprotect(area, guard, PROT_NONE) == 0, "there is memory for a stack");
    fibers[thread].stack = area + guard;
    fibers[thread].stack_bytes = bytes;
}

unsigned in_order(unsigned index, unsigned count) {
    return reversed ? count - 1 - index : index;
}

/* Hands over to the warp's next lane, or after the last to the scheduler. */
void pause_at(State state) {
    Fiber &own = fibers[threadIdx.x];
    own.state = state;
    bool is_last = in_order(threadIdx.x % WARP, WARP) == WARP - 1;
    threadIdx.x += reversed ? -1 : 1;
    switch_to(own, is_last ? scheduler : fibers[threadIdx.x]);
}

/* Until it reaches a barrier or its end. Kernels here never split a warp at either, so that is an error too. */
State run_warp(unsigned warp) {
    Fiber *lanes = fibers + warp * WARP;
    do {
        threadIdx = dim3(warp * WARP + in_order(0, WARP), 0, 0);
        switch_to(scheduler, fibers[threadIdx.x]);
        for (unsigned lane = 1; lane < WARP; lane++)
            require(lanes[lane].state == lanes[0].state, "all lanes of a warp reach the same operation");
        warps[warp].turn++;
    } while (lanes[0].state != State::SYNCTHREADS && lanes[0].state != State::DONE);
    return lanes[0].state;
}

void run_block(bool must_await) {
    for (unsigned thread = 0; thread < blockDim.x; thread++)
        fibers[thread].awaited = false;
    for (unsigned count = blockDim.x / WARP, done = 0; done == 0;) {
        any_vote = false;
        for (unsigned warp = 0; warp < count; warp++)
            done += run_warp(in_order(warp, count)) == State::DONE;
        require(done == 0 || done == count, "all threads of a block reach each barrier");
        vote_result = any_vote;
    }
    for (unsigned thread = 0; thread < blockDim.x; thread++)
        require(!must_await || fibers[thread].awaited, "a kernel that may start early waits for the previous one");
}

Offer &own_offer() {
    Warp &warp = warps[threadIdx.x / WARP];
    return warp.offers[warp.turn % 2][threadIdx.x % WARP];
}

/* Waits for the other lanes, and returns the offers of all. */
const Offer *meet(State operation) {
    const Offer *offers = &own_offer() - threadIdx.x % WARP;
    pause_at(operation);
    return offers;
}

/* As PTX defines mma.m16n8k16. Element (row, k) of A is with lane 4 * (row % 8) + k % 8 / 2, in register
 * row / 8 + 2 * (k / 8). Element (k, column) of B is with lane 4 * column + k % 8 / 2, in register k / 8. */
void multiply_offers(const Offer *offers, float (&products)[16][8]) {
    float a[16][16], b[16][8];
    for (unsigned lane = 0; lane < WARP; lane++) {
        const Offer &offer = offers[lane];
        const uint32_t of_a[] = {offer.a.x, offer.a.y, offer.a.z, offer.a.w}, of_b[] = {offer.b.x, offer.b.y};
#pragma GCC unroll 4
        for (unsigned i = 0; i < 4; i++) {
            unsigned k = i / 2 * 8 + lane % 4 * 2 + i % 2, shift = i % 2 * 16;
            a[lane / 4][k] = widened[of_a[i / 2 * 2] >> shift & 0xffff];
            a[lane / 4 + 8][k] = widened[of_a[i / 2 * 2 + 1] >> shift & 0xffff];
            b[k][lane / 4] = widened[of_b[i / 2] >> shift & 0xffff];
        }
    }
    typedef float Four __attribute__((vector_size(16), aligned(4)));
    for (unsigned row = 0; row < 16; row++) {
        Four left = {}, right = {};
#pragma GCC unroll 16
        for (unsigned k = 0; k < 16; k++)
            left += a[row][k] * *(const Four *)b[k], right += a[row][k] * *(const Four *)(b[k] + 4);
        *(Four *)products[row] = left, *(Four *)(products[row] + 4) = right;
    }
}

const bool has_widened = [] {
    for (unsigned bits = 0; bits < 1 << 16; bits++)
        widened[bits] = gk_f16_to_f32((uint16_t)bits);
    return true;
}();

} // namespace

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, bool must_await, const std::function<void()> &thread) {
    gridDim = grid, blockDim = block, kernel = &thread, reversed = !reversed;
    scheduler.has_started = true;
    for (unsigned index = 0; index < block.x; index++)
        if (!fibers[index].stack)
            make_stack(index);
    require(posix_memalign(&shared, 16, shared_bytes + !shared_bytes) == 0, "there is memory for a block");
    for (unsigned index = 0, count = grid.x * grid.y * grid.z; index < count; index++) {
        unsigned number = in_order(index, count);
        blockIdx = dim3(number % grid.x, number / grid.x % grid.y, number / grid.x / grid.y);
        memset(shared, 0xff, shared_bytes);
        run_block(must_await);
    }
    free(shared);
}

} // namespace cuda_host

using namespace cuda_host;

int __syncthreads_or(int predicate) {
    any_vote |= predicate != 0;
    pause_at(State::SYNCTHREADS);
    return vote_result;
}

void __syncthreads() {
    __syncthreads_or(0);
}

void __syncwarp() {
    meet(State::SYNCWARP);
}

int cuda_host::shuffle(unsigned mask, int value, int lane) {
    require(mask == 0xffffffff && (unsigned)lane < WARP, "a shuffle is among the lanes of a whole warp");
    own_offer().value = value;
    return meet(State::SHUFFLE)[lane].value;
}

__half2 __hfma2(__half2 a, __half2 b, __half2 c) {
    float2 x = __half22float2(a), y = __half22float2(b), z = __half22float2(c);
    return __floats2half2_rn(x.x * y.x + z.x, x.y * y.y + z.y);
}

void await_previous_kernel() {
    fibers[threadIdx.x].awaited = true;
}

void prefetch_line(const void *address) {
    require_device(address, 1);
}

void start_copy(uint4 *dst, const uint4 *src) {
    require_device(src, sizeof *src);
    fibers[threadIdx.x].copies.push_back({dst, src});
}

void await_copies() {
    for (auto [dst, src] : fibers[threadIdx.x].copies)
        *dst = *src;
    fibers[threadIdx.x].copies.clear();
}

uint4 *dynamic_shared() {
    return (uint4 *)shared;
}

/* As PTX defines ldmatrix.m8n8.x4. */
template <bool transpose> void load_fragments(uint32_t (&out)[4], const void *row) {
    require((uintptr_t)row % 16 == 0, "ldmatrix reads rows aligned to 16 bytes");
    own_offer().row = (const uint16_t *)row;
    const Offer *offers = meet(State::LOAD_FRAGMENTS);
    unsigned group = threadIdx.x % WARP / 4, column = threadIdx.x % 4 * 2;
    for (const Offer *matrix = offers; matrix < offers + WARP; matrix += 8) {
        auto at = [&](unsigned c) -> uint32_t { return transpose ? matrix[c].row[group] : matrix[group].row[c]; };
        out[(matrix - offers) / 8] = at(column) | at(column + 1) << 16;
    }
}

template void load_fragments<false>(uint32_t (&)[4], const void *);
template void load_fragments<true>(uint32_t (&)[4], const void *);

/* The first lane to go on works out the products for all. */
void multiply_fragments(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
    own_offer().a = a, own_offer().b = {b0, b1};
    const Offer *offers = meet(State::MULTIPLY_FRAGMENTS);
    unsigned lane = threadIdx.x % WARP;
    auto &products = warps[threadIdx.x / WARP].products;
    if (in_order(lane, WARP) == 0)
        multiply_offers(offers, products);
    for (unsigned i = 0; i < 4; i++)
        c[i] += products[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}
