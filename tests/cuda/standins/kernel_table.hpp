// What a module that was compiled for the host and the driver know of each other.
#pragma once

#include <vector>

struct Index {
    unsigned x, y, z;
};

struct Parameter {
    unsigned size, alignment;
    // That of what it points to, or 0 if it is no pointer.
    unsigned target_alignment;
};

// A module exports one for each kernel, as "standin_" and the kernel's name.
struct CUfunc_st {
    const char *name;
    unsigned count;
    const Parameter *parameters;
    void (*call)(void *const *arguments);

    // Where each argument starts if all lie at their natural alignment, and last where they end.
    std::vector<unsigned long> offsets() const {
        std::vector<unsigned long> starts;
        unsigned long end = 0;
        for (const Parameter *each = parameters; each < parameters + count; ++each) {
            starts.push_back((end + each->alignment - 1) / each->alignment * each->alignment);
            end = starts.back() + each->size;
        }
        starts.push_back(end);
        return starts;
    }
};

#ifdef THREADED
extern thread_local Index threadIdx, blockIdx;
#else
extern Index threadIdx, blockIdx;
#endif
extern Index blockDim, gridDim;

void __syncthreads();
void __threadfence();
unsigned atomicInc(unsigned *count, unsigned last);
unsigned atomicOr(unsigned *word, unsigned bits);

// A file under STANDIN_RECORD is this, then the kernel's name and a zero, its arguments, and for each allocation
// that they point into a `RecordedAllocation` and the bytes that it held.
struct RecordedLaunch {
    Index grid, block;
    unsigned long argument_bytes;
};

struct RecordedAllocation {
    unsigned long address, bytes;
};

// What the stand-in for NVRTC calls a cubin starts with this. The architecture, the definitions and
// the source follow, each ending in a zero.
constexpr char IMAGE_MAGIC[] = "stand-in cubin";
