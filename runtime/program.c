/* What can be told of a program without running it. */
#include "runtime/program.h"

gk_state gk_step_state(const gk_step *step, const gk_capacity *capacity) {
    const gk_attend_step *attend = &step->attend;
    if (step->kind == GK_STEP_CONVOLVE)
        return (gk_state){GK_STATE_RECURRENT, step->convolve.channels, step->convolve.taps - 1};
    if (step->kind == GK_STEP_SCAN)
        return (gk_state){GK_STATE_RECURRENT, step->scan.value_size, (int64_t)step->scan.heads * step->scan.key_size};
    if (step->kind != GK_STEP_ATTEND || attend->cache_from)
        return (gk_state){GK_STATE_NONE};
    int64_t width = (int64_t)attend->kv_heads * (attend->head_size + gk_head_value_size(attend));
    int64_t ring = (int64_t)gk_align_up((uint64_t)attend->window + (uint64_t)capacity->batch, GK_RING_MULTIPLE);
    if (attend->window && ring < capacity->context)
        return (gk_state){GK_STATE_RING, width, ring};
    return (gk_state){GK_STATE_CACHE, width, capacity->context};
}

int64_t gk_linear_width(const gk_linear_step *step) {
    int64_t width = step->matrix[0].rows;
    for (int i = 1; step->finish == GK_FINISH_STORE && i < step->matrix_count; i++)
        width += step->matrix[i].rows;
    return width;
}

bool gk_rounding_sways_routes(const gk_program *program, const gk_linear_step *step) {
    bool sways = program->width[GK_BUF_ROUTES] > 0;
    for (int i = 0; i < step->matrix_count; i++)
        sways &= step->matrix[i].type->block_len == 1;
    return sways;
}

gk_buffer gk_step_output(const gk_step *step) {
    switch (step->kind) {
    case GK_STEP_EMBED: return step->embed.output;
    case GK_STEP_LINEAR: return step->linear.output;
    case GK_STEP_MAP: return step->map.output.buffer;
    case GK_STEP_ROUTE: return GK_BUF_ROUTES;
    case GK_STEP_MIX: return step->mix.output;
    case GK_STEP_CONVOLVE: return GK_BUF_QKV;
    default: return GK_BUF_ATTN;
    }
}

unsigned gk_step_inputs(const gk_step *step) {
    const unsigned output = 1u << gk_step_output(step), routes = 1u << GK_BUF_ROUTES;
    switch (step->kind) {
    case GK_STEP_EMBED: return 0;
    case GK_STEP_LINEAR:
        return 1u << step->linear.input | (step->linear.stack.routed ? routes : 0) |
               (step->linear.finish == GK_FINISH_ADD ? output : 0);
    case GK_STEP_MAP:
        return 1u << step->map.input.buffer | (step->map.gate_width ? 1u << step->map.gate.buffer : 0) |
               (step->map.add ? output : 0);
    case GK_STEP_ROUTE: return 1u << GK_BUF_SCORES;
    case GK_STEP_MIX: return 1u << GK_BUF_PARTS | routes | (step->mix.add ? output : 0);
    default: return 1u << GK_BUF_QKV;
    }
}

int64_t gk_program_widest(const gk_program *program) {
    int64_t widest = 0;
    for (int i = 0; i < GK_BUF_LOGITS; i++)
        widest = GK_MAX(widest, program->width[i]);
    return widest;
}

static void use(gk_program *program, gk_buffer buffer, int64_t width) {
    if ((program->width[buffer] && program->width[buffer] != width) ||
        (buffer > GK_BUF_HIDDEN && buffer < GK_BUF_LOGITS))
        program->needs |= GK_FEATURE_SPANS;
    program->width[buffer] = GK_MAX(program->width[buffer], width);
}

static void use_span(gk_program *program, gk_span span, int count, int64_t width) {
    use(program, span.buffer, span.first + (count - 1) * span.stride + width);
}

static void need(gk_program *program, gk_feature feature, bool needed) {
    program->needs |= needed ? (unsigned)feature : 0;
}

bool gk_type_is_basic(const gk_type *type) {
    return type->decode && (type->id <= GK_TYPE_Q6_K || type->id == GK_TYPE_IQ4_NL || type->id == GK_TYPE_IQ4_XS ||
                            type->id == GK_TYPE_BF16);
}

static void need_type(gk_program *program, const gk_matrix *matrix) {
    need(program, GK_FEATURE_MORE_TYPES, matrix->type && !gk_type_is_basic(matrix->type));
}

static void add_linear(gk_program *program, const gk_linear_step *step) {
    int uses = GK_MAX(step->stack.uses, 1);
    use_span(program, (gk_span){step->input, 0, step->stack.input_stride}, uses, step->matrix[0].cols);
    use_span(program, (gk_span){step->output, step->output_first, step->stack.output_stride}, uses,
             gk_linear_width(step));
    if (step->stack.routed)
        use(program, GK_BUF_ROUTES, 2 * uses);
    gk_activation basic = step->finish == GK_FINISH_GATE       ? GK_SILU
                          : step->finish == GK_FINISH_ACTIVATE ? GK_GELU
                                                               : GK_IDENTITY;
    need(program, GK_FEATURE_ACTIVATIONS, step->activation != basic);
    need(program, GK_FEATURE_STACKS, step->stack.matrices);
    need(program, GK_FEATURE_RARE_SHAPES, step->stack.matrices > GK_COMMON_EXPERTS);
    need(program, GK_FEATURE_RARE_SHAPES,
         basic && (step->activation == GK_IDENTITY || step->activation == GK_SOFTPLUS));
    need(program, GK_FEATURE_SPANS, step->output_first);
    need(program, GK_FEATURE_SCALES, step->scale != 0 || step->softcap != 0);
    need(program, GK_FEATURE_SCALES, step->finish == GK_FINISH_ADD && step->clamp != 0);
    for (int i = 0; i < step->matrix_count; i++) {
        need(program, GK_FEATURE_SCALES, step->matrix[i].scale);
        need_type(program, &step->matrix[i]);
    }
}

