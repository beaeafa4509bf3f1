/* The steps that carry a state from token to token. */
#ifndef GK_RUNTIME_CPU_KERNELS_RECURRENT_H
#define GK_RUNTIME_CPU_KERNELS_RECURRENT_H

#include "runtime/cpu/kernels/rowwise.h"
#include "runtime/cpu/kernels/tiles.h"

static void convolve(const gk_convolve_step *step, float *history, float *x, int64_t first, int64_t end) {
    const int64_t n = step->channels;
    for (int64_t c = first; c < end; c += LANES) {
        vf sum = step->bias ? v_load_some(step->bias + c, end - c, 0) : (vf){0};
        for (int tap = 0; tap < step->taps; tap++) {
            vf input = v_load_some((tap < step->taps - 1 ? history + tap * n : x) + c, end - c, 0);
            sum = v_fma(v_load_some(step->kernel + tap * n + c, end - c, 0), input, sum);
            if (tap > 0)
                v_store_some(history + (tap - 1) * n + c, end - c, input);
        }
        v_store_some(x + c, end - c, activate(step->activation, sum));
    }
}

/* A panel of the state's columns stays in the cache for all the tokens. The pass that updates it for one token also
 * finds what it predicts for the next token's key. */
INLINE void scan_panel(bool delta_rule, const gk_scan_step *step, const gk_cpu_scan *head, int column) {
    const int size = step->key_size, left = step->value_size - column;
    float *state = head->state + (size_t)column * size;
    vf predicted[2] = {0};
    for (int k = 0; delta_rule && k < size; k++) {
        EACH(i, 2) {
            predicted[i] = v_fma(v_load(state + k * PANEL + i * LANES), v_splat(head->keys[k]), predicted[i]);
        }
    }
    for (int token = 0; token < head->tokens; token++) {
        const float *query = head->queries + token * head->stride, *key = head->keys + token * head->stride;
        const float *next_key = token + 1 < head->tokens ? key + head->stride : key;
        const gk_scan_rates rates = head->rates[token];
        vf value[2], change[2], result[2] = {0};
        EACH(i, 2) {
            value[i] =
                v_load_some(head->values + token * head->stride + column + i * LANES, GK_MAX(left - i * LANES, 0), 0);
            change[i] = (value[i] - predicted[i] * rates.decay) * rates.strength;
            predicted[i] = (vf){0};
        }
        for (int k = 0; k < size; k++) {
            EACH(i, 2) {
                vf m = v_fma(v_splat(key[k]), change[i], v_load(state + k * PANEL + i * LANES) * rates.decay);
                v_store(state + k * PANEL + i * LANES, m);
                result[i] = v_fma(m, v_splat(query[k]), result[i]);
                if (delta_rule)
                    predicted[i] = v_fma(m, v_splat(next_key[k]), predicted[i]);
            }
        }
        EACH(i, 2) {
            v_store_some(head->results + token * head->result_stride + column + i * LANES, GK_MAX(left - i * LANES, 0),
                         v_fma(value[i], v_splat(head->skip), result[i] * gk_or_one(step->scale)));
        }
    }
}

static void scan(const gk_scan_step *step, const gk_cpu_scan *head) {
    for (int column = 0; column < step->value_size; column += PANEL) {
        if (step->skip)
            scan_panel(false, step, head, column);
        else
            scan_panel(true, step, head, column);
    }
}

#endif
