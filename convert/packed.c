/* Weights that are published in FP8 or MXFP4, each beside a tensor of scales. */
#include <math.h>
#include <stdlib.h>

#include "convert/views.h"

typedef struct {
    gk_tensor scales;
    int64_t rows, columns; /* Of the weights that share a scale. */
} scaling;

static float from_e4m3(unsigned code) {
    unsigned exponent = code >> 3 & 15, mantissa = code & 7;
    float size = (code & 127) == 127 ? NAN
                 : exponent          ? ldexpf((float)(8 + mantissa), (int)exponent - 10)
                                     : (float)mantissa / 512;
    return code & 128 ? -size : size;
}

static gk_status read_fp8(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const gk_wrapped *wrapped = tensor->state;
    const scaling *s = wrapped->extra;
    int64_t length = tensor->dim[0], held = -1;
    float values[256], *out = dst, *scales = malloc((size_t)s->scales.dim[0] * sizeof *scales);
    uint8_t *codes = malloc((size_t)(count * length) + 1);
    gk_status status = codes && scales ? gk_tensor_read(&wrapped->inner, row, count, codes, err) : gk_fail_memory(err);
    for (unsigned code = 0; code < 256; code++)
        values[code] = from_e4m3(code);
    for (int64_t i = 0; status == GK_OK && i < count; i++) {
        int64_t band = (row + i) / tensor->dim[1] * s->scales.dim[1] + (row + i) % tensor->dim[1] / s->rows;
        if (band != held)
            status = gk_tensor_read_f32(&s->scales, held = band, 1, scales, err);
        for (int64_t first = 0; status == GK_OK && first < length; first += s->columns)
            for (int64_t j = first, end = GK_MIN(first + s->columns, length); j < end; j++)
                out[i * length + j] = values[codes[i * length + j]] * scales[first / s->columns];
    }
    free(codes);
    free(scales);
    return status;
}

/* The stored rows are blocks of 32 codes. A byte holds two neighbours there, and in GGUF two that are 16 apart. */
static gk_status read_mxfp4(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const gk_wrapped *wrapped = tensor->state;
    const scaling *s = wrapped->extra;
    int64_t in_row = tensor->dim[0] / 32, blocks = count * in_row;
    uint8_t *codes = malloc((size_t)blocks * 16 + 1), *exponents = malloc((size_t)blocks + 1), *out = dst;
    gk_status status =
        codes && exponents ? gk_tensor_read(&wrapped->inner, row * in_row, blocks, codes, err) : gk_fail_memory(err);
    if (status == GK_OK)
        status = gk_tensor_read(&s->scales, row, count, exponents, err);
    for (int64_t block = 0; status == GK_OK && block < blocks; block++) {
        *out++ = exponents[block];
        for (const uint8_t *code = codes + block * 16; code < codes + block * 16 + 8; code++) {
            *out++ = (uint8_t)((code[0] & 15) | code[8] << 4);
            *out++ = (uint8_t)(code[0] >> 4 | (code[8] & 0xf0));
        }
    }
    free(codes);
    free(exponents);
    return status;
}

static bool has_type(const gk_tensor *tensor, const char *name) {
    return strcmp(tensor->type->name, name) == 0;
}

static bool scales_fit(const gk_tensor *tensor, const scaling *s, bool fp8) {
    const int64_t *dim = s->scales.dim;
    if (!gk_tensor_elements(tensor))
        return false;
    if (!fp8)
        return has_type(&s->scales, "U8") && tensor->rank == 4 && tensor->dim[0] == 16 && dim[3] == 1 &&
               memcmp(dim, tensor->dim + 1, 3 * sizeof *dim) == 0;
    return s->scales.type->decode && dim[0] == (tensor->dim[0] + s->columns - 1) / s->columns &&
           dim[1] == (tensor->dim[1] + s->rows - 1) / s->rows && dim[2] == tensor->dim[2] && dim[3] == tensor->dim[3];
}

static gk_status unpack(gk_arena *arena, gk_tensor *tensors, gk_tensor *tensor, const gk_strmap *places,
                        const gk_config *config, gk_error *err) {
    bool fp8 = config->packing == GK_PACKED_FP8;
    if (fp8 ? !has_type(tensor, "F8_E4M3") : !has_type(tensor, "U8") || !gk_str_ends(tensor->name, "_blocks"))
        return GK_OK;
    gk_str stem = {tensor->name.ptr, tensor->name.len - (fp8 ? 0 : strlen("_blocks"))};
    gk_str name = gk_arena_printf(arena, "%.*s%s", (int)stem.len, stem.ptr, fp8 ? "_scale_inv" : "_scales");
    int64_t place = gk_strmap_get(places, name);
    if (place < 0)
        return gk_fail(err, GK_ERR_FORMAT, "tensor %.*s is missing; download the model again", GK_STR_ARG(name));
    scaling s = {tensors[place], config->block_rows ? config->block_rows : tensor->dim[1],
                 config->block_columns ? config->block_columns : tensor->dim[0]};
    if (!scales_fit(tensor, &s, fp8))
        return gk_fail(
            err, GK_ERR_FORMAT, "tensor %.*s is %s %s, which cannot scale weights of %s; check quantization_config",
            GK_STR_ARG(name), s.scales.type->name, gk_tensor_shape(&s.scales).text, gk_tensor_shape(tensor).text);
    tensors[place].name.len = 0;
    GK_TRY(gk_tensor_wrap(arena, tensor, fp8 ? read_fp8 : read_mxfp4, &s, sizeof s, err));
    tensor->type = gk_type_by_id(fp8 ? GK_TYPE_F32 : GK_TYPE_MXFP4);
    if (fp8) /* A scaled value needs digits more than range. */
        return gk_tensor_cast(arena, tensor, GK_TYPE_F16, err);
    memcpy(tensor->dim, s.scales.dim, sizeof tensor->dim);
    tensor->dim[0] *= 32;
    tensor->rank = 3;
    return GK_OK;
}

gk_status gk_view_unpack(gk_arena *arena, gk_tensor *tensors, size_t count, const gk_config *config, gk_error *err) {
    if (!config->packing)
        return GK_OK;
    gk_strmap places = {0};
    gk_status status = gk_strmap_reserve(&places, count) ? GK_OK : gk_fail_memory(err);
    for (size_t i = 0; status == GK_OK && i < count; i++)
        gk_strmap_put(&places, tensors[i].name, (int32_t)i);
    for (size_t i = 0; status == GK_OK && i < count; i++) {
        status = unpack(arena, tensors, &tensors[i], &places, config, err);
        /* Activations are not rounded to FP8 here. */
        if (gk_str_ends(tensors[i].name, ".activation_scale") || gk_str_ends(tensors[i].name, ".input_scale"))
            tensors[i].name.len = 0;
    }
    gk_strmap_free(&places);
    return status;
}
