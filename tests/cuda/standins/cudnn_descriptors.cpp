// cuDNN's descriptors: which attributes each kind has, and what its heuristics answer.

#include <algorithm>
#include <cstring>

#include "cudnn_descriptor.hpp"

using namespace standin;

struct Attribute {
    cudnnBackendDescriptorType_t owner;
    cudnnBackendAttributeName_t name;
    cudnnBackendAttributeType_t type;
};

#define HAS(owner, name, type) {CUDNN_BACKEND_##owner##_DESCRIPTOR, CUDNN_ATTR_##name, CUDNN_TYPE_##type}
#define OPERATION(kind, name, x, w, y)                                                                 \
    HAS(OPERATION_CONVOLUTION_##kind, OPERATION_CONVOLUTION_##name##_ALPHA, FLOAT),                    \
        HAS(OPERATION_CONVOLUTION_##kind, OPERATION_CONVOLUTION_##name##_BETA, FLOAT),                 \
        HAS(OPERATION_CONVOLUTION_##kind, OPERATION_CONVOLUTION_##name##_CONV_DESC, BACKEND_DESCRIPTOR), \
        HAS(OPERATION_CONVOLUTION_##kind, OPERATION_CONVOLUTION_##name##_##x, BACKEND_DESCRIPTOR),     \
        HAS(OPERATION_CONVOLUTION_##kind, OPERATION_CONVOLUTION_##name##_##w, BACKEND_DESCRIPTOR),     \
        HAS(OPERATION_CONVOLUTION_##kind, OPERATION_CONVOLUTION_##name##_##y, BACKEND_DESCRIPTOR)

// All of them are required.
static const Attribute SETTABLE[] = {
    HAS(TENSOR, TENSOR_DATA_TYPE, DATA_TYPE),
    HAS(TENSOR, TENSOR_DIMENSIONS, INT64),
    HAS(TENSOR, TENSOR_STRIDES, INT64),
    HAS(TENSOR, TENSOR_UNIQUE_ID, INT64),
    HAS(TENSOR, TENSOR_BYTE_ALIGNMENT, INT64),
    HAS(CONVOLUTION, CONVOLUTION_COMP_TYPE, DATA_TYPE),
    HAS(CONVOLUTION, CONVOLUTION_CONV_MODE, CONVOLUTION_MODE),
    HAS(CONVOLUTION, CONVOLUTION_SPATIAL_DIMS, INT64),
    HAS(CONVOLUTION, CONVOLUTION_DILATIONS, INT64),
    HAS(CONVOLUTION, CONVOLUTION_FILTER_STRIDES, INT64),
    HAS(CONVOLUTION, CONVOLUTION_PRE_PADDINGS, INT64),
    HAS(CONVOLUTION, CONVOLUTION_POST_PADDINGS, INT64),
    OPERATION(FORWARD, FORWARD, X, W, Y),
    OPERATION(BACKWARD_DATA, BWD_DATA, DX, W, DY),
    OPERATION(BACKWARD_FILTER, BWD_FILTER, X, DW, DY),
    HAS(OPERATIONGRAPH, OPERATIONGRAPH_HANDLE, HANDLE),
    HAS(OPERATIONGRAPH, OPERATIONGRAPH_OPS, BACKEND_DESCRIPTOR),
    HAS(ENGINEHEUR, ENGINEHEUR_OPERATION_GRAPH, BACKEND_DESCRIPTOR),
    HAS(ENGINEHEUR, ENGINEHEUR_MODE, HEUR_MODE),
    HAS(EXECUTION_PLAN, EXECUTION_PLAN_HANDLE, HANDLE),
    HAS(EXECUTION_PLAN, EXECUTION_PLAN_ENGINE_CONFIG, BACKEND_DESCRIPTOR),
    HAS(VARIANT_PACK, VARIANT_PACK_UNIQUE_IDS, INT64),
    HAS(VARIANT_PACK, VARIANT_PACK_DATA_POINTERS, VOID_PTR),
    HAS(VARIANT_PACK, VARIANT_PACK_WORKSPACE, VOID_PTR),
};

template <class T>
static std::string bytes_of(T value) {
    return {reinterpret_cast<char *>(&value), sizeof value};
}

static Descriptor &alive(cudnnBackendDescriptor_t handle) {
    auto *descriptor = static_cast<Descriptor *>(handle);
    require(!descriptor->is_destroyed, "a cuDNN descriptor was used after it was destroyed");
    return *descriptor;
}

size_t cudnnGetVersion() { return setting("CUDNN", CUDNN_VERSION); }

size_t cudnnGetCudartVersion() {
    return setting("CUDNN_CUDA", setting("CAPABILITY", 90) < 75 ? 12090 : setting("DRIVER", 13000));
}

const char *cudnnGetErrorString(cudnnStatus_t status) {
    return CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_BAD_PARAM ? "CUDNN_STATUS_BAD_PARAM" : "CUDNN_STATUS_NOT_SUPPORTED";
}

void cudnnGetLastErrorString(char *message, size_t room) { snprintf(message, room, "from a stand-in"); }

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
    forbid_in_capture("cudnnCreate");
    *handle = new cudnnContext{};
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind, cudnnBackendDescriptor_t *descriptor) {
    *descriptor = new Descriptor{kind, {}};
    return CUDNN_STATUS_SUCCESS;
}

// Its memory stays, so that a later use is noticed.
cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
    alive(descriptor) = {alive(descriptor).kind, {}, false, true};
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count, const void *values) {
    Descriptor &descriptor = alive(handle);
    if (descriptor.is_final) return CUDNN_STATUS_NOT_INITIALIZED;
    auto is_it = [&](Attribute known) { return known.owner == descriptor.kind && known.name == name && known.type == type; };
    if (count < 1 || std::ranges::none_of(SETTABLE, is_it)) return CUDNN_STATUS_BAD_PARAM;
    bool is_wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_HANDLE || type == CUDNN_TYPE_VOID_PTR || type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
    descriptor.attributes[name].assign(static_cast<const char *>(values), count * (is_wide ? 8 : 4));
    if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR && !descriptor.part(name).is_final) return CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
    Descriptor &descriptor = alive(handle);
    for (auto [owner, name, type] : SETTABLE) {
        if (owner == descriptor.kind && !descriptor.attributes.contains(name)) return CUDNN_STATUS_BAD_PARAM;
    }
    if (descriptor.kind == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR && !is_consistent(descriptor.part(CUDNN_ATTR_OPERATIONGRAPH_OPS))) {
        return CUDNN_STATUS_BAD_PARAM_SHAPE_MISMATCH;
    }
    if (descriptor.kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
        forbid_in_capture("finalising a cuDNN plan");
        auto engine = descriptor.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG).one<Engine>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX);
        if (engine == TENSOR_CORES && is_planted("no-room-for-a-plan")) return CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED;
        if (engine == UNSUPPORTED || is_planted("no-engine")) return CUDNN_STATUS_NOT_SUPPORTED;
    }
    descriptor.is_final = true;
    return CUDNN_STATUS_SUCCESS;
}

// An engine, its configuration and its knob all hold just a graph and an index.
static bool fill(void *handles, int64_t slot, cudnnBackendDescriptorType_t kind, const Descriptor &graph, Engine engine) {
    Descriptor &descriptor = alive(static_cast<cudnnBackendDescriptor_t *>(handles)[slot]);
    descriptor.attributes = {{CUDNN_ATTR_ENGINE_OPERATION_GRAPH, bytes_of(&graph)}, {CUDNN_ATTR_ENGINE_GLOBAL_INDEX, bytes_of(engine)}};
    descriptor.is_final = true;
    return descriptor.kind == kind;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const handle, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room, int64_t *count, void *values) {
    const Descriptor &descriptor = alive(handle);
    if (!descriptor.is_final) return CUDNN_STATUS_NOT_INITIALIZED;
    auto asks_for = [&](Attribute known) { return known.owner == descriptor.kind && known.name == name && known.type == type && room > 0; };
    auto engine = [&] { return descriptor.one<Engine>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX); };
    bool is_right = true;
    *count = 1;
    if (asks_for(HAS(ENGINEHEUR, ENGINEHEUR_RESULTS, BACKEND_DESCRIPTOR))) {
        const Descriptor &graph = descriptor.part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
        *count = std::min<int64_t>(room, ENGINE_COUNT);
        Engine order[] = {NONDETERMINISTIC, UNSUPPORTED, FAILS_TO_RUN, PLAIN, TENSOR_CORES, REVERSED};
        if (is_in_f32(graph.part(CUDNN_ATTR_OPERATIONGRAPH_OPS))) std::swap(order[PLAIN], order[TENSOR_CORES]);
        for (int64_t slot = 0; slot < *count; ++slot) is_right &= fill(values, slot, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, graph, order[slot]);
    } else if (asks_for(HAS(ENGINECFG, ENGINECFG_KNOB_CHOICES, BACKEND_DESCRIPTOR))) {
        is_right = fill(values, 0, CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR, descriptor.part(CUDNN_ATTR_ENGINE_OPERATION_GRAPH), engine());
    } else if (asks_for(HAS(KNOB_CHOICE, KNOB_CHOICE_KNOB_TYPE, KNOB_TYPE))) {
        *static_cast<cudnnBackendKnobType_t *>(values) = CUDNN_KNOB_TYPE_TILE_SIZE;
    } else if (asks_for(HAS(KNOB_CHOICE, KNOB_CHOICE_KNOB_VALUE, INT64))) {
        *static_cast<int64_t *>(values) = engine() == REVERSED;
    } else if (asks_for(HAS(ENGINE, ENGINE_GLOBAL_INDEX, INT64))) {
        *static_cast<int64_t *>(values) = std::min(engine(), TENSOR_CORES);
    } else if (asks_for(HAS(ENGINECFG, ENGINECFG_ENGINE, BACKEND_DESCRIPTOR))) {
        is_right = fill(values, 0, CUDNN_BACKEND_ENGINE_DESCRIPTOR, descriptor.part(CUDNN_ATTR_ENGINE_OPERATION_GRAPH), engine());
    } else if (asks_for(HAS(ENGINE, ENGINE_NUMERICAL_NOTE, NUMERICAL_NOTE))) {
        *count = engine() == NONDETERMINISTIC || engine() >= TENSOR_CORES;
        *static_cast<cudnnBackendNumericalNote_t *>(values) =
            engine() >= TENSOR_CORES ? CUDNN_NUMERICAL_NOTE_TENSOR_CORE : CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
    } else if (asks_for(HAS(EXECUTION_PLAN, EXECUTION_PLAN_WORKSPACE_SIZE, INT64))) {
        *static_cast<int64_t *>(values) = WORKSPACE_BYTES;
    } else {
        is_right = false;
    }
    return is_right ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
}
