/* The steps of runtime/program.h as the device holds them, and the functions that queue their kernels. Here every
 * pointer in a step is the device's. */
#ifndef GK_CUDA_STEPS_CUH
#define GK_CUDA_STEPS_CUH

#include "runtime/cuda/matrix.cuh"
#include "runtime/cuda/queue.cuh"

namespace gk_cuda {

struct Embed {
    Matrix tokens, positions; /* `positions` may have no data. */
    const float *bias;
    int cols;
};

/* One matrix of a linear step, or a gate's two, with one on each side of every panel. */
struct Part {
    Matrix matrix;
    struct Side {
        const float *bias, *scale;
        int stride; /* Of the biases in a stack. */
    } sides[2];
    int first, rows; /* Its columns of the output. */
};

/* The first four are gk_finish's. A gate whose matrices differ in type is an ACTIVATE and then a MULTIPLY. */
enum class Finish { STORE, ADD, ACTIVATE, GATE, MULTIPLY };

struct Linear {
    Part parts[3];
    int part_count, cols;
    gk_norm norm;
    float largest_norm_bias;
    Finish finish;
    gk_activation activation;
    float clamp, softcap, scale;
    gk_stack stack; /* A plain matrix is one, used once. */

    /* 1, or 2 if each tile of F16 inputs is followed by one of what their rounding left over. */
    int planes;

    COMMON_FN int input_tiles() const {
        return planes * divide_up(cols, TILE);
    }
};

union Step {
    Embed embed;
    Linear linear[2]; /* The second may have no parts. */
    gk_map_step map;
    gk_route_step route;
    gk_mix_step mix;
    gk_attend_step attend;
    gk_convolve_step convolve;
    gk_scan_step scan;
};

/* Keys or values, as [head][position][pitch]. A row is F16, or else its q8_0 codes, plus 128, and then their scales. */
struct Cached {
    uint8_t *data;
    int pitch;
    bool is_q8;
};

/* What a step remembers of one sequence. */
struct State {
    Cached keys, values;
    int length; /* Position p is in row p % length, a multiple of KEY_TILE. */
    const float *rope_freq;
    float *numbers; /* Of a recurrent step. */
};

constexpr int KEY_TILE = 64;

/* A row of the batch. It is in device memory, so that a recorded graph needs no patching. Only the host writes it. */
struct Token {
    int id, position;
    int end;             /* The position after its segment. */
    const State *states; /* By step. */
};

/* What a step that looks at other tokens takes in one launch: `count` rows for each of several sequences. One of the
 * two numbers is 1. */
struct Sequences {
    const Token *tokens;
    int step, sequences, count;
    Rows qkv, output;
};

/* weights.cpp. Fills `steps`, one for each of the program's. */
gk_status check_program(const gk_program &program, gk_error *err);
void upload_program(Queue &queue, const gk_program &program, Step *steps);

/* repack.cu */
struct SourceRows {
    const uint8_t *data;
    int type, block_len, block_bytes, scale_offset, row_bytes, cols, count;
};
struct Placement {
    int matrix, first_row;
    int side; /* Negative for rows that fill both. */
};
void repack(Queue &queue, const SourceRows &source, const Matrix &matrix, Placement place);

/* tokens.cu */
void embed(Queue &queue, const Embed &step, const Token *tokens, Rows output, int count);
void score_rows(Queue &queue, Rows logits, int vocab, const int32_t *targets, float *loss, int count);

/* rows.cu. Each Rows starts at its span's first column. */
void map_rows(Queue &queue, const gk_map_step &step, Rows input, Rows gate, Rows output, int count);
void route(Queue &queue, const gk_route_step &step, Rows scores, Rows routes, int count);
void mix(Queue &queue, const gk_mix_step &step, Rows routes, Rows parts, Rows output, int count);

/* ---- Linear steps. A job is one use of one token. */

struct Operands {
    Rows input, output, routes;
    int tokens;
};

/* Where a job's results go, and what its F16 inputs were divided by. */
struct Column {
    float *output;
    float scale;
};

/* Slots of the scratch memory, for jobs that use the same matrix of a stack. */
struct Group {
    int matrix, first, count;
};

struct LinearScratch {
    uint4 *inputs;
    Column *columns; /* By slot. */
    int *slots;      /* By job. */
    Group *groups;
};

constexpr int FEW_TOKENS = 8;

/* narrow.cu: F16 inputs for the next two. It takes a slot for each job, and slots_needed in all. */
int slots_needed(const Linear &step, int tokens);
int groups_needed(const Linear &step, int tokens, int longest_group);
void narrow_few(Queue &queue, const Linear &step, const Operands &io, const LinearScratch &scratch);
void narrow_many(Queue &queue, const Linear &step, const Operands &io, const LinearScratch &scratch, int longest_group);

/* matvec.cu, for up to FEW_TOKENS, and matmul.cu */
constexpr int SHORTEST_GROUP = 64;
bool matvec_fits(const Card &card, const Linear &step);
void matvec(Queue &queue, const Linear &step, const Operands &io, const LinearScratch &scratch);
void matmul(Queue &queue, const Linear &step, const Operands &io, const LinearScratch &scratch);

/* router.cu */
bool suits_router(const Linear &step);
void multiply_router(Queue &queue, const Linear &step, const Operands &io);

/* ---- Steps with a state */

/* attend_few.cu */
struct SplitScratch {
    float *partials;
    unsigned *spans_done; /* One per processor, zero between kernels. */
};
size_t partial_floats(const Card &card, const gk_attend_step &step);
void attend_few(Queue &queue, const gk_attend_step &step, const Sequences &batch, SplitScratch scratch);

/* attend_many.cu */
constexpr int LARGEST_TILED_HEAD = 256;
void place_heads(Queue &queue, const gk_attend_step &step, const Sequences &batch, bool with_queries);
void attend_many(Queue &queue, const gk_attend_step &step, const Sequences &batch);

/* recurrent.cu */
void convolve(Queue &queue, const gk_convolve_step &step, const Sequences &batch);
void scan(Queue &queue, const gk_scan_step &step, const Sequences &batch);

} // namespace gk_cuda
#endif
