// Device memory and copies. Device addresses lie in a range that the host can neither read nor
// write; the bytes are in a second range, which only queued work is shown.

#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "standin.hpp"

using namespace standin;

constexpr size_t ALIGNMENT = 256;
constexpr int POISON = 0xff;

static char *reserve(int protection) {
    void *start = mmap(nullptr, ARENA, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(start != MAP_FAILED, "cannot reserve address space");
    return static_cast<char *>(start);
}

static char *const device_arena = reserve(PROT_NONE);
char *const standin::host_arena = reserve(PROT_READ | PROT_WRITE);
// Never destroyed: the device's thread outlives main.
static auto &allocations = *new std::map<const char *, size_t>, &pinned = *new std::map<const char *, size_t>;
static std::mutex mutex;
static size_t next_offset, used;

static size_t capacity() { return setting("MEMORY_MIB", 1024) << 20; }

static Allocation find(const std::map<const char *, size_t> &ranges, const void *address) {
    std::lock_guard lock(mutex);
    auto after = ranges.upper_bound(static_cast<const char *>(address));
    if (after == ranges.begin()) return {};
    auto [start, bytes] = *--after;
    return address <= start + bytes ? Allocation{start, bytes} : Allocation{};
}

ptrdiff_t standin::host_offset() { return host_arena - device_arena; }

bool standin::is_device(const void *address) { return uintptr_t(address) - uintptr_t(device_arena) < ARENA; }

Allocation standin::allocation_of(const void *device, const char *user) {
    Allocation found = find(allocations, device);
    if (!found.start) fail(std::string(user) + " got a pointer that is in no live device allocation");
    return found;
}

void *standin::touch(const void *device, size_t bytes, Use use) {
    auto *start = static_cast<const char *>(device);
    Allocation allocation = allocation_of(device, "queued work");
    require(start + bytes <= allocation.start + allocation.bytes, "an access is out of bounds");
    note_access(start, bytes, use);
    return const_cast<char *>(start) + host_offset();
}

void standin::scribble(const void *device, size_t bytes) { memset(touch(device, bytes, WRITE), POISON, bytes); }

size_t standin::size_of(cudaDataType type) {
    require(type == CUDA_R_32F || type == CUDA_R_16F || type == CUDA_R_16BF, "this data type is not covered");
    return type == CUDA_R_32F ? 4 : 2;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    require_context("cuMemGetInfo");
    *total = capacity();
    *free = capacity() - used;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t bytes) {
    forbid_in_capture("cuMemAlloc");
    if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
    if (bytes > capacity() - used) return CUDA_ERROR_OUT_OF_MEMORY;
    std::lock_guard lock(mutex);
    if (!is_dry()) memset(host_arena + next_offset, POISON, bytes);
    allocations[device_arena + next_offset] = bytes;
    *pointer = CUdeviceptr(device_arena + next_offset);
    // Addresses are never reused, and a gap follows each allocation.
    next_offset += (bytes / ALIGNMENT + 2) * ALIGNMENT;
    used += bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr pointer) {
    forbid_in_capture("cuMemFree");
    synchronize_device();
    std::lock_guard lock(mutex);
    auto freed = allocations.extract(reinterpret_cast<const char *>(pointer));
    require(!freed.empty(), "cuMemFree got a pointer that cuMemAlloc did not give");
    used -= freed.mapped();
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **pointer, size_t bytes, unsigned flags) {
    forbid_in_capture("cuMemHostAlloc");
    require(flags == 0, "flags of cuMemHostAlloc are not covered");
    std::lock_guard lock(mutex);
    *pointer = memset(new char[bytes], POISON, bytes);
    pinned[static_cast<char *>(*pointer)] = bytes;
    return CUDA_SUCCESS;
}

// A copy may happen at any time before the host has seen it end, pinned or not.
static void check_host_side(const void *host, size_t bytes, CUstream stream) {
    require(!is_device(host), "a copy got a device pointer for its host side");
    Allocation range = find(pinned, host);
    require(range.start || !is_capturing(stream), "a copy of pageable memory during capture");
    require(!range.start || static_cast<const char *>(host) + bytes <= range.start + range.bytes,
            "an access is out of bounds of pinned memory");
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    check_host_side(from, bytes, stream);
    require(!is_capturing(stream), "capturing a copy is not covered");
    std::string as_queued(static_cast<const char *>(from), bytes);
    enqueue(stream, "a copy to the device", [=] {
        require(!memcmp(from, as_queued.data(), bytes), "the host changed a buffer while it was being copied");
        memcpy(touch(reinterpret_cast<void *>(to), bytes, WRITE), from, bytes);
    });
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    check_host_side(to, bytes, stream);
    memset(to, POISON, bytes);
    enqueue(stream, "a copy to the host", [=] { memcpy(to, touch(reinterpret_cast<void *>(from), bytes, READ), bytes); });
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    enqueue(stream, "a memset", [=] { memset(touch(reinterpret_cast<void *>(to), bytes, WRITE), value, bytes); });
    return CUDA_SUCCESS;
}
