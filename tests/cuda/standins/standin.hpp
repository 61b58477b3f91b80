// What the stand-in for the driver offers to the other stand-ins.
//
// Queued work runs in order on one thread, as late as possible. Any breach of NVIDIA's rules prints
// "stand-in: ..." and aborts the process.
#pragma once

#include <cuda.h>
#include <library_types.h>

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "numbers.hpp"

namespace standin {

[[noreturn]] void fail(const std::string &what);

inline void require(bool holds, const char *what) {
    if (!holds) fail(what);
}

// The variable STANDIN_<name>.
long setting(const char *name, long otherwise);
// Whether STANDIN_FAULT names this fault, which a test wants planted.
bool is_planted(const char *fault);
// Prints a line if STANDIN_TRACE is set.
void trace(const std::string &what);

// With STANDIN_COUNT, each launch prints the bytes that it has read and written, and convolutions give zeros.
bool is_counting();
void count_launch(const std::string &name, size_t bytes);
// With STANDIN_DRY, no kernel or product runs, and new memory holds zeros.
bool is_dry();

void require_context(const char *call);
// For calls that may synchronise, which a thread must not make while it captures.
void forbid_in_capture(const char *call);
bool is_capturing(CUstream stream);
CUdevice current_device();
// This thread's entry in CUDA_VISIBLE_DEVICES.
std::string device_name();

void enqueue(CUstream stream, const char *name, std::function<void()> work);
// Moves the clock that events read. Only convolutions take time on it.
void spend(float milliseconds);

enum Use { READ, WRITE };

// The host's view of device memory, for queued work only. Checks the bounds, and that the work is
// ordered after all that it conflicts with.
void *touch(const void *device, size_t bytes, Use use);
// Fills with what reads as NaN, as work may do to its scratch memory.
void scribble(const void *device, size_t bytes);

struct Allocation {
    const char *start;
    size_t bytes;
};

Allocation allocation_of(const void *device, const char *user);
// What to add to a device address to get the host's view of it.
ptrdiff_t host_offset();
constexpr size_t ARENA = size_t(1) << 36;
extern char *const host_arena;
// Kernels ask this at every access.
inline bool is_host_view(const void *address) { return uintptr_t(address) - uintptr_t(host_arena) < ARENA; }
bool is_device(const void *address);
// Checks the running work against earlier work, and remembers it.
void note_access(const char *device, size_t bytes, Use use);
// Makes the host wait for all queued work.
void synchronize_device();

size_t size_of(cudaDataType type);

inline float load(const void *array, size_t index, cudaDataType type) {
    if (type == CUDA_R_32F) return static_cast<const float *>(array)[index];
    const unsigned short bits = static_cast<const unsigned short *>(array)[index];
    return type == CUDA_R_16F ? cvt_f32_f16(bits) : cvt_f32_bf16(bits);
}

inline void store(void *array, size_t index, cudaDataType type, float value) {
    if (type == CUDA_R_32F) static_cast<float *>(array)[index] = value;
    else static_cast<unsigned short *>(array)[index] = type == CUDA_R_16F ? cvt_rn_f16_f32(value) : cvt_rn_bf16_f32(value);
}

}  // namespace standin