static void add_attend(gk_program *program, const gk_attend_step *step, const float **rope_freq) {
    use(program, GK_BUF_QKV, step->cache_from ? gk_key_column(step, 0) : gk_value_column(step, step->kv_heads));
    use(program, GK_BUF_ATTN, (int64_t)step->heads * gk_head_value_size(step));
    need(program, GK_FEATURE_RARE_SHAPES, gk_head_value_size(step) > GK_COMMON_VALUE_SIZE);
    need(program, GK_FEATURE_WINDOWS, step->window);
    need(program, GK_FEATURE_ROPE_TABLES,
         step->long_rope_freq || step->rope_gain != 0 || (step->rope && *rope_freq && *rope_freq != step->rope_freq));
    need(program, GK_FEATURE_ATTENTION_FORMS,
         step->head_size > GK_BASIC_HEAD_SIZE || step->value_size || step->query_gap || step->temperature != 0 ||
             step->softcap != 0 || step->sinks || step->bidirectional || step->cache_from);
    *rope_freq = step->rope ? step->rope_freq : *rope_freq;
}

static void add_scan(gk_program *program, const gk_scan_step *step) {
    int64_t keys = GK_MAX(step->queries, step->keys) + (int64_t)step->key_heads * step->key_size;
    int64_t results = (int64_t)step->heads * step->value_size;
    use(program, GK_BUF_QKV,
        GK_MAX(GK_MAX(keys, step->values + results), GK_MAX(step->times, step->betas) + step->heads));
    use(program, GK_BUF_ATTN, results);
    need(program, GK_FEATURE_RARE_SHAPES, step->key_size > GK_COMMON_SCAN_KEY);
}

/* A field that is not looked at here would be ignored by a back end that lacks it. */
_Static_assert(sizeof(void *) != 8 ||
                   (sizeof(gk_embed_step) == 160 && sizeof(gk_linear_step) == 320 && sizeof(gk_attend_step) == 144),
               "a new field needs a gk_feature");

gk_program gk_program_of(const gk_step *steps, int count) {
    gk_program program = {steps, count};
    const float *rope_freq = NULL;
    for (const gk_step *step = steps; step < steps + count; step++) {
        switch (step->kind) {
        case GK_STEP_EMBED:
            use(&program, step->embed.output, step->embed.tokens.cols);
            need(&program, GK_FEATURE_MAPS, step->embed.bias);
            need_type(&program, &step->embed.tokens);
            need_type(&program, &step->embed.positions);
            break;
        case GK_STEP_LINEAR: add_linear(&program, &step->linear); break;
        case GK_STEP_ATTEND: add_attend(&program, &step->attend, &rope_freq); break;
        case GK_STEP_MAP:
            use_span(&program, step->map.input, step->map.count, step->map.width);
            use_span(&program, step->map.output, step->map.count, step->map.width);
            if (step->map.gate_width)
                use_span(&program, step->map.gate, step->map.count, step->map.gate_width);
            program.needs |= GK_FEATURE_MAPS;
            break;
        case GK_STEP_ROUTE:
            use(&program, GK_BUF_SCORES, step->route.experts);
            use(&program, GK_BUF_ROUTES, 2 * step->route.used);
            need(&program, GK_FEATURE_RARE_SHAPES, step->route.experts > GK_COMMON_EXPERTS);
            program.needs |= GK_FEATURE_STACKS;
            break;
        case GK_STEP_MIX:
            use(&program, GK_BUF_ROUTES, 2 * step->mix.used);
            use(&program, GK_BUF_PARTS, step->mix.used * step->mix.width);
            use(&program, step->mix.output, step->mix.width);
            program.needs |= GK_FEATURE_STACKS;
            break;
        case GK_STEP_CONVOLVE:
            use(&program, GK_BUF_QKV, step->convolve.first + step->convolve.channels);
            need(&program, GK_FEATURE_RARE_SHAPES, step->convolve.taps > GK_COMMON_TAPS);
            program.needs |= GK_FEATURE_RECURRENCE;
            break;
        case GK_STEP_SCAN:
            add_scan(&program, &step->scan);
            program.needs |= GK_FEATURE_RECURRENCE;
            break;
        case GK_STEP_KINDS: break;
        }
    }
    return program;
}

int gk_logits_step(const gk_program *program) {
    int first = program->step_count;
    while (first > 0 && program->width[GK_BUF_LOGITS] &&
           program->steps[first - 1].layer == program->steps[program->step_count - 1].layer)
        first--;
    return first;
}

const char *gk_feature_name(unsigned features) {
    static const char *const names[] = {"recurrent layers",
                                        "experts or latent attention",
                                        "sliding windows",
                                        "norms or gates between products",
                                        "this form of attention",
                                        "this form of RoPE",
                                        "scaled or capped products",
                                        "this activation",
                                        "rows of several widths",
                                        "this type of weights",
                                        "several sequences in a batch",
                                        "a q8_0 cache",
                                        "drafts",
                                        "layers of this unusual shape"};
    _Static_assert(1 << GK_COUNT(names) == GK_ALL_FEATURES + 1, "a name for each feature");
    return names[__builtin_ctz(features)];
}
