/* Lays out a session's memory and turns batches into kernels. */
#include "runtime/cuda/session.cuh"

#include <stdlib.h>

namespace gk_cuda {

/* Up to here, reading the weights once per token costs less than expanding them. */
constexpr int MAX_MATVEC_TOKENS = 4;

/* With a workspace of ours, cuBLAS allocates nothing while it runs. It wants 32 MiB on Hopper, 4 on older cards. */
static size_t blas_workspace_bytes(const Card &card) {
    return GK_MIN(card.memory / 1024, 32 << 20);
}

static int rows_of(const gk_capacity &capacity, int buffer) {
    return buffer == GK_BUF_LOGITS ? capacity.outputs : capacity.batch;
}

void Session::allocate(const Weights &loaded, const gk_capacity &capacity) {
    weights = &loaded;
    caches = (Cache *)calloc(weights->program->step_count, sizeof *caches);
    host_cursor = (int32_t *)calloc(1 + (size_t)capacity.batch, sizeof *host_cursor);
    if (!queue.check_allocation(caches) || !queue.check_allocation(host_cursor))
        return;
    for (int buffer = 0; buffer < GK_BUF_COUNT; buffer++) {
        int pitch = padded((int)weights->program->width[buffer]);
        buffers[buffer] = {queue.take<float>((size_t)rows_of(capacity, buffer) * pitch), pitch};
    }
    cursor.position = queue.take<int32_t>(1 + (size_t)capacity.batch);
    cursor.tokens = cursor.position ? cursor.position + 1 : nullptr;
    device_targets = queue.take<int32_t>(capacity.outputs);
    device_loss = queue.take<float>(capacity.outputs);
    allocate_matmul(capacity);
    allocate_attention(capacity.context);
}

void Session::allocate_matmul(const gk_capacity &capacity) {
    size_t inputs = 0, slab = 0, products = 0;
    for (int i = 0; i < weights->program->step_count; i++) {
        if (weights->program->steps[i].kind != GK_STEP_LINEAR)
            continue;
        const Linear &step = weights->steps[i].linear;
        size_t tokens = rows_of(capacity, weights->program->steps[i].linear.output);
        inputs = GK_MAX(inputs, tokens * padded(step.cols));
        slab = GK_MAX(slab, (size_t)slab_rows(weights->card, step) * padded(step.cols));
        products = GK_MAX(products, tokens * product_pitch(step));
    }
    matmul_scratch.inputs = queue.take<__half>(inputs);
    matmul_scratch.slab = queue.take<__half>(slab);
    matmul_scratch.products = queue.take<float>(products);
    matmul_scratch.input_scales = queue.take<float>(GK_MAX(capacity.batch, capacity.outputs));
    blas_workspace = queue.take<uint8_t>(blas_workspace_bytes(weights->card));
}

void Session::allocate_attention(int context) {
    size_t partials = 0;
    int heads = 0;
    for (int i = 0; i < weights->program->step_count; i++) {
        if (weights->program->steps[i].kind != GK_STEP_ATTEND)
            continue;
        const gk_attend_step &step = weights->steps[i].attend;
        size_t halves = (size_t)step.kv_heads * context * padded(step.head_size);
        caches[i] = {queue.take<__half>(halves), queue.take<__half>(halves), context};
        partials = GK_MAX(partials, partial_floats(step, context));
        heads = GK_MAX(heads, step.heads);
    }
    split_scratch = {queue.take<float>(partials), queue.take<unsigned>(heads)};
}

void Session::start() {
    cublasHandle_t blas;
    if (!queue.is_live() || !queue.check(cublasCreate(&blas)))
        return;
    matmul_scratch.blas = blas;
    /* In this order, since setting the stream forgets the workspace. */
    if (queue.check(cublasSetStream(blas, queue.stream)) &&
        queue.check(cublasSetWorkspace(blas, blas_workspace, blas_workspace_bytes(weights->card))))
        record_decode();
}

void Session::record_decode() {
    const gk_program &program = *weights->program;
    for (int i = 0; i < program.step_count; i++)
        if (program.steps[i].kind == GK_STEP_LINEAR && !matvec_fits(weights->card, weights->steps[i].linear))
            return;
    if (!queue.check(cudaStreamBeginCapture(queue.stream, cudaStreamCaptureModeThreadLocal)))
        return;
    gk_batch one_token = {};
    one_token.count = one_token.output_count = 1;
    one_token.end_step = program.step_count;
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
    if (matmul_scratch.blas)
        cublasDestroy(matmul_scratch.blas);
    queue.close();
    free(caches);
    free(host_cursor);
}

void Session::run_linear(const gk_step &whole, const Linear &step, const gk_batch &batch) {
    const gk_linear_step &source = whole.linear;
    int first = whole.outputs_only ? batch.first_output : 0;
    int count = whole.outputs_only ? batch.output_count : batch.count;
    if (count == 0)
        return;
    Rows input = buffers[source.input].from(first);
    Rows output = buffers[source.output].from(source.output == GK_BUF_LOGITS ? 0 : first);
    if (count <= MAX_MATVEC_TOKENS && matvec_fits(weights->card, step))
        matvec(queue, weights->card, step, input, output, count);
    else
        matmul(queue, weights->card, matmul_scratch, step, input, output, count);
}

void Session::run_steps(const gk_batch &batch) {
    Rows qkv = buffers[GK_BUF_QKV], attn = buffers[GK_BUF_ATTN];
    for (int i = batch.first_step; i < batch.end_step; i++) {
        const gk_step &source = weights->program->steps[i];
        const Step &step = weights->steps[i];
        if (source.kind == GK_STEP_EMBED)
            embed(queue, step.embed, cursor, buffers[GK_BUF_RESIDUAL], batch.count);
        else if (source.kind == GK_STEP_LINEAR)
            run_linear(source, step.linear, batch);
        else if (batch.count == 1)
            attend_one(queue, step.attend, caches[i], split_scratch, cursor, qkv[0], attn[0]);
        else
            attend_many(queue, step.attend, caches[i], batch.position, qkv, attn, batch.count);
    }
}

gk_status Session::run(const gk_batch &batch, gk_error *err) {
    queue.resume();
    GK_TRY(queue.wait(err)); /* The last batch may still be reading the cursor from the host. */
    int tokens = batch.tokens ? batch.count : 0;
    host_cursor[0] = batch.position;
    for (int i = 0; i < tokens; i++)
        host_cursor[1 + i] = batch.tokens[i];
    queue.upload(cursor.position, host_cursor, (1 + (size_t)tokens) * sizeof *host_cursor);
    bool is_whole = batch.first_step == 0 && batch.end_step == weights->program->step_count;
    if (decode && is_whole && batch.count == 1 && batch.output_count == 1)
        queue.replay(decode);
    else
        run_steps(batch);
    return queue.report(err);
}

gk_status Session::read(gk_buffer buffer, int first_row, int count, float *dst, gk_error *err) {
    size_t bytes = weights->program->width[buffer] * sizeof(float);
    if (queue.resume())
        queue.copy_rows(dst, bytes, buffers[buffer][first_row], buffers[buffer].pitch * sizeof(float), bytes, count,
                        cudaMemcpyDeviceToHost);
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
        size_t bytes = count * sizeof *loss;
        queue.upload(device_targets, targets, count * sizeof *targets);
        score_rows(queue, buffers[GK_BUF_LOGITS], (int)weights->program->width[GK_BUF_LOGITS], device_targets,
                   device_loss, count);
        queue.copy_rows(loss, bytes, device_loss, bytes, bytes, 1, cudaMemcpyDeviceToHost);
    }
    return queue.wait(err);
}

} // namespace gk_cuda
