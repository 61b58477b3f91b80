#include <cublas_v2.h>

#include <algorithm>

#include "standin.hpp"

using namespace standin;

struct cublasContext {
    CUstream stream;
    void *workspace;
    size_t workspace_bytes;
};

// Stored column by column.
struct Matrix {
    const void *start;
    cudaDataType type;
    size_t leading;
    // As it is used.
    size_t rows, columns;
    bool is_transposed;

    size_t stored_rows() const { return is_transposed ? columns : rows; }
    size_t bytes() const { return (((is_transposed ? rows : columns) - 1) * leading + stored_rows()) * size_of(type); }
    size_t index(size_t row, size_t column) const { return is_transposed ? column + row * leading : row + column * leading; }

    std::vector<float> by_columns(bool is_tf32) const {
        const void *view = touch(start, bytes(), READ);
        std::vector<float> values(rows * columns);
        for (size_t at = 0; at < values.size(); ++at) values[at] = load(view, index(at % rows, at / rows), type);
        if (is_tf32) std::ranges::transform(values, values.begin(), to_tf32);
        return values;
    }
};

cublasStatus_t cublasGetProperty(libraryPropertyType type, int *value) {
    *value = type == MAJOR_VERSION ? MAJOR : 0;
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t status) {
    return status == CUBLAS_STATUS_INVALID_VALUE ? "an unsupported value or parameter" : "not supported";
}

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    forbid_in_capture("cublasCreate");
    *handle = new cublasContext{};
    return CUBLAS_STATUS_SUCCESS;
}

// It also goes back to the default workspace.
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    *handle = {stream, nullptr, 0};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t bytes) {
    if (uintptr_t(workspace) % 256) return CUBLAS_STATUS_INVALID_VALUE;
    *handle = {handle->stream, workspace, bytes};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t mode) {
    require((mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) == CUBLAS_DEFAULT_MATH, "this math mode is not covered");
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
                            const void *alpha_at, const void *a_at, cudaDataType a_type, int lda, const void *b_at,
                            cudaDataType b_type, int ldb, const void *beta_at, void *c_at, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute_type, cublasGemmAlgo_t algorithm) {
    const bool is_tf32 = compute_type == CUBLAS_COMPUTE_32F_FAST_TF32;
    require((is_tf32 || compute_type == CUBLAS_COMPUTE_32F) && algorithm == CUBLAS_GEMM_DEFAULT && op_a <= CUBLAS_OP_T && op_b <= CUBLAS_OP_T,
            "this form of cublasGemmEx is not covered");
    require(handle->workspace || !is_capturing(handle->stream), "cuBLAS would allocate a workspace during capture");
    if (std::min({m, n, k, lda, ldb, ldc}) < 1) return CUBLAS_STATUS_INVALID_VALUE;
    if (a_type != b_type || (c_type != a_type && c_type != CUDA_R_32F)) return CUBLAS_STATUS_NOT_SUPPORTED;
    if (is_tf32 && a_type != CUDA_R_32F) return CUBLAS_STATUS_NOT_SUPPORTED;
    if (a_type == CUDA_R_16BF && setting("CAPABILITY", 90) < 80) return CUBLAS_STATUS_ARCH_MISMATCH;
    const Matrix a{a_at, a_type, size_t(lda), size_t(m), size_t(k), op_a == CUBLAS_OP_T};
    const Matrix b{b_at, b_type, size_t(ldb), size_t(k), size_t(n), op_b == CUBLAS_OP_T};
    const Matrix c{c_at, c_type, size_t(ldc), size_t(m), size_t(n), false};
    for (const Matrix &each : {a, b, c}) {
        if (each.leading < each.stored_rows() || uintptr_t(each.start) % size_of(each.type)) return CUBLAS_STATUS_INVALID_VALUE;
    }
    // The factors are on the host, in the type of the computation.
    float alpha = *static_cast<const float *>(alpha_at);
    require(*static_cast<const float *>(beta_at) == 0, "a beta other than 0 is not covered");
    if (is_planted("wrong-product")) alpha *= 1.001f;

    enqueue(handle->stream, "cublasGemmEx", [=, context = *handle] {
        if (context.workspace) touch(context.workspace, context.workspace_bytes, WRITE);
        count_launch("cuBLAS", a.bytes() + b.bytes() + c.bytes());
        if (is_dry()) return;
        std::vector<float> left = a.by_columns(is_tf32), right = b.by_columns(is_tf32);
        void *product = touch(c.start, c.bytes(), WRITE);
        for (int column = 0; column < n; ++column) {
            std::vector<float> sums(m);
            for (size_t depth = 0; depth < size_t(k); ++depth) {
                float factor = right[depth + column * size_t(k)];
                for (int row = 0; row < m; ++row) sums[row] += left[row + depth * m] * factor;
            }
            for (int row = 0; row < m; ++row) store(product, c.index(row, column), c.type, alpha * sums[row]);
        }
    });
    return CUBLAS_STATUS_SUCCESS;
}
