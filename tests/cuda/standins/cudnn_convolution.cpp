// The three passes of a two-dimensional cross-correlation, on tensors with any strides.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <span>

#include "cudnn_descriptor.hpp"

using namespace standin;

struct Tensor {
    // Count, channels, height, width.
    std::vector<int64_t> sizes, strides;
    cudaDataType type;
    int64_t id, alignment;
    void *start = nullptr;

    explicit Tensor(const Descriptor &descriptor)
        : sizes(descriptor.list<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS)),
          strides(descriptor.list<int64_t>(CUDNN_ATTR_TENSOR_STRIDES)),
          type(std::map<cudnnDataType_t, cudaDataType>{{CUDNN_DATA_FLOAT, CUDA_R_32F}, {CUDNN_DATA_HALF, CUDA_R_16F}, {CUDNN_DATA_BFLOAT16, CUDA_R_16BF}}
                   .at(descriptor.one<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE))),
          id(descriptor.one<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID)),
          alignment(descriptor.one<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)) {
        require(sizes.size() == 4 && strides.size() == 4, "tensors of other than four dimensions are not covered");
    }

    size_t count() const { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }

    size_t bytes() const {
        size_t last = 0;
        for (int axis = 0; axis < 4; ++axis) last += (sizes[axis] - 1) * strides[axis];
        return (last + 1) * size_of(type);
    }

    // Visits each value's place in a packed copy with channels last, and in the tensor.
    void each(auto visit) const {
        size_t packed = 0;
        for (int64_t n = 0; n < sizes[0]; ++n)
            for (int64_t h = 0; h < sizes[2]; ++h)
                for (int64_t w = 0; w < sizes[3]; ++w)
                    for (int64_t c = 0; c < sizes[1]; ++c) visit(packed++, n * strides[0] + c * strides[1] + h * strides[2] + w * strides[3]);
    }
};

struct Row {
    float factor;
    const float *values;
};

using Lanes [[gnu::vector_size(32), gnu::aligned(4)]] = float;

// Adds multiples of rows to `sums`, in pieces that stay in registers meanwhile.
template <int VECTORS = 8>
static void add_rows(float *sums, int64_t width, int64_t rows, auto row_at, int64_t start = 0) {
    for (; start + 8 * VECTORS <= width; start += 8 * VECTORS) {
        Lanes piece[VECTORS] = {};
        for (int64_t row = 0; row < rows; ++row) {
            const auto [factor, values] = row_at(row);
            for (int at = 0; at < VECTORS; ++at) piece[at] += factor * reinterpret_cast<const Lanes *>(values + start)[at];
        }
        for (int at = 0; at < VECTORS; ++at) reinterpret_cast<Lanes *>(sums + start)[at] += piece[at];
    }
    if constexpr (VECTORS > 1) return add_rows<VECTORS / 2>(sums, width, rows, row_at, start);
    for (int64_t row = 0; row < rows && start < width; ++row) {
        const auto [factor, values] = row_at(row);
        for (int64_t at = start; at < width; ++at) sums[at] += factor * values[at];
    }
}

enum Role { X, W, Y };

struct Convolution {
    std::vector<Tensor> tensors;
    Role result;
    float alpha;
    std::vector<int64_t> before, after, strides;

