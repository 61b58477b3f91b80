// What all kernels share. It needs no header, because users may have NVRTC and nothing else.
// One of F32, BF16 and F16 is defined. Structs that the host fills have twins in kernels.rs.

typedef unsigned long long u64;

// Channels are padded to whole packs, so every access is a wide one and no kernel has a tail.
constexpr unsigned PACK = 8;
constexpr unsigned BLOCK = 256;

#define EACH_LANE _Pragma("unroll") for (unsigned lane = 0; lane < PACK; ++lane)

struct alignas(16) Floats {
    float at[PACK];
};

// Eight 16-bit values.
struct alignas(16) Shorts {
    unsigned pairs[PACK / 2];

    __device__ unsigned short get(unsigned lane) const { return pairs[lane / 2] >> lane % 2 * 16; }

    // For a lane that is still zero.
    __device__ void set(unsigned lane, unsigned short bits) { pairs[lane / 2] |= unsigned(bits) << lane % 2 * 16; }
};

#ifdef F32
typedef Floats Pack;

__device__ Floats widen(Pack pack) { return pack; }
__device__ Pack narrow(Floats values) { return values; }
#else
typedef Shorts Pack;

__device__ Floats widen(Pack pack) {
    Floats values;
    EACH_LANE {
        unsigned short bits = pack.get(lane);
#ifdef BF16
        values.at[lane] = __uint_as_float(unsigned(bits) << 16);
#else
        asm("cvt.f32.f16 %0, %1;" : "=f"(values.at[lane]) : "h"(bits));
#endif
    }
    return values;
}

__device__ Pack narrow(Floats values) {
    Pack pack = {};
    EACH_LANE {
        unsigned short bits;
#ifdef BF16
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(values.at[lane]));
#else
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(values.at[lane]));
#endif
        pack.set(lane, bits);
    }
    return pack;
}
#endif

// What changes from one batch to the next. It is in memory, because a graph's arguments are fixed.
struct Step {
    // Counted from 1. Zero when nothing is to be learnt: dropout and the optimiser then rest.
    u64 number;
    u64 dropout_stream;
    float loss_weight;
    float lr;
    float smoothing;
    // The rows past these hold zeros, and have no loss.
    unsigned samples;
};

struct Sample {
    unsigned index;
    unsigned label;
};

// One sample's activations, without their padding.
struct Extent {
    unsigned pixels;
    unsigned channels;

    __device__ unsigned packs_per_pixel() const { return (channels + PACK - 1) / PACK; }
};

// Where a pack of a batch lies.
struct Spot {
    unsigned row;
    unsigned first_channel;
    // Within the sample, counted without padding.
    unsigned first_element;

    __device__ Spot(unsigned pack, Extent extent) {
        unsigned pixel = pack / extent.packs_per_pixel();
        row = pixel / extent.pixels;
        first_channel = pack % extent.packs_per_pixel() * PACK;
        first_element = pixel % extent.pixels * extent.channels + first_channel;
    }
};

// In any precision but f16 the scale is 1, and only `skipped` matters.
struct Scaler {
    u64 skipped;
    float scale;
    unsigned good_steps;
    unsigned has_overflowed;
    // For the gradients, to clip them.
    float factor;
};

// Threads run across the packs of a pixel in x, and down the pixels in y. This adds up their sums for
// each channel, with no atomics: the order of a sum decides its bits. Every thread must call it.
__device__ void share_sums(Floats sum, unsigned packs_per_pixel, float *shares) {
    __shared__ Floats sums[BLOCK];
    unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
    __syncthreads();
    sums[thread] = sum;
    __syncthreads();
    unsigned column = blockIdx.x * blockDim.x * PACK + thread, columns = packs_per_pixel * PACK;
    if (thread >= blockDim.x * PACK || column >= columns) return;
    float total = 0;
#pragma unroll 8
    for (unsigned i = 0; i < blockDim.y; ++i) total += sums[i * blockDim.x + thread / PACK].at[thread % PACK];
    shares[blockIdx.y * columns + column] = total;
}

// For a block that is one line of threads, and has one pack of channels: the sum of those shares,
// in the first `PACK` threads. Every thread must call it.
__device__ float total_of_shares(const float *shares, unsigned count, unsigned packs_per_pixel) {
    __shared__ float sums[BLOCK];
    unsigned column = blockIdx.x * PACK + threadIdx.x % PACK;
    float sum = 0;
#pragma unroll 8
    for (unsigned share = threadIdx.x / PACK; share < count; share += BLOCK / PACK) {
        sum += shares[share * packs_per_pixel * PACK + column];
    }
    __syncthreads();
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x >= PACK) return 0;
    for (unsigned other = threadIdx.x + PACK; other < BLOCK; other += PACK) sum += sums[other];
    return sum;
}

__device__ unsigned thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }
