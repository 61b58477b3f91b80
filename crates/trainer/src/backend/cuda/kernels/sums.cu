// Sums for each channel, over a grid that is laid out for EACH_PIXEL. Each row of blocks leaves a share,
// and the shares are then added up. No sum uses atomics, because its order decides its bits.
// Every thread of a block must call these.

constexpr unsigned NO_CHANNEL = ~0u;

// The channel whose sums this thread is given.
__device__ unsigned summed_channel(unsigned packs_per_pixel) {
    unsigned thread = threadIdx.y * blockDim.x + threadIdx.x, channel = blockIdx.x * blockDim.x * PACK + thread;
    return thread < blockDim.x * PACK && channel < packs_per_pixel * PACK ? channel : NO_CHANNEL;
}

__device__ float sum_over_block(Floats sum) {
    __shared__ Floats sums[BLOCK];
    unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
    __syncthreads();
    sums[thread] = sum;
    __syncthreads();
    float total = 0;
    if (thread >= blockDim.x * PACK) return total;
#pragma unroll 8
    for (unsigned i = 0; i < blockDim.y; ++i) total += sums[i * blockDim.x + thread / PACK].at[thread % PACK];
    return total;
}

__device__ void share_sums(Floats sum, unsigned packs_per_pixel, float *shares) {
    float total = sum_over_block(sum);
    unsigned channel = summed_channel(packs_per_pixel);
    if (channel != NO_CHANNEL) shares[blockIdx.y * packs_per_pixel * PACK + channel] = total;
}

// True in the last block of its column to get here, which then sees the others' shares. That saves the
// launch of a second kernel. `arrivals` has a count for each column, which starts and ends at zero.
__device__ bool is_last_block(unsigned *arrivals) {
    __shared__ bool is_last;
    __syncthreads();
    if (threadIdx.x == 0 && threadIdx.y == 0) {
        __threadfence();
        is_last = atomicInc(arrivals + blockIdx.x, gridDim.y - 1) == gridDim.y - 1;
        __threadfence();
    }
    __syncthreads();
    return is_last;
}

// For that last block.
__device__ float total_in_last_block(const float *shares, unsigned packs_per_pixel) {
    Floats sum = {};
#pragma unroll 4
    for (unsigned share = threadIdx.y; share < gridDim.y && thread_number() < packs_per_pixel; share += blockDim.y) {
        Floats values = ((const Floats *)shares)[share * packs_per_pixel + thread_number()];
        EACH_LANE sum.at[lane] += values.at[lane];
    }
    return sum_over_block(sum);
}

// For a later kernel whose blocks are one line of threads, and have one pack of channels each. The first
// `PACK` threads get the sums.
__device__ float total_of_shares(const float *shares, unsigned count, unsigned packs_per_pixel) {
    __shared__ float sums[BLOCK];
    unsigned column = blockIdx.x * PACK + threadIdx.x % PACK;
    float sum = 0;
#pragma unroll 8
    for (unsigned share = threadIdx.x / PACK; share < count; share += BLOCK / PACK) {
        sum += shares[share * packs_per_pixel * PACK + column];
    }
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x >= PACK) return 0;
    for (unsigned other = threadIdx.x + PACK; other < BLOCK; other += PACK) sum += sums[other];
    return sum;
}
