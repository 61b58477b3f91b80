// Batch norm, with the skip and the ReLU that follow it. Each direction is three kernels: shares of
// two sums for each channel, what follows from those for the channel, and a pass over the values.
// Rows past the batch's samples count in no sum, and get zeros.

struct Norm {
    unsigned pixels, packs_per_pixel;
    // Rows of blocks in the kernels that sum.
    unsigned shares;
    unsigned relu;
    float epsilon;

    __device__ unsigned channels() const { return packs_per_pixel * PACK; }
};

// Each is a line of all channels in `lines`. Forward, y = (x - MEAN) * SCALE + bias. Backward,
// dx = dy * SCALE - (x - MEAN) * SLOPE - SHIFT.
enum Line { MEAN, INVERSE_DEVIATION, SCALE, SLOPE, SHIFT };

// The sums are measured from one of the values, so that the squares cannot drown the variance.
__device__ Floats origin_of(const Pack *x, Norm n, unsigned channel) {
    return widen(x[n.pixels / 2 * n.packs_per_pixel + channel]);
}

extern "C" __global__ void norm_sums(const Pack *x, float *shares, const Step *step, Norm n) {
    unsigned channel = thread_number();
    Floats sum = {}, squares = {};
    if (channel < n.packs_per_pixel) {
        Floats origin = origin_of(x, n, channel);
        for (unsigned pixel = blockIdx.y * blockDim.y + threadIdx.y; pixel < step->samples * n.pixels;
             pixel += gridDim.y * blockDim.y) {
            Floats values = widen(x[pixel * n.packs_per_pixel + channel]);
            EACH_LANE {
                float distance = values.at[lane] - origin.at[lane];
                sum.at[lane] += distance;
                squares.at[lane] += distance * distance;
            }
        }
    }
    share_sums(sum, n.packs_per_pixel, shares);
    share_sums(squares, n.packs_per_pixel, shares + n.shares * n.channels());
}

// A block for each pack. `shares` is null when evaluating. `running` and `observed` are means, then variances.
extern "C" __global__ void norm_lines(const Pack *x, const float *shares, const float *weights, const float *running,
                                      float *observed, float *lines, const Step *step, Norm n) {
    unsigned channel = blockIdx.x * PACK + threadIdx.x % PACK, channels = n.channels();
    float mean = running[channel], variance = running[channels + channel];
    if (shares) {
        float sum = total_of_shares(shares, n.shares, n.packs_per_pixel);
        float squares = total_of_shares(shares + n.shares * channels, n.shares, n.packs_per_pixel);
        if (threadIdx.x >= PACK) return;
        float count = step->samples * n.pixels, weight = step->samples * step->loss_weight, unbiased = variance;
        if (count > 0) {
            Floats origin = origin_of(x, n, blockIdx.x);
            EACH_LANE if (lane == threadIdx.x) mean = origin.at[lane] + sum / count;
            variance = squares / count - sum / count * (sum / count);
            if (variance < 0) variance = 0;
        }
        if (count > 1) unbiased = variance * count / (count - 1);
        observed[channel] = weight * mean;
        observed[channels + channel] = weight * unbiased;
    }
    if (threadIdx.x >= PACK) return;
    float inverse = 1 / sqrtf(variance + n.epsilon);
    lines[MEAN * channels + channel] = mean;
    lines[INVERSE_DEVIATION * channels + channel] = inverse;
    lines[SCALE * channels + channel] = weights[channel] * inverse;
}

// `skip` may be null.
extern "C" __global__ void normalise(const Pack *x, const Pack *skip, const Floats *lines, const Floats *biases, Pack *y,
                                     const Step *step, Norm n, unsigned packs) {
    unsigned pack = thread_number(), channel = pack % n.packs_per_pixel;
    if (pack >= packs) return;
    Floats values = {}, more = {};
    if (pack / n.packs_per_pixel < step->samples * n.pixels) {
        Floats mean = lines[MEAN * n.packs_per_pixel + channel], scale = lines[SCALE * n.packs_per_pixel + channel];
        Floats bias = biases[channel];
        values = widen(x[pack]);
        if (skip) more = widen(skip[pack]);
        EACH_LANE {
            values.at[lane] = (values.at[lane] - mean.at[lane]) * scale.at[lane] + bias.at[lane] + more.at[lane];
            if (n.relu && values.at[lane] < 0) values.at[lane] = 0;
        }
    }
    y[pack] = narrow(values);
}

// Also takes `dy` back through the ReLU, in place.
extern "C" __global__ void norm_backward_sums(const Pack *x, const Pack *y, Pack *dy, const Floats *lines, float *shares,
                                              const Step *step, Norm n) {
    unsigned channel = thread_number();
    Floats sum = {}, products = {};
    if (channel < n.packs_per_pixel) {
        Floats mean = lines[MEAN * n.packs_per_pixel + channel];
        for (unsigned pixel = blockIdx.y * blockDim.y + threadIdx.y; pixel < step->samples * n.pixels;
             pixel += gridDim.y * blockDim.y) {
            unsigned pack = pixel * n.packs_per_pixel + channel;
            Floats values = widen(x[pack]), gradient = widen(dy[pack]);
            if (n.relu) {
                Floats output = widen(y[pack]);
                EACH_LANE if (!(output.at[lane] > 0)) gradient.at[lane] = 0;
                dy[pack] = narrow(gradient);
            }
            EACH_LANE {
                sum.at[lane] += gradient.at[lane];
                products.at[lane] += gradient.at[lane] * (values.at[lane] - mean.at[lane]);
            }
        }
    }
    share_sums(sum, n.packs_per_pixel, shares);
    share_sums(products, n.packs_per_pixel, shares + n.shares * n.channels());
}

// A block for each pack. `gradients` are those of the weights, then of the biases.
extern "C" __global__ void norm_backward_lines(const float *shares, float *lines, float *gradients, const Step *step, Norm n) {
    unsigned channel = blockIdx.x * PACK + threadIdx.x, channels = n.channels();
    float sum = total_of_shares(shares, n.shares, n.packs_per_pixel);
    float product = total_of_shares(shares + n.shares * channels, n.shares, n.packs_per_pixel);
    if (threadIdx.x >= PACK) return;
    float inverse = lines[INVERSE_DEVIATION * channels + channel];
    float share = step->samples ? lines[SCALE * channels + channel] / (step->samples * n.pixels) : 0;
    gradients[channel] = product * inverse;
    gradients[channels + channel] = sum;
    lines[SLOPE * channels + channel] = share * product * inverse * inverse;
    lines[SHIFT * channels + channel] = share * sum;
}

extern "C" __global__ void normalise_backward(const Pack *x, const Pack *dy, const Floats *lines, Pack *dx, const Step *step,
                                              Norm n, unsigned packs) {
    unsigned pack = thread_number(), stride = n.packs_per_pixel;
    if (pack >= packs) return;
    Floats result = {};
    if (pack / stride < step->samples * n.pixels) {
        lines += pack % stride;
        Floats values = widen(x[pack]), gradient = widen(dy[pack]), mean = lines[MEAN * stride];
        Floats scale = lines[SCALE * stride], slope = lines[SLOPE * stride], shift = lines[SHIFT * stride];
        EACH_LANE {
            float distance = values.at[lane] - mean.at[lane];
            result.at[lane] = gradient.at[lane] * scale.at[lane] - distance * slope.at[lane] - shift.at[lane];
        }
    }
    dx[pack] = narrow(result);
}
