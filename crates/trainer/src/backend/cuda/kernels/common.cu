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

// A pack of narrow values, which stay in whole registers.
template <unsigned BITS>
struct alignas(BITS) Packed {
    unsigned words[PACK * BITS / 32];

    __device__ unsigned get(unsigned lane) const { return words[lane * BITS / 32] >> lane * BITS % 32 & ((1 << BITS) - 1); }

    // For a lane that is still zero.
    __device__ void set(unsigned lane, unsigned bits) { words[lane * BITS / 32] |= bits << lane * BITS % 32; }
};

typedef Packed<8> Bytes;
typedef Packed<16> Shorts;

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

// The host draws them, for the CPU backend too. Its twin is in augment.rs.
struct Draws {
    int shift_down, shift_across;
    unsigned is_flipped;
    unsigned hole_top, hole_left, hole_bottom, hole_right;
};

struct Sample {
    unsigned index;
    unsigned label;
    Draws draws;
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

__device__ unsigned thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

// For a grid whose threads run across the packs of a pixel in x, and down the pixels in y.
#define EACH_PIXEL(count) \
    for (unsigned pixel = blockIdx.y * blockDim.y + threadIdx.y, end = count; pixel < end; pixel += gridDim.y * blockDim.y)
