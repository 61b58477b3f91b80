// What a module that was compiled for the host and the driver know of each other.
#pragma once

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
};

extern Index threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
void __threadfence();
unsigned atomicInc(unsigned *count, unsigned last);

// What the stand-in for NVRTC calls a cubin starts with this. The architecture, the definitions and
// the source follow, each ending in a zero.
constexpr char IMAGE_MAGIC[] = "stand-in cubin";
