/* Lays out a session's memory and turns batches into kernels. */
#include "runtime/cuda/session.cuh"

#include <stdlib.h>

#include "runtime/cuda/linear.cuh"

namespace gk_cuda {

static int rows_of(const gk_capacity &capacity, int buffer) {
    return buffer == GK_BUF_LOGITS ? capacity.outputs : capacity.batch;
}

void Session::allocate(const Weights &loaded, const gk_capacity &capacity) {
    weights = &loaded;
    int most_rows = GK_MAX(capacity.batch, capacity.outputs);
    host_states = (State *)calloc(weights->program->step_count, sizeof *host_states);
    host_tokens = (Token *)calloc(most_rows, sizeof *host_tokens);
    if (!queue.check_allocation(host_states) || !queue.check_allocation(host_tokens))
        return;
    for (int buffer = 0; buffer < GK_BUF_COUNT; buffer++) {
        int pitch = padded((int)weights->program->width[buffer]);
        buffers[buffer] = {queue.take<float>((size_t)rows_of(capacity, buffer) * pitch), pitch};
    }
    tokens = queue.take<Token>(most_rows);
    device_targets = queue.take<int32_t>(capacity.outputs);
    device_loss = queue.take<float>(capacity.outputs);
    allocate_linear(capacity);
    allocate_states(capacity);
}

void Session::allocate_linear(const gk_capacity &capacity) {
    size_t inputs = 0, slots = 0, groups = 0;
    for (int i = 0; i < weights->program->step_count; i++) {
        if (weights->program->steps[i].kind != GK_STEP_LINEAR)
            continue;
        const Linear &step = weights->steps[i].linear[0];
        int rows = rows_of(capacity, weights->program->steps[i].linear.output);
        size_t needed = slots_needed(step, rows);
        inputs = GK_MAX(inputs, needed * step.input_tiles() * PIECES);
        slots = GK_MAX(slots, needed);
        groups = GK_MAX(groups, (size_t)groups_needed(step, rows, SHORTEST_GROUP));
    }
    linear_scratch = {queue.take<uint4>(inputs), queue.take<Column>(slots), queue.take<int>(slots),
                      queue.take<Group>(groups)};
}

static Cached cached_shape(int size, bool is_q8) {
    return {nullptr, is_q8 ? padded(size) + padded(2 * divide_up(size, GK_CACHE_BLOCK)) : 2 * padded(size), is_q8};
}

/* Fills in a state that starts at `memory`, which may be null, and returns its size. */
static size_t place_state(const gk_step &source, const Step &step, const gk_capacity &capacity, uint8_t *memory,
                          State &state) {
    gk_state shape = gk_step_state(&source, &capacity);
    state.numbers = (float *)memory;
    if (source.kind != GK_STEP_ATTEND)
        return gk_align_up(shape.width * shape.length * sizeof(float), CACHE_LINE);
    state.length = (int)GK_MIN(gk_align_up(shape.length, KEY_TILE), INT32_MAX / KEY_TILE * KEY_TILE);
    state.keys = cached_shape(step.attend.head_size, capacity.q8_keys);
    state.values = cached_shape(step.attend.value_size, capacity.q8_values);
    size_t rows = (size_t)step.attend.kv_heads * state.length;
    state.keys.data = memory;
    state.values.data = memory ? memory + rows * state.keys.pitch : nullptr;
    return rows * (state.keys.pitch + state.values.pitch);
}

void Session::allocate_states(const gk_capacity &capacity) {
    const gk_program &program = *weights->program;
    auto kind_of = [&](int i) { return gk_step_state(&program.steps[i], &capacity).kind; };
    auto place = [&](int i, uint8_t *memory) {
        return place_state(program.steps[i], weights->steps[i], capacity, memory, host_states[i]);
    };
    for (int i = 0; i < program.step_count; i++)
        if (kind_of(i) == gk_state::GK_STATE_RING || kind_of(i) == gk_state::GK_STATE_RECURRENT)
            fixed_bytes += place(i, nullptr);
    fixed = queue.take<uint8_t>(fixed_bytes);
    size_t used = 0, partials = 0;
    for (int i = 0; i < program.step_count; i++) {
        if (kind_of(i) == gk_state::GK_STATE_CACHE)
            place(i, queue.take<uint8_t>(place(i, nullptr)));
        else if (kind_of(i) != gk_state::GK_STATE_NONE)
            used += place(i, fixed ? fixed + used : nullptr);
        if (program.steps[i].kind != GK_STEP_ATTEND)
            continue;
        const gk_attend_step &step = weights->steps[i].attend;
        host_states[i] = host_states[i - step.cache_from];
        host_states[i].rope_freq = gk_rope_freq(&step, capacity.context);
        partials = GK_MAX(partials, partial_floats(queue.card, step));
    }
    split_scratch = {queue.take<float>(partials), queue.take<unsigned>(queue.card.processors)};
    states = queue.take<State>(program.step_count);
    queue.upload(states, host_states, program.step_count * sizeof *states);
}

void Session::record_decode() {
    if (!queue.is_live() || !queue.check(cudaStreamBeginCapture(queue.stream, cudaStreamCaptureModeThreadLocal)))
        return;
    gk_batch one_token = {};
    one_token.count = one_token.output_count = 1;
    one_token.end_step = weights->program->step_count;
    run_steps(one_token);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t ready;
    if (queue.check(cudaStreamEndCapture(queue.stream, &graph)) &&
        queue.check(cudaGraphInstantiateWithFlags(&ready, graph, 0)))
        decode = ready;
    if (graph)
        cudaGraphDestroy(graph);
}

void Session::close() {
    queue.drain();
    if (decode)
        cudaGraphExecDestroy(decode);
    queue.close();
    free(host_states);
    free(host_tokens);
}

void Session::run_linear(const gk_linear_step &source, const Linear &step, int first, int count) {
    Operands io = {buffers[source.input].from(first),
                   buffers[source.output].from(source.output == GK_BUF_LOGITS ? 0 : first, source.output_first),
                   buffers[GK_BUF_ROUTES].from(first), count};
    if (source.output == GK_BUF_SCORES && suits_router(step))
        multiply_router(queue, step, io);
    else if (count <= FEW_TOKENS && matvec_fits(queue.card, step))
        matvec(queue, step, io, linear_scratch);
    else
        matmul(queue, step, io, linear_scratch);
}

void Session::run_sequences(const gk_step &source, const Sequences &sequences) {
    const Step &step = weights->steps[sequences.step];
    if (source.kind == GK_STEP_CONVOLVE)
        convolve(queue, step.convolve, sequences);
    else if (source.kind == GK_STEP_SCAN)
        scan(queue, step.scan, sequences);
    else if (sequences.count <= FEW_TOKENS || step.attend.head_size > LARGEST_TILED_HEAD)
        attend_few(queue, step.attend, sequences, split_scratch);
    else
        attend_many(queue, step.attend, sequences);
}

void Session::run_segments(int index, const gk_batch &batch) {
    for (int i = 0, together; i < gk_segment_count(&batch); i += together) {
        gk_segment segment = gk_segment_at(this, &batch, i);
        together = gk_segments_together(&batch, i);
        run_sequences(weights->program->steps[index],
                      {tokens + segment.first, index, together, segment.count, buffers[GK_BUF_QKV].from(segment.first),
                       buffers[GK_BUF_ATTN].from(segment.first)});
    }
}

void Session::run_steps(const gk_batch &batch) {
    for (int i = batch.first_step; i < batch.end_step; i++) {
        const gk_step &source = weights->program->steps[i];
        const Step &step = weights->steps[i];
        const gk_batch_rows rows = gk_step_rows(&source, &batch);
        auto at = [&](gk_span span) { return buffers[span.buffer].from(rows.first, span.first); };
        if (rows.count == 0)
            continue;
        switch (source.kind) {
        case GK_STEP_EMBED: embed(queue, step.embed, tokens, at({source.embed.output}), rows.count); break;
        case GK_STEP_LINEAR:
            for (const Linear &linear : step.linear)
                if (linear.part_count)
                    run_linear(source.linear, linear, rows.first, rows.count);
            break;
        case GK_STEP_MAP:
            map_rows(queue, step.map, at(step.map.input), at(step.map.gate), at(step.map.output), rows.count);
            break;
        case GK_STEP_ROUTE: route(queue, step.route, at({GK_BUF_SCORES}), at({GK_BUF_ROUTES}), rows.count); break;
        case GK_STEP_MIX:
            mix(queue, step.mix, at({GK_BUF_ROUTES}), at({GK_BUF_PARTS}), at({step.mix.output}), rows.count);
            break;
        case GK_STEP_ATTEND:
        case GK_STEP_CONVOLVE:
        case GK_STEP_SCAN: run_segments(i, batch); break;
        case GK_STEP_KINDS: break;
        }
    }
}

gk_status Session::run(const gk_batch &batch, gk_error *err) {
    queue.resume();
    GK_TRY(queue.wait(err)); /* The last batch may still be reading its tokens from the host. */
    bool has_guests = false;
    for (int i = 0; i < gk_segment_count(&batch); i++) {
        gk_segment segment = gk_segment_at(this, &batch, i);
        Session &owner = *(Session *)segment.session;
        if (&owner != this)
            GK_TRY(owner.queue.wait(err));
        has_guests |= &owner != this;
        for (int row = segment.first; row < segment.first + segment.count; row++)
            host_tokens[row] = {batch.tokens ? batch.tokens[row] : 0, segment.position + row - segment.first,
                                segment.position + segment.count, owner.states};
    }
    queue.upload(tokens, host_tokens, batch.count * sizeof *tokens);
    bool is_whole = batch.first_step == 0 && batch.end_step == weights->program->step_count;
    if (is_whole && batch.count == 1 && batch.output_count == 1)
        queue.replay(decode);
    else
        run_steps(batch);
    return has_guests ? queue.wait(err) : queue.report(err); /* Their own streams know nothing of this one. */
}

gk_status Session::read(gk_buffer buffer, int first_row, int count, float *dst, gk_error *err) {
    size_t bytes = weights->program->width[buffer] * sizeof(float);
    if (queue.resume())
        queue.copy_rows(dst, bytes, buffers[buffer].from(first_row).data, buffers[buffer].pitch * sizeof(float), bytes,
                        count, cudaMemcpyDeviceToHost);
    return queue.wait(err);
}

gk_status Session::write(gk_buffer buffer, int first_row, int count, const float *src, gk_error *err) {
    size_t bytes = weights->program->width[buffer] * sizeof(float);
    if (queue.resume())
        queue.copy_rows(buffers[buffer][first_row], buffers[buffer].pitch * sizeof(float), src, bytes, bytes, count,
                        cudaMemcpyHostToDevice);
    return queue.wait(err);
}

gk_status Session::score(const int32_t *targets, int count, float *loss, gk_error *err) {
    if (queue.resume() && count > 0) {
        queue.upload(device_targets, targets, count * sizeof *targets);
        score_rows(queue, buffers[GK_BUF_LOGITS], (int)weights->program->width[GK_BUF_LOGITS], device_targets,
                   device_loss, count);
        queue.download(loss, device_loss, count * sizeof *loss);
    }
    return queue.wait(err);
}

/* A failure in either of these stays in the queue, for the next run to report. */

size_t Session::save(void *dst) {
    if (dst && fixed_bytes && queue.resume()) {
        queue.download(dst, fixed, fixed_bytes);
        queue.wait(nullptr);
    }
    return fixed_bytes;
}

void Session::restore(const void *src) {
    if (fixed_bytes && queue.resume()) {
        queue.upload(fixed, src, fixed_bytes);
        queue.wait(nullptr);
    }
}

} // namespace gk_cuda
