// The three passes of a two-dimensional cross-correlation, on tensors with any strides.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <random>

#include "cudnn_descriptor.hpp"
#include "numbers.hpp"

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

    // Adds every product into the result's values.
    void compute(std::vector<float> (&values)[3], bool is_reversed) const {
        const auto &in = tensors[X].sizes, &filter = tensors[W].sizes, &out = tensors[Y].sizes;
        const int64_t channels = in[1], filters = out[1], taps = filter[2] * filter[3];
        // By tap, channel and filter, so that the innermost loop is no sum and can be vectorised.
        std::vector<float> transposed(values[W].size());
        for (size_t at = 0; at < transposed.size(); ++at) transposed[at] = values[W][at % filters * taps * channels + at / filters];
        auto is_finite = [](float value) { return std::isfinite(value); };
        const bool may_skip_zeros = std::ranges::all_of(values[X], is_finite) && std::ranges::all_of(values[W], is_finite);
        auto add_multiple = [&](float *to, float factor, const float *from, int64_t count) {
            if (factor == 0 && may_skip_zeros) return;
            for (int64_t at = 0; at < count; ++at) to[at] += factor * from[at];
        };
        // The doctor's widest filters are nearly all zeros.
        const bool is_sparse = may_skip_zeros && size_t(std::ranges::count(transposed, 0)) > transposed.size() / 32 * 31;
        std::vector<std::vector<std::array<int64_t, 2>>> nonzero(taps);
        for (int64_t at = 0; is_sparse && at < taps * channels * filters; ++at) {
            if (transposed[at]) nonzero[at / filters / channels].push_back({at / filters % channels, at % filters});
        }
        const int64_t pixels = out[0] * out[2] * out[3];
        for (int64_t visited = 0; visited < pixels; ++visited) {
            for (int64_t tapped = 0; tapped < taps; ++tapped) {
                int64_t pixel = is_reversed ? pixels - 1 - visited : visited, tap = is_reversed ? taps - 1 - tapped : tapped;
                int64_t down = pixel / out[3] % out[2] * strides[0] + tap / filter[3] - before[0];
                int64_t across = pixel % out[3] * strides[1] + tap % filter[3] - before[1];
                if (down < 0 || down >= in[2] || across < 0 || across >= in[3]) continue;
                float *x = &values[X][((pixel / out[3] / out[2] * in[2] + down) * in[3] + across) * channels];
                float *y = &values[Y][pixel * filters];
                if (is_sparse && result == Y) {
                    for (auto [c, k] : nonzero[tap]) y[k] += x[c] * transposed[(tap * channels + c) * filters + k];
                    continue;
                }
                for (int64_t c = 0; c < channels && result == Y; ++c) add_multiple(y, x[c], &transposed[(tap * channels + c) * filters], filters);
                for (int64_t k = 0; k < filters && result != Y; ++k) {
                    float *w = &values[W][(k * taps + tap) * channels];
                    result == X ? add_multiple(x, y[k], w, channels) : add_multiple(w, y[k], x, channels);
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
