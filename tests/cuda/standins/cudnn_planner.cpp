// Passes cuDNN's descriptors on to the real library, at REAL_LIBRARY, with the description of a GPU in
// place of each handle. The real one then plans as it would on that GPU. No plan is run: each launch
// reports its engine, and whether the convolution was offered one with tensor cores.

#include <cudnn.h>

#include <algorithm>
#include <map>

#include "real_library.hpp"
#include "standin.hpp"

using namespace standin;
using Descriptor = cudnnBackendDescriptor_t;

struct cudnnContext {
    CUstream stream;
};

// Engines, configurations and plans have the graph that they come from, and plans their configuration.
// A graph has the operation that it holds as its `config`.
struct Known {
    cudnnBackendDescriptorType_t kind;
    Descriptor graph, config;
    std::string report;
};

static std::map<Descriptor, Known> known;

static void succeed(cudnnStatus_t status) { require(status == CUDNN_STATUS_SUCCESS, "the real cuDNN refused a call of the check's own"); }

static Descriptor create(cudnnBackendDescriptorType_t kind) {
    Descriptor made;
    succeed(REAL(cudnnBackendCreateDescriptor)(kind, &made));
    return made;
}

static void set_part(Descriptor whole, cudnnBackendAttributeName_t name, Descriptor part) {
    succeed(REAL(cudnnBackendSetAttribute)(whole, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &part));
}

template <class T>
static std::vector<T> get(Descriptor from, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, std::vector<T> room) {
    int64_t count;
    succeed(REAL(cudnnBackendGetAttribute)(from, name, type, room.size(), &count, room.data()));
    room.resize(std::min<size_t>(count, room.size()));
    return room;
}

static Descriptor gpu() {
    static Descriptor described = [] {
        Descriptor made = create(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR);
        std::string json = getenv("STANDIN_DESCRIPTION");
        succeed(REAL(cudnnBackendSetAttribute)(made, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, json.size() + 1, json.c_str()));
        succeed(REAL(cudnnBackendFinalize)(made));
        return made;
    }();
    return described;
}

static Descriptor engine_of(Descriptor config) {
    return get<Descriptor>(config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, {create(CUDNN_BACKEND_ENGINE_DESCRIPTOR)}).at(0);
}

static bool has_note(Descriptor engine, std::vector<cudnnBackendNumericalNote_t> wanted) {
    auto notes = get(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, decltype(wanted)(CUDNN_NUMERICAL_NOTE_TYPE_COUNT));
    return std::ranges::find_first_of(notes, wanted) != notes.end();
}

// One that is deterministic, loses no precision, and has a plan. This asks for itself, whatever ddpl has asked.
static bool offers_tensor_cores(Descriptor graph) {
    for (cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
        Descriptor heuristic = create(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
        set_part(heuristic, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph);
        set_part(heuristic, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, gpu());
        succeed(REAL(cudnnBackendSetAttribute)(heuristic, CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, 1, &mode));
        succeed(REAL(cudnnBackendFinalize)(heuristic));
        std::vector<Descriptor> configs(128);
        std::ranges::generate(configs, [] { return create(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR); });
        for (Descriptor config : get(heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, configs)) {
            Descriptor engine = engine_of(config), plan = create(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
            bool is_unfit = has_note(engine, {CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
                                              CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS, CUDNN_NUMERICAL_NOTE_FFT, CUDNN_NUMERICAL_NOTE_WINOGRAD});
            if (is_unfit || !has_note(engine, {CUDNN_NUMERICAL_NOTE_TENSOR_CORE})) continue;
            set_part(plan, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config);
            set_part(plan, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, gpu());
            if (REAL(cudnnBackendFinalize)(plan) == CUDNN_STATUS_SUCCESS) return true;
        }
    }
    return false;
}

static std::string report(const Known &plan) {
    Descriptor engine = engine_of(plan.config);
    bool uses = has_note(engine, {CUDNN_NUMERICAL_NOTE_TENSOR_CORE});
    // It is asked once for all of a graph's plans.
    std::string &otherwise = known.at(plan.graph).report;
    if (!uses && otherwise.empty()) otherwise = offers_tensor_cores(plan.graph) ? "unused" : "not-offered";
    // Each kind of pass numbers its engines anew.
    std::string pass = std::to_string(known.at(known.at(plan.graph).config).kind);
    return "cuDNN engine=" + pass + "/" + std::to_string(get<int64_t>(engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, {0}).at(0)) +
           " tensor-cores=" + (uses ? "used" : otherwise);
}

size_t cudnnGetVersion() { return REAL(cudnnGetVersion)(); }
size_t cudnnGetCudartVersion() { return REAL(cudnnGetCudartVersion)(); }
const char *cudnnGetErrorString(cudnnStatus_t status) { return REAL(cudnnGetErrorString)(status); }
void cudnnGetLastErrorString(char *message, size_t room) { REAL(cudnnGetLastErrorString)(message, room); }
cudnnStatus_t cudnnBackendDestroyDescriptor(Descriptor descriptor) { return REAL(cudnnBackendDestroyDescriptor)(descriptor); }

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
    *handle = new cudnnContext{};
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind, Descriptor *descriptor) {
    *descriptor = create(kind);
    known[*descriptor] = {kind, nullptr, nullptr, {}};
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(Descriptor descriptor, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                                       int64_t count, const void *values) {
    if (type == CUDNN_TYPE_HANDLE) return CUDNN_STATUS_SUCCESS;
    Known &self = known.at(descriptor);
    if (name == CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH) self.graph = *static_cast<const Descriptor *>(values);
    if (name == CUDNN_ATTR_OPERATIONGRAPH_OPS) self.config = *static_cast<const Descriptor *>(values);
    if (name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG) {
        self.config = *static_cast<const Descriptor *>(values);
        self.graph = known.at(self.config).graph;
    }
    const cudnnDataType_t wrong_type = CUDNN_DATA_INT32;
    if (name == CUDNN_ATTR_CONVOLUTION_COMP_TYPE && is_planted("wrong-sum-type")) values = &wrong_type;
    return REAL(cudnnBackendSetAttribute)(descriptor, name, type, count, values);
}

cudnnStatus_t cudnnBackendFinalize(Descriptor descriptor) {
    auto kind = known.at(descriptor).kind;
    if (kind == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR) set_part(descriptor, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, gpu());
    if (kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) set_part(descriptor, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, gpu());
    return REAL(cudnnBackendFinalize)(descriptor);
}

cudnnStatus_t cudnnBackendGetAttribute(Descriptor const descriptor, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                                       int64_t room, int64_t *count, void *values) {
    if (cudnnStatus_t status = REAL(cudnnBackendGetAttribute)(descriptor, name, type, room, count, values)) return status;
    if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
        std::for_each_n(static_cast<Descriptor *>(values), std::min(room, *count),
                        [&](Descriptor config) { known.at(config).graph = known.at(descriptor).graph; });
    }
    if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE && is_planted("misread-note")) {
        auto *notes = static_cast<cudnnBackendNumericalNote_t *>(values);
        std::replace(notes, notes + *count, CUDNN_NUMERICAL_NOTE_TENSOR_CORE, CUDNN_NUMERICAL_NOTE_FFT);
    }
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, Descriptor plan, Descriptor) {
    Known &self = known.at(plan);
    if (self.report.empty()) self.report = report(self);
    enqueue(handle->stream, "cudnnBackendExecute", [line = self.report] { count_launch(line, 0); });
    return CUDNN_STATUS_SUCCESS;
}
