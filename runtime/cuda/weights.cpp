/* Brings a program's weights to the device. The file's bytes are copied as they are, and repack.cu rearranges them. */
#include "runtime/cuda/steps.cuh"

extern "C" {
#include "base/half.h"
#include "base/str.h"
#include "format/codebooks.h"
}

namespace gk_cuda {
namespace {

constexpr int MAX_SIDE = 1 << 22; /* Keeps a row within the staging area, and a grid within CUDA's limits. */
constexpr size_t STAGING_BYTES = 32 << 20;

/* A normed input's largest value is only estimated, and this is what its bias can add. */
float largest_bias(const gk_norm &norm, int count) {
    float largest = 0;
    for (int i = 0; norm.kind != GK_NORM_NONE && norm.bias && i < count; i++)
        largest = fmaxf(largest, fabsf(norm.bias[i]));
    return largest;
}

class Uploader {
  public:
    explicit Uploader(Queue &queue_) : queue(queue_) {
    }

    void embed(const gk_embed_step &source, Embed &step) {
        step.cols = (int)source.tokens.cols;
        step.tokens = matrix(&source.tokens, 1, 1);
        step.positions = source.positions.data ? matrix(&source.positions, 1, 1) : Matrix{};
        step.bias = floats(source.bias, step.cols);
        if (source.output == GK_BUF_RESIDUAL)
            tied_source = &source.tokens, tied = step.tokens;
    }

    void linear(const gk_linear_step &source, int planes, Linear (&steps)[2]) {
        Linear &step = steps[0];
        const gk_matrix *matrices = source.matrix;
        step.cols = (int)matrices->cols;
        step.norm = norm(source.norm, step.cols);
        step.largest_norm_bias = largest_bias(source.norm, step.cols);
        step.finish = (Finish)source.finish;
        step.activation = source.activation;
        step.clamp = source.clamp, step.softcap = source.softcap, step.scale = gk_or_one(source.scale);
        step.stack = source.stack.matrices ? source.stack : gk_stack{1, 1};
        step.planes = planes;
        if (source.finish != GK_FINISH_GATE) {
            for (int i = 0, first = 0; i < source.matrix_count; first += (int)matrices[i++].rows)
                add_part(step, matrices + i, 1, first);
        } else if (matrices[0].type->id == matrices[1].type->id) {
            add_part(step, matrices, 2, 0);
        } else {
            steps[1] = step;
            steps[0].finish = Finish::ACTIVATE, steps[1].finish = Finish::MULTIPLY;
            for (int i = 0; i < 2; i++)
                add_part(steps[i], matrices + i, 1, 0);
        }
    }

    gk_map_step map(gk_map_step step) {
        step.norm = norm(step.norm, step.width, (step.count - 1) * step.gain_stride);
        step.scale = gk_or_one(step.scale);
        return step;
    }

    gk_route_step route(gk_route_step step) {
        step.bias = floats(step.bias, step.experts);
        step.scale = gk_or_one(step.scale);
        return step;
    }

    gk_mix_step mix(gk_mix_step step) {
        step.scale = gk_or_one(step.scale);
        return step;
    }

    gk_attend_step attend(gk_attend_step step) {
        step.q_norm = norm(step.q_norm, step.head_size);
        step.k_norm = norm(step.k_norm, step.head_size);
        step.value_size = gk_head_value_size(&step);
        step.rope_pairs = step.rope == GK_ROPE_NONE ? 0 : step.rope_pairs;
        step.rope_gain = gk_or_one(step.rope_gain);
        step.rope_freq = floats(step.rope_freq, step.rope_pairs);
        step.long_rope_freq = floats(step.long_rope_freq, step.rope_pairs);
        step.alibi = floats(step.alibi, step.heads);
        step.sinks = floats(step.sinks, step.heads);
        return step;
    }

    gk_convolve_step convolve(gk_convolve_step step) {
        step.kernel = floats(step.kernel, step.taps * step.channels);
        step.bias = floats(step.bias, step.channels);
        return step;
    }

    gk_scan_step scan(gk_scan_step step) {
        step.decay = floats(step.decay, step.heads);
        step.time_bias = floats(step.time_bias, step.heads);
        step.skip = floats(step.skip, step.heads);
        step.scale = gk_or_one(step.scale);
        return step;
    }

  private:
    const float *floats(const float *source, int64_t count) {
        if (!source || count == 0)
            return nullptr;
        float *copy = queue.take<float>(gk_align_up(count, 8));
        queue.upload(copy, source, count * sizeof(float));
        return copy;
    }

    gk_norm norm(const gk_norm &source, int64_t count, int64_t more_gains = 0) {
        if (source.kind == GK_NORM_NONE)
            return {};
        return {source.kind, source.eps, floats(source.gain, count + more_gains), floats(source.bias, count)};
    }

    void add_part(Linear &step, const gk_matrix *sources, int count, int first) {
        Part &part = step.parts[step.part_count++];
        int stacked = step.stack.matrices;
        part.matrix = count == 1 && stacked == 1 && is_tied(*sources) ? tied : matrix(sources, count, stacked);
        part.first = first, part.rows = (int)sources->rows;
        for (int i = 0; i < count; i++)
            part.sides[i] = {floats(sources[i].bias, (stacked - 1) * sources[i].stride + part.rows),
                             floats(sources[i].scale, stacked), (int)sources[i].stride};
        part.sides[1] = part.sides[count - 1];
    }

    /* Many models use their token table as the output matrix too. */
    bool is_tied(const gk_matrix &source) const {
        return tied_source && source.data == tied_source->data && source.type->id == tied_source->type->id &&
               source.rows == tied_source->rows && source.cols == tied_source->cols;
    }

