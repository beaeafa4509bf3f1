/* What the kernels of a linear step share: its inputs' way to F16, and what becomes of its products. */
#ifndef GK_CUDA_LINEAR_CUH
#define GK_CUDA_LINEAR_CUH

#include "runtime/cuda/steps.cuh"

namespace gk_cuda {

DEVICE_FN int matrix_of(const Linear &step, const Operands &io, int job) {
    int use = job % step.stack.uses;
    return step.stack.routed ? (int)io.routes[job / step.stack.uses][2 * use] : use;
}

DEVICE_FN const float *input_of(const Linear &step, const Operands &io, int job) {
    return io.input[job / step.stack.uses] + job % step.stack.uses * step.stack.input_stride;
}

DEVICE_FN float *output_of(const Linear &step, const Operands &io, int job) {
    return io.output[job / step.stack.uses] + job % step.stack.uses * step.stack.output_stride;
}

/* ---- Inputs. A tile's are taken in 16 pieces of eight: piece 4q + t is quarter q of run t. */

constexpr int PIECES = TILE / 8;

DEVICE_FN int piece_column(int piece) {
    return piece / PIECES * TILE + piece % 4 * RUN + piece / 4 % 4 * 8;
}

/* One row, normed and divided by a power of two that makes it fit F16. The whole block constructs it together. */
class NarrowRow {
  public:
    DEVICE_FN NarrowRow(const Linear &step_, const float *row_) : step(step_), row(row_) {
        const gk_norm &norm = step.norm;
        if (norm.kind == GK_NORM_LAYER) {
            float sum = 0;
            for (int at = threadIdx.x; at < step.cols; at += blockDim.x)
                sum += row[at];
            mean = reduce_block<0, Sum>(sum) / step.cols;
        }
        float squares = 0, largest = 1e-30f;
        auto measure = [&](Eight &x, int piece) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                squares += x.v[i] * x.v[i];
            apply_gain(x, piece);
#pragma unroll
            for (int i = 0; i < 8; i++)
                largest = fmaxf(largest, fabsf(x.v[i]));
        };
#pragma unroll
        for (int i = 0; i < HELD; i++)
            held[i] = centered(threadIdx.x + i * blockDim.x);
#pragma unroll
        for (int i = 0; i < HELD; i++)
            measure(held[i], threadIdx.x + i * blockDim.x);
        for (int piece = threadIdx.x + HELD * blockDim.x; piece < count(); piece += blockDim.x) {
            Eight x = centered(piece);
            measure(x, piece);
        }
        float2 all = reduce_block<1, Sum, Max>(squares, largest);
        factor = norm.kind == GK_NORM_NONE ? 1 : rsqrtf(all.x / step.cols + norm.eps);
        const int exponent_bits = 0x7f800000;
        float bound = fmaxf(all.y * factor + step.largest_norm_bias, 1e-30f);
        scale = __int_as_float(__float_as_int(bound) & exponent_bits) * 0x1p-14f;
    }

    /* Calls put(piece, halves, exists) from whole warps, counting the pieces of all planes. */
    template <class Put> DEVICE_FN void write(Put put) {
        const int end = round_up(count(), WARP);
        auto put_planes = [&](int piece, Eight x) {
            x = scaled(x, piece);
#pragma unroll 1
            for (int plane = 0;;) {
                uint4 halves = to_halves(x);
                put((piece / PIECES * step.planes + plane) * PIECES + piece % PIECES, halves, piece < count());
                if (++plane == step.planes)
                    break;
                Eight taken = from_halves(halves);
#pragma unroll
                for (int i = 0; i < 8; i++)
                    x.v[i] -= taken.v[i];
            }
        };
#pragma unroll
        for (int i = 0; i < HELD; i++)
            if (int piece = threadIdx.x + i * blockDim.x; piece < end)
                put_planes(piece, held[i]);
        for (int piece = threadIdx.x + HELD * blockDim.x; piece < end; piece += blockDim.x) {
            Eight x = centered(piece);
            apply_gain(x, piece);
            put_planes(piece, x);
        }
    }

    float scale;

  private:
    static constexpr int HELD = 2; /* Pieces that a thread loads at once, and keeps. */

    DEVICE_FN int count() const {
        return divide_up(step.cols, TILE) * PIECES;
    }

    /* Zeros past the end. */
    DEVICE_FN Eight centered(int piece) const {
        int at = piece_column(piece);
        Eight x = {};
        if (at + 8 <= step.cols && (uintptr_t)row % 16 == 0 && step.norm.kind != GK_NORM_LAYER) {
            x = load_eight(row + at);
        } else if (at < step.cols) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                x.v[i] = at + i < step.cols ? row[at + i] - mean : 0;
        }
        return x;
    }

    DEVICE_FN void apply_gain(Eight &x, int piece) const {
        if (!step.norm.gain || piece_column(piece) >= step.cols)
            return;
        Eight gain = load_constant_eight(step.norm.gain + piece_column(piece));
#pragma unroll
        for (int i = 0; i < 8; i++)
            x.v[i] *= gain.v[i];
    }

    DEVICE_FN Eight scaled(Eight x, int piece) const {
        float inverse = __fdividef(1, scale);
#pragma unroll
        for (int i = 0; i < 8; i++)
            x.v[i] *= factor * inverse;
        if (step.norm.bias && piece_column(piece) < step.cols) {
            Eight bias = load_constant_eight(step.norm.bias + piece_column(piece));
#pragma unroll
            for (int i = 0; i < 8; i++)
                x.v[i] += bias.v[i] * inverse;
        }
        return x;
    }

    const Linear &step;
    const float *row;
    float mean = 0, factor;
    Eight held[HELD];
};