    explicit Convolution(const Descriptor &operation) {
#define NAMES(pass, x, w, y)                                                                               \
    std::array {                                                                                           \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##x, CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##w,      \
            CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##y, CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_CONV_DESC, \
            CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_BETA \
    }
        result = operation.kind == CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR         ? Y
                 : operation.kind == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR ? X
                                                                                                  : W;
        auto names = result == Y ? NAMES(FORWARD, X, W, Y) : result == X ? NAMES(BWD_DATA, DX, W, DY) : NAMES(BWD_FILTER, X, DW, DY);
        for (Role role : {X, W, Y}) tensors.emplace_back(operation.part(names[role]));
        const Descriptor &sliding = operation.part(names[3]);
        alpha = operation.one<float>(names[4]);
        before = sliding.list<int64_t>(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
        after = sliding.list<int64_t>(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS);
        strides = sliding.list<int64_t>(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
        require(operation.one<float>(names[5]) == 0 && sliding.one<int64_t>(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS) == 2 &&
                    sliding.one<cudnnDataType_t>(CUDNN_ATTR_CONVOLUTION_COMP_TYPE) == CUDNN_DATA_FLOAT &&
                    sliding.one<cudnnConvolutionMode_t>(CUDNN_ATTR_CONVOLUTION_CONV_MODE) == CUDNN_CROSS_CORRELATION &&
                    sliding.list<int64_t>(CUDNN_ATTR_CONVOLUTION_DILATIONS) == std::vector<int64_t>{1, 1},
                "this form of convolution is not covered");
    }

    // The pixels of X and Y that a tap joins, as the offsets of their first channels.
    std::vector<std::array<int64_t, 2>> pairs_of(int64_t tap) const {
        const auto &in = tensors[X].sizes, &filter = tensors[W].sizes, &out = tensors[Y].sizes;
        const int64_t top = tap / filter[3] - before[0], left = tap % filter[3] - before[1];
        std::vector<std::array<int64_t, 2>> pairs;
        for (int64_t n = 0, pixel = 0; n < out[0]; ++n)
            for (int64_t h = 0, down = top; h < out[2]; ++h, down += strides[0])
                for (int64_t w = 0, across = left; w < out[3]; ++w, ++pixel, across += strides[1]) {
                    if (down < 0 || down >= in[2] || across < 0 || across >= in[3]) continue;
                    pairs.push_back({((n * in[2] + down) * in[3] + across) * in[1], pixel * out[1]});
                }
        return pairs;
    }

    // Adds every product into the result's values.
    void compute(std::vector<float> (&values)[3], bool is_reversed) const {
        const int64_t channels = tensors[X].sizes[1], filters = tensors[Y].sizes[1], taps = tensors[W].sizes[2] * tensors[W].sizes[3];
        float *const x = values[X].data(), *const y = values[Y].data();
        // The doctor's widest filters are nearly all zeros, which add nothing to a finite sum.
        const bool is_sparse = result != W && size_t(std::ranges::count(values[W], 0)) > values[W].size() / 32 * 31 &&
                               std::ranges::all_of(values[result == Y ? X : Y], [](float value) { return std::isfinite(value); });
        for (int64_t tapped = 0; tapped < taps; ++tapped) {
            const int64_t tap = is_reversed ? taps - 1 - tapped : tapped;
            auto filter = [&](int64_t k) { return &values[W][(k * taps + tap) * channels]; };
            auto pairs = pairs_of(tap);
            if (is_reversed) std::ranges::reverse(pairs);
            // By channel and filter, so that the innermost loop is no sum and can be vectorised.
            std::vector<float> transposed(channels * filters);
            std::vector<std::array<int64_t, 2>> nonzero;
            for (int64_t c = 0; c < channels && result != W; ++c)
                for (int64_t k = 0; k < filters; ++k) {
                    transposed[c * filters + k] = filter(k)[c];
                    if (is_sparse && filter(k)[c]) nonzero.push_back({c, k});
                }
            // So few pixels at a time that they stay in the cache.
            for (size_t first = 0; first < pairs.size(); first += 32) {
                const auto some = std::span(pairs).subspan(first, std::min<size_t>(32, pairs.size() - first));
                if (is_sparse) {
                    for (auto [c, k] : nonzero) {
                        const float weight = filter(k)[c];
                        if (result == Y) for (auto [in, out] : some) y[out + k] += x[in + c] * weight;
                        else for (auto [in, out] : some) x[in + c] += y[out + k] * weight;
                    }
                } else if (result == Y) {
                    for (auto [in, out] : some) add_rows(y + out, filters, channels, [&](int64_t c) { return Row{x[in + c], &transposed[c * filters]}; });
                } else if (result == X) {
                    for (auto [in, out] : some) add_rows(x + in, channels, filters, [&](int64_t k) { return Row{y[out + k], filter(k)}; });
                } else {
                    for (int64_t k = 0; k < filters; ++k) add_rows(filter(k), channels, some.size(), [&](int64_t at) { return Row{y[some[at][1] + k], x + some[at][0]}; });
                }
            }
        }
    }

    // As in a trial, which would otherwise take as long as many steps.
    bool has_only_zeros() const {
        return std::ranges::count_if(std::array{X, W, Y}, [&](Role role) {
            if (role == result) return false;
            auto *start = static_cast<const char *>(touch(tensors[role].start, tensors[role].bytes(), READ));
            return !start[0] && !memcmp(start, start + 1, tensors[role].bytes() - 1);
        }) == 2;
    }

    void run(Engine engine) const {
        spend(engine == NONDETERMINISTIC ? 1 : engine == PLAIN ? 9 : engine == TENSOR_CORES ? 3 : is_planted("other-timing") ? 4 : 2);
        count_launch("cuDNN", tensors[X].bytes() + tensors[W].bytes() + tensors[Y].bytes());
        if (is_counting() || is_dry() || has_only_zeros()) {
            memset(touch(tensors[result].start, tensors[result].bytes(), WRITE), 0, tensors[result].bytes());
            return;
        }
        std::vector<float> values[3];
        for (Role role : {X, W, Y}) {
            const Tensor &tensor = tensors[role];
            values[role].resize(tensor.count());
            if (role == result) continue;
            const void *view = touch(tensor.start, tensor.bytes(), READ);
            tensor.each([&](size_t packed, size_t at) {
                float value = load(view, at, tensor.type);
                values[role][packed] = engine >= TENSOR_CORES ? to_tf32(value) : value;
            });
        }
        trace("cuDNN computes with engine " + std::to_string(engine));
        compute(values, engine == REVERSED);
        static std::minstd_rand noise(std::random_device{}());
        void *view = touch(tensors[result].start, tensors[result].bytes(), WRITE);
        tensors[result].each([&](size_t packed, size_t at) {
            float drift = engine == NONDETERMINISTIC ? 1 + noise() % 2 * 1e-6f : 1;
            store(view, at, tensors[result].type, alpha * drift * values[result][packed]);
        });
    }
};

bool is_in_f32(const Descriptor &operation) { return Convolution(operation).tensors[X].type == CUDA_R_32F; }

bool is_consistent(const Descriptor &operation) {
    const Convolution convolution(operation);
    const Tensor &x = convolution.tensors[X], &w = convolution.tensors[W], &y = convolution.tensors[Y];
    auto fits = [&](int axis) {
        int64_t padded = x.sizes[2 + axis] + convolution.before.at(axis) + convolution.after.at(axis);
        return y.sizes[2 + axis] == (padded - w.sizes[2 + axis]) / convolution.strides.at(axis) + 1;
    };
    return x.sizes[0] == y.sizes[0] && x.sizes[1] == w.sizes[1] && w.sizes[0] == y.sizes[1] && fits(0) && fits(1) &&
           x.type == w.type && w.type == y.type && x.id != w.id && w.id != y.id && x.id != y.id;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan_handle, cudnnBackendDescriptor_t pack_handle) {
    const Descriptor &plan = *static_cast<Descriptor *>(plan_handle), &pack = *static_cast<Descriptor *>(pack_handle);
    if (!plan.is_final || !pack.is_final) return CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED;
    const Descriptor &config = plan.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
    if (config.one<Engine>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX) == FAILS_TO_RUN) return CUDNN_STATUS_NOT_SUPPORTED_BAD_LAUNCH_PARAM;
    Convolution convolution(config.part(CUDNN_ATTR_ENGINE_OPERATION_GRAPH).part(CUDNN_ATTR_OPERATIONGRAPH_OPS));
    auto ids = pack.list<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    auto pointers = pack.list<void *>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
    for (Tensor &tensor : convolution.tensors) {
        size_t slot = std::ranges::find(ids, tensor.id) - ids.begin();
        if (slot >= ids.size() || ids.size() != pointers.size()) return CUDNN_STATUS_BAD_PARAM;
        tensor.start = pointers[slot];
        if (uintptr_t(tensor.start) % tensor.alignment) return CUDNN_STATUS_BAD_PARAM_MISALIGNED_POINTER;
    }
    void *workspace = pack.one<void *>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
    enqueue(handle->stream, "cudnnBackendExecute", [=, engine = config.one<Engine>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX)] {
        scribble(workspace, WORKSPACE_BYTES);
        convolution.run(engine);
    });
    return CUDNN_STATUS_SUCCESS;
}