    /* Of one source, or of two that take a side each. */
    Matrix matrix(const gk_matrix *sources, int count, int stacked) {
        Matrix made = {};
        made.type = device_type((int)sources->type->id);
        made.layout = layout_of(made.type);
        made.codebook = codebook(sources->type);
        made.panels = divide_up(count * (int)sources->rows, PANEL);
        made.tiles = divide_up((int)sources->cols, TILE);
        made.data = queue.take<uint8_t>(made.layout.tile_at((uint32_t)stacked * made.panels * made.tiles));
        for (int i = 0; i < stacked; i++)
            for (int side = 0; side < count; side++)
                fill(made, sources[side], {i, 0, count == 2 ? side : -1});
        return made;
    }

    void fill(const Matrix &made, const gk_matrix &source, Placement place) {
        const gk_type &type = *source.type;
        size_t row_bytes = gk_row_bytes(&type, source.cols);
        reserve_staging(GK_MIN(row_bytes * source.rows, STAGING_BYTES));
        int at_once = (int)(staging_bytes / row_bytes);
        for (; queue.is_live() && place.first_row < source.rows; place.first_row += at_once) {
            int count = (int)GK_MIN(at_once, source.rows - place.first_row);
            queue.upload(staging, gk_matrix_row(&source, place.matrix * source.stride + place.first_row),
                         count * row_bytes);
            repack(queue,
                   {staging, (int)type.id, (int)type.block_len, (int)type.block_bytes, (int)type.scale_offset,
                    (int)row_bytes, (int)source.cols, count},
                   made, place);
        }
    }

    /* Outgrown areas stay until the weights go, so it grows by doubling. */
    void reserve_staging(size_t bytes) {
        if (bytes <= staging_bytes)
            return;
        staging_bytes = GK_MIN(GK_MAX(bytes, 2 * staging_bytes), STAGING_BYTES);
        staging = queue.take<uint8_t>(staging_bytes);
    }

    const uint32_t *codebook(const gk_type *type) {
        const gk_codebook *book = gk_codebook_of(type);
        uint32_t *&copy = codebooks[type->id];
        if (!book || copy)
            return copy;
        uint16_t halves[GK_LARGEST_CODEBOOK];
        int count = book->count * book->width;
        for (int i = 0; i < count; i++)
            halves[i] = gk_f32_to_f16((float)gk_codebook_value(book, i / book->width, i % book->width));
        copy = queue.take<uint32_t>(count / 2);
        queue.upload(copy, halves, count * sizeof *halves);
        queue.wait(nullptr);
        return copy;
    }

    Queue &queue;
    uint8_t *staging = nullptr;
    size_t staging_bytes = 0;
    uint32_t *codebooks[GK_TYPE_ID_END] = {};
    const gk_matrix *tied_source = nullptr;
    Matrix tied = {};
};

gk_status check_matrix(const gk_matrix &matrix, int stacked, gk_error *err) {
    if (matrix.type->retired || layout_of(device_type((int)matrix.type->id)).words() == 0)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%.*s: CUDA cannot run type %s; quantize the model to another type",
                       GK_STR_ARG(matrix.name), matrix.type->name);
    if (matrix.rows > MAX_SIDE || matrix.cols > MAX_SIDE ||
        (matrix.rows / 8 + 1) * (matrix.cols / TILE + 1) > INT32_MAX / GK_MAX(stacked, 1))
        return gk_fail(err, GK_ERR_LIMIT, "%.*s: CUDA takes at most %d rows or columns; use the device cpu",
                       GK_STR_ARG(matrix.name), MAX_SIDE);
    return GK_OK;
}

} // namespace

gk_status check_program(const gk_program &program, gk_error *err) {
    for (const gk_step *step = program.steps; step < program.steps + program.step_count; step++) {
        if (step->kind == GK_STEP_EMBED)
            GK_TRY(check_matrix(step->embed.tokens, 1, err));
        if (step->kind == GK_STEP_EMBED && step->embed.positions.data)
            GK_TRY(check_matrix(step->embed.positions, 1, err));
        for (int i = 0; step->kind == GK_STEP_LINEAR && i < step->linear.matrix_count; i++)
            GK_TRY(check_matrix(step->linear.matrix[i], step->linear.stack.matrices, err));
    }
    return GK_OK;
}

void upload_program(Queue &queue, const gk_program &program, Step *steps) {
    Uploader uploader(queue);
    for (int i = 0; i < program.step_count; i++) {
        const gk_step &source = program.steps[i];
        switch (source.kind) {
        case GK_STEP_EMBED: uploader.embed(source.embed, steps[i].embed); break;
        case GK_STEP_LINEAR:
            uploader.linear(source.linear, gk_rounding_sways_routes(&program, &source.linear) ? 2 : 1, steps[i].linear);
            break;
        case GK_STEP_MAP: steps[i].map = uploader.map(source.map); break;
        case GK_STEP_ROUTE: steps[i].route = uploader.route(source.route); break;
        case GK_STEP_MIX: steps[i].mix = uploader.mix(source.mix); break;
        case GK_STEP_ATTEND: steps[i].attend = uploader.attend(source.attend); break;
        case GK_STEP_CONVOLVE: steps[i].convolve = uploader.convolve(source.convolve); break;
        case GK_STEP_SCAN: steps[i].scan = uploader.scan(source.scan); break;
        case GK_STEP_KINDS: break;
        }
    }
}

} // namespace gk_cuda
