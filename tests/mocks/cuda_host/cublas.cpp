/* The stand-in's cuBLAS. It also insists on the alignment that lets the real one use tensor cores at full speed. */
#include <vector>

#include "cublas_v2.h"
#include "cuda_fp16.h"
#include "inside.h"

using namespace cuda_host;

struct cublasContext {
    cudaStream_t stream;
    void *workspace;
};

static cublasStatus_t status_of(const Call &call) {
    return call.result == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

/* Matrices are stored by columns, `pitch` elements apart. */
static void require_matrix(const void *data, int rows, int columns, int pitch, size_t element) {
    require(pitch >= rows, "a leading dimension covers its column");
    require(((uintptr_t)data | pitch * element) % 16 == 0, "columns are aligned to 16 bytes");
    require_device(data, ((size_t)(columns - 1) * pitch + rows) * element);
}

static std::vector<float> widen(const void *data, int rows, int columns, int pitch) {
    std::vector<float> wide((size_t)rows * columns);
    for (size_t column = 0; column < (size_t)columns; column++)
        gk_f16_to_f32_row((const uint16_t *)data + column * pitch, &wide[column * rows], rows);
    return wide;
}

static float dot(const float *a, const float *b, int count) {
    float sums[8] = {};
    for (int i = 0; i < count; i += 8)
        for (int j = 0; j < 8; j++)
            sums[j] += a[i + j] * b[i + j];
    return sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7];
}

const char *cublasGetStatusString(cublasStatus_t) {
    return "the function failed to launch on the GPU";
}

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    Call call(Call::WAITS_FOR_DEVICE);
    if (call.result == cudaSuccess)
        *handle = new cublasContext();
    return status_of(call);
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    delete handle;
    return status_of(Call(Call::WAITS_FOR_DEVICE));
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    *handle = {stream, nullptr};
    return status_of(Call());
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t bytes) {
    Call call;
    require((uintptr_t)workspace % 256 == 0, "a workspace is aligned to 256 bytes");
    require_device(workspace, bytes);
    handle->workspace = workspace;
    return status_of(call);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_op, cublasOperation_t b_op, int m, int n, int k,
                            const void *alpha, const void *a, cudaDataType a_type, int lda, const void *b,
                            cudaDataType b_type, int ldb, const void *beta, void *c, cudaDataType c_type, int ldc,
                            cublasComputeType_t, cublasGemmAlgo_t) {
    Call call;
    require(a_op == CUBLAS_OP_T && b_op == CUBLAS_OP_N && a_type == CUDA_R_16F && b_type == CUDA_R_16F &&
                c_type == CUDA_R_32F && *(const float *)alpha == 1 && *(const float *)beta == 0,
            "the product is of the one kind that the stand-in has");
    require(m > 0 && n > 0 && k > 0 && k % 8 == 0, "a product is not empty, and its depth is a multiple of 8");
    require(handle->workspace, "cuBLAS has a workspace, so that it need not allocate");
    require_matrix(a, k, m, lda, sizeof(__half));
    require_matrix(b, k, n, ldb, sizeof(__half));
    require_matrix(c, m, n, ldc, sizeof(float));
    if (call.result != cudaSuccess)
        return status_of(call);
    enqueue(handle->stream, [=] {
        std::vector<float> wide_a = widen(a, k, m, lda), wide_b = widen(b, k, n, ldb);
        for (size_t column = 0; column < (size_t)n; column++)
            for (size_t row = 0; row < (size_t)m; row++)
                ((float *)c)[column * ldc + row] = dot(&wide_a[row * k], &wide_b[column * k], k);
    });
    return CUBLAS_STATUS_SUCCESS;
}
