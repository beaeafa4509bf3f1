/* The CONVOLVE and SCAN steps. Tokens must go in order, so it is channels and heads that are shared out. */
#include "runtime/cpu/session.h"

#include <string.h>

enum { TASK_CHANNELS = 512 };

static void convolve_segment(const gk_cpu_run *run, const gk_step *whole, gk_segment segment) {
    const gk_convolve_step *step = &whole->convolve;
    float *history = gk_segment_state(segment, whole, NULL);
    int tasks = (int)gk_ceil_div(step->channels, TASK_CHANNELS);
    for (int task = gk_first_task(run->worker, tasks); task >= 0; task = gk_next_task(run->worker)) {
        int64_t first = (int64_t)task * TASK_CHANNELS, end = GK_MIN(step->channels, first + TASK_CHANNELS);
        for (int tap = 0; segment.position == 0 && tap < step->taps - 1; tap++)
            memset(history + tap * step->channels + first, 0, (size_t)(end - first) * sizeof *history);
        for (int row = segment.first; row < segment.first + segment.count; row++)
            run->session->kernels->convolve(
                step, history, gk_frame_row(&run->session->frame, GK_BUF_QKV, row) + step->first, first, end);
    }
}

void gk_cpu_convolve(gk_cpu_run *run, const gk_step *step) {
    for (int i = 0; i < gk_segment_count(run->batch); i++)
        convolve_segment(run, step, gk_segment_at(&run->session->frame, run->batch, i));
}

static void scan_head(const gk_cpu_run *run, const gk_step *whole, gk_segment segment, int head) {
    const gk_scan_step *step = &whole->scan;
    const gk_frame *frame = &run->session->frame;
    const float *qkv = gk_frame_row(frame, GK_BUF_QKV, segment.first);
    int64_t size = step->key_size * gk_round_up(step->value_size, GK_CPU_ROW_GROUP);
    int64_t key = (int64_t)gk_scan_key_head(step, head) * step->key_size, value = (int64_t)head * step->value_size;
    gk_cpu_scan scan = {.state = (float *)gk_segment_state(segment, whole, NULL) + head * size,
                        .queries = qkv + step->queries + key,
                        .keys = qkv + step->keys + key,
                        .values = qkv + step->values + value,
                        .results = gk_frame_row(frame, GK_BUF_ATTN, segment.first) + value,
                        .stride = frame->program->width[GK_BUF_QKV],
                        .result_stride = frame->program->width[GK_BUF_ATTN],
                        .rates = run->scratch->rates,
                        .tokens = segment.count,
                        .skip = step->skip ? step->skip[head] : 0};
    if (segment.position == 0)
        memset(scan.state, 0, (size_t)size * sizeof(float));
    for (int token = 0; token < segment.count; token++)
        run->scratch->rates[token] = gk_scalar_scan_rates(step, qkv + token * scan.stride, head);
    run->session->kernels->scan(step, &scan);
}

void gk_cpu_scan_heads(gk_cpu_run *run, const gk_step *step) {
    for (int i = 0; i < gk_segment_count(run->batch); i++)
        for (int head = gk_first_task(run->worker, step->scan.heads); head >= 0; head = gk_next_task(run->worker))
            scan_head(run, step, gk_segment_at(&run->session->frame, run->batch, i), head);
}
