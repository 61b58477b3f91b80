#pragma once

#include <cudnn.h>

#include <map>

#include "standin.hpp"

struct cudnnContext {
    CUstream stream;
};

struct Descriptor {
    cudnnBackendDescriptorType_t kind;
    std::map<cudnnBackendAttributeName_t, std::string> attributes;
    bool is_final = false, is_destroyed = false;

    template <class T>
    std::vector<T> list(cudnnBackendAttributeName_t name) const {
        standin::require(!is_destroyed, "a cuDNN descriptor was used after it was destroyed");
        auto found = attributes.find(name);
        if (found == attributes.end()) standin::fail("cuDNN attribute " + std::to_string(name) + " is required");
        auto *start = reinterpret_cast<const T *>(found->second.data());
        return {start, start + found->second.size() / sizeof(T)};
    }

    template <class T>
    T one(cudnnBackendAttributeName_t name) const {
        standin::require(list<T>(name).size() == 1, "a cuDNN attribute must have one value");
        return list<T>(name)[0];
    }

    const Descriptor &part(cudnnBackendAttributeName_t name) const { return *one<Descriptor *>(name); }
};

// In the order in which they are suggested, which puts those that ddpl must pass over first. Only on f32
// values do tensor cores come before PLAIN. REVERSED is TENSOR_CORES with a knob turned: it sums backwards.
enum Engine : int64_t { NONDETERMINISTIC, UNSUPPORTED, FAILS_TO_RUN, PLAIN, TENSOR_CORES, REVERSED, ENGINE_COUNT };

constexpr int64_t WORKSPACE_BYTES = 4000;

bool is_in_f32(const Descriptor &operation);

// Whether the shapes of a convolution's operation agree.
bool is_consistent(const Descriptor &operation);
