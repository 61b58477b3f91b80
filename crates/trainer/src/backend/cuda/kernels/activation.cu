// Bias, max pooling and ReLU in one pass, and the way back. Each of the three is optional.

struct Activation {
    unsigned rows;
    unsigned in_height, in_width;
    unsigned out_height, out_width;
    unsigned packs_per_pixel;
    // 1, 1 and 0 without pooling.
    unsigned kernel, stride, padding;
    unsigned relu;
};

// In place of the window's winning position, where ReLU lets no gradient through.
constexpr unsigned short NO_WINNER = 0xffff;

// For a pixel of the output: the values of its window that are greatest when multiplied by `signs`, and
// their positions.
__device__ Floats best_in_window(const Pack *x, Activation a, unsigned pixel, unsigned channel, Floats signs,
                                 unsigned (&winner)[PACK]) {
    unsigned across = pixel % a.out_width, down = pixel / a.out_width % a.out_height;
    unsigned row = pixel / a.out_width / a.out_height;
    Floats best, greatest;
    EACH_LANE best.at[lane] = greatest.at[lane] = __uint_as_float(0xff800000), winner[lane] = 0;
#pragma unroll 4
    for (unsigned tap = 0; tap < a.kernel * a.kernel; ++tap) {
        unsigned i = down * a.stride + tap / a.kernel - a.padding, j = across * a.stride + tap % a.kernel - a.padding;
        if (i >= a.in_height || j >= a.in_width) continue;
        Floats values = widen(x[((row * a.in_height + i) * a.in_width + j) * a.packs_per_pixel + channel]);
        EACH_LANE {
            float key = values.at[lane] * signs.at[lane];
            // As in PyTorch, the first of equals wins, and so does NaN: a diverged model must show.
            if (key > greatest.at[lane] || key != key) greatest.at[lane] = key, best.at[lane] = values.at[lane], winner[lane] = tap;
        }
    }
    return best;
}

// One thread for each pack of `y`. `bias` may be null. Without pooling `winners` is null, and `y` may be `x`.
extern "C" __global__ void activate(const Pack *x, const Floats *bias, Pack *y, Shorts *winners, Activation a) {
    unsigned pack = thread_number(), channel = pack % a.packs_per_pixel, pixel = pack / a.packs_per_pixel;
    if (pixel >= a.rows * a.out_height * a.out_width) return;
    Floats shift = {};
    if (bias) shift = bias[channel];
    unsigned winner[PACK];
    Floats best = best_in_window(x, a, pixel, channel, Floats{{1, 1, 1, 1, 1, 1, 1, 1}}, winner);
    Shorts packed = {};
    EACH_LANE {
        best.at[lane] += shift.at[lane];
        bool is_cut = a.relu && best.at[lane] <= 0;
        if (is_cut) best.at[lane] = 0;
        packed.set(lane, is_cut ? NO_WINNER : winner[lane]);
    }
    y[pack] = narrow(best);
    if (winners) winners[pack] = packed;
}

// The sum of the gradients of the windows that this pack of the input has won.
template <class Winners>
__device__ Floats unpool(const Pack *dy, const Winners *winners, Activation a, unsigned pixel, unsigned channel) {
    unsigned across = pixel % a.in_width + a.padding, down = pixel / a.in_width % a.in_height + a.padding;
    unsigned row = pixel / a.in_width / a.in_height;
    Floats sum = {};
    // Each loop runs through the windows from the last one that starts at or before this pixel.
    for (int i = min(down / a.stride, a.out_height - 1); i >= 0 && down - i * a.stride < a.kernel; --i) {
        for (int j = min(across / a.stride, a.out_width - 1); j >= 0 && across - j * a.stride < a.kernel; --j) {
            unsigned window = ((row * a.out_height + i) * a.out_width + j) * a.packs_per_pixel + channel;
            unsigned tap = (down - i * a.stride) * a.kernel + across - j * a.stride;
            Winners winner = winners[window];
            Floats gradient = widen(dy[window]);
            EACH_LANE if (winner.get(lane) == tap) sum.at[lane] += gradient.at[lane];
        }
    }
    return sum;
}

// Each row of blocks leaves its share of the bias's gradient in `bias_shares`, unless that is null.
// `dx` is null if it would only repeat `dy`.
extern "C" __global__ void activate_backward(const Pack *dy, const Pack *y, const Shorts *winners, Pack *dx,
                                             float *bias_shares, Activation a) {
    unsigned channel = thread_number();
    Floats sum = {};
    EACH_PIXEL(channel < a.packs_per_pixel ? a.rows * a.in_height * a.in_width : 0) {
        unsigned pack = pixel * a.packs_per_pixel + channel;
        Floats gradient = winners ? unpool(dy, winners, a, pixel, channel) : widen(dy[pack]);
        if (a.relu && !winners) {
            Floats output = widen(y[pack]);
            EACH_LANE if (!(output.at[lane] > 0)) gradient.at[lane] = 0;
        }
        if (dx) dx[pack] = narrow(gradient);
        EACH_LANE sum.at[lane] += gradient.at[lane];
    }
    if (bias_shares) share_sums(sum, a.packs_per_pixel, bias_shares);
}

// A block for each pack of biases.
extern "C" __global__ void sum_bias_shares(const float *shares, float *gradients, unsigned count) {
    float sum = total_of_shares(shares, count, gridDim.x);
    if (threadIdx.x < PACK) gradients[blockIdx.x * PACK + threadIdx.x] = sum;
}