/* For matvec, as [tile][quarter][token][run]: each lane then finds its operands for a quarter in one load. */
DEVICE_FN int few_input_index(int piece, int token, int tokens) {
    return (piece / 4 * tokens + token) * 4 + piece % 4;
}

/* For matmul, as [half of a tile][slot][8 words of 16 bytes]. Word p of a tile has pair p of each of its runs, and
 * within its half it trades places by the slot, so that eight slots' words lie in different banks. */
constexpr int HALF_TILE_WORDS = 8;

DEVICE_FN size_t many_input_index(int word, int slot, int slots) {
    return ((size_t)(word / HALF_TILE_WORDS) * slots + slot) * HALF_TILE_WORDS + (word ^ slot) % HALF_TILE_WORDS;
}

/* ---- Products */

/* Finishes the sums of row g of each side of a panel, for COUNT jobs. They lie as tensor cores leave them: job i's are
 * sums[i / 2][i % 2] and two further on. `column(i)` has no output if there is no such job. Each choice is made once
 * for all the sums, so that the code that runs is short. */
template <int COUNT, class ColumnOf>
DEVICE_FN void finish(const Linear &step, const Part &part, int matrix, int panel, int g,
                      float (&sums)[divide_up(COUNT, 2)][4], ColumnOf column) {
    const bool is_gate = step.finish == Finish::GATE;
    const int rows[2] = {panel * (is_gate ? 8 : PANEL) + g, is_gate ? panel * 8 + g : panel * PANEL + 8 + g};
    auto each = [&](int side, auto change) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            change(sums[i / 2][2 * side + i % 2], i);
    };
    auto each_output = [&](int side, auto change) {
        each(side, [&](float &x, int i) {
            if (float *output = column(i).output)
                change(x, output + part.first + rows[side]);
        });
    };
    auto second_factor = [&](float x) { return step.activation == GK_CLAMPED_SILU ? limit(x, 7) + 1 : x; };
#pragma unroll
    for (int side = 1; side >= 0; side--) {
        if (rows[side] >= part.rows)
            continue;
        const Part::Side &own = part.sides[side];
        float factor = step.scale * (own.scale ? __ldg(own.scale + matrix) : 1);
        float bias = own.bias ? step.scale * __ldg(own.bias + (size_t)matrix * own.stride + rows[side]) : 0;
        each(side, [&](float &x, int i) { x = x * column(i).scale * factor + bias; });
        if (is_gate && side == 1)
            continue;
        bool is_limited = step.clamp > 0 || step.softcap > 0;
        if (step.finish == Finish::ADD && !is_limited) {
            /* No other thread adds here, but this way none waits for a load. */
            each_output(side, [](float x, float *output) { atomicAdd(output, x); });
            continue;
        }
        if (step.finish == Finish::ACTIVATE || is_gate) {
            if (step.activation == GK_RELU_SQUARED)
                each(side, [](float &x, int) { x = relu_squared(x); });
            else
                each(side, [f = Sigmoidal(step.activation)](float &x, int) { x = f(x); });
            if (is_gate && side == 0)
                each(0, [&](float &x, int i) { x *= second_factor(sums[i / 2][2 + i % 2]); });
        } else {
            if (step.finish != Finish::STORE)
                each_output(side, [&](float &x, const float *output) {
                    x = step.finish == Finish::ADD ? *output + x : *output * second_factor(x);
                });
            if (step.softcap > 0 && step.finish != Finish::MULTIPLY)
                each(side, [&](float &x, int) { x = soft_limit(x, step.softcap); });
            else if (step.clamp > 0 && step.finish != Finish::MULTIPLY)
                each(side, [&](float &x, int) { x = limit(x, step.clamp); });
        }
        each_output(side, [](float x, float *output) { *output = x; });
    }
}

/* How many blocks each part has. */
struct Shares {
    int blocks[3];

    /* Turns a block's number into one within its part, and returns the part's. */
    DEVICE_FN int find(int &block) const {
        int part = (block >= blocks[0]) + (block >= blocks[0] + blocks[1]);
        block -= (part > 0 ? blocks[0] : 0) + (part > 1 ? blocks[1] : 0);
        return part;
    }
    unsigned total() const {
        return blocks[0] + blocks[1] + blocks[2];
    }
};

} // namespace gk_cuda
#endif
