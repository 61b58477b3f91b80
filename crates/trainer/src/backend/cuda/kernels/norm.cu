// Batch norm, with what follows it. Each direction is two kernels: sums for each channel, and a pass over the
// values. Rows past the batch's samples count in no sum, and get zeros. A null pointer leaves a part out of
//
//     y = relu(relu(norm(pool(x))) + norm(skip))
//
// The inner ReLU is that of `Activation`; the outer one keeps `masks`. Pooling comes first because batch norm
// keeps the order of a channel's values, or reverses it, so everything but the statistics can work on the
// smaller tensor. All grids are laid out for EACH_PIXEL.

// Each is a line of all channels in `lines`. Forward, y = (x - MEAN) * SCALE + BIAS. Backward,
// dx = dy * SCALE - (x - MEAN) * SLOPE - SHIFT.
enum Line { MEAN, SCALE, BIAS, INVERSE_DEVIATION, SLOPE, SHIFT };

// One pack of channels.
struct Affine {
    Floats mean, scale, bias;

    __device__ Affine(const Floats *lines, unsigned channel, unsigned stride) : mean(), scale(), bias() {
        if (lines) mean = lines[MEAN * stride + channel], scale = lines[SCALE * stride + channel], bias = lines[BIAS * stride + channel];
    }

    __device__ float of(const Floats &x, unsigned lane) const { return (x.at[lane] - mean.at[lane]) * scale.at[lane] + bias.at[lane]; }

    // The inner ReLU's mask is cheaper to compute again than to keep.
    __device__ void cut_where_negative(const Floats &x, Floats &gradient) const {
        EACH_LANE if (!(of(x, lane) > 0)) gradient.at[lane] = 0;
    }
};

// The sums are measured from one of the values, so that the squares cannot drown the variance.
struct Moments {
    Floats origin, sum, squares;

    __device__ void add(Pack pack) {
        Floats values = widen(pack);
        EACH_LANE {
            float distance = values.at[lane] - origin.at[lane];
            sum.at[lane] += distance;
            squares.at[lane] += distance * distance;
        }
    }
};

__device__ Floats origin_of(const Pack *x, Activation a, unsigned channel) {
    return widen(x[a.in_height * a.in_width / 2 * a.packs_per_pixel + channel]);
}

// Each pixel of the output counts the input from its window's unpadded corner up to the next one's. So every
// value counts once, while it is in the cache for the pooling.
__device__ void add_own_pixels(Moments &moments, const Pack *x, Activation a, unsigned pixel, unsigned channel) {
    unsigned across = pixel % a.out_width, down = pixel / a.out_width % a.out_height, row = pixel / a.out_width / a.out_height;
    unsigned bottom = down + 1 < a.out_height ? min((down + 1) * a.stride, a.in_height) : a.in_height;
    unsigned right = across + 1 < a.out_width ? min((across + 1) * a.stride, a.in_width) : a.in_width;
    for (unsigned i = down * a.stride; i < bottom; ++i) {
        for (unsigned j = across * a.stride; j < right; ++j) moments.add(x[((row * a.in_height + i) * a.in_width + j) * a.packs_per_pixel + channel]);
    }
}

// `parameters` are weights, then biases. `running` and `observed` are means, then variances, and the
// latter is null when evaluating.
extern "C" __global__ void norm_statistics(const Pack *x, Pack *pooled, Bytes *winners, const float *parameters,
                                           const float *running, float *observed, float *lines, float *shares,
                                           unsigned *arrivals, const Step *step, Activation a, float epsilon) {
    unsigned pack = thread_number(), channels = a.packs_per_pixel * PACK;
    Moments moments = {};
    if (pack < a.packs_per_pixel) {
        moments.origin = origin_of(x, a, pack);
        if (pooled) {
            Floats signs = ((const Floats *)parameters)[pack];
            EACH_LANE signs.at[lane] = (signs.at[lane] > 0) - (signs.at[lane] < 0);
            EACH_PIXEL(step->samples * a.out_height * a.out_width) {
                unsigned winner[PACK];
                Floats best = best_in_window(x, a, pixel, pack, signs, winner);
                if (observed) add_own_pixels(moments, x, a, pixel, pack);
                Bytes packed = {};
                EACH_LANE packed.set(lane, winner[lane]);
                pooled[pixel * a.packs_per_pixel + pack] = narrow(best);
                winners[pixel * a.packs_per_pixel + pack] = packed;
            }
        } else if (observed) {
#pragma unroll 4
            EACH_PIXEL(step->samples * a.in_height * a.in_width) moments.add(x[pixel * a.packs_per_pixel + pack]);
        }
    }

    float sum = 0, squares = 0;
    if (observed) {
        share_sums(moments.sum, a.packs_per_pixel, shares);
        share_sums(moments.squares, a.packs_per_pixel, shares + gridDim.y * channels);
        if (!is_last_block(arrivals)) return;
        sum = total_in_last_block(shares, a.packs_per_pixel);
        squares = total_in_last_block(shares + gridDim.y * channels, a.packs_per_pixel);
    } else if (blockIdx.y > 0) {
        return;
    }
    unsigned channel = summed_channel(a.packs_per_pixel);
    if (channel == NO_CHANNEL) return;
    float mean = running[channel], variance = running[channels + channel];
    if (observed) {
        float count = step->samples * a.in_height * a.in_width, weight = step->samples * step->loss_weight, unbiased = variance;
        if (count > 0) {
            Floats origin = origin_of(x, a, channel / PACK);
            EACH_LANE if (lane == channel % PACK) mean = origin.at[lane] + sum / count;
            variance = squares / count - sum / count * (sum / count);
            if (variance < 0) variance = 0;
        }
        if (count > 1) unbiased = variance * count / (count - 1);
        observed[channel] = weight * mean;
        observed[channels + channel] = weight * unbiased;
    }
    float inverse = 1 / sqrtf(variance + epsilon);
    lines[MEAN * channels + channel] = mean;
    lines[SCALE * channels + channel] = parameters[channel] * inverse;
    lines[BIAS * channels + channel] = parameters[channels + channel];
    lines[INVERSE_DEVIATION * channels + channel] = inverse;
}

// `x` has been pooled. `masks` has a bit for each value.
extern "C" __global__ void normalise(const Pack *x, const Floats *lines, const Pack *skip, const Floats *skip_lines, Pack *y,
                                     unsigned char *masks, const Step *step, Activation a) {
    unsigned channel = thread_number(), pixels = a.out_height * a.out_width, used = step->samples * pixels;
    if (channel >= a.packs_per_pixel) return;
    const Affine own(lines, channel, a.packs_per_pixel), other(skip_lines, channel, a.packs_per_pixel);
    EACH_PIXEL(a.rows * pixels) {
        unsigned pack = pixel * a.packs_per_pixel + channel, mask = 0;
        Floats result = {};
        if (pixel < used) {
            Floats values = widen(x[pack]), more = {};
            if (skip) more = widen(skip[pack]);
            EACH_LANE {
                float value = own.of(values, lane);
                if (a.relu && value < 0) value = 0;
                value += skip_lines ? other.of(more, lane) : more.at[lane];
                mask |= (value > 0) << lane;
                result.at[lane] = masks && value < 0 ? 0 : value;
            }
        }
        y[pack] = narrow(result);
        if (masks) masks[pack] = mask;
    }
}

// For one channel. `gradients` are those of the weights, then of the biases.
__device__ void finish_backward(float sum, float product, float count, float *lines, float *gradients, unsigned channels) {
    float inverse = lines[INVERSE_DEVIATION * channels], share = count > 0 ? lines[SCALE * channels] / count : 0;
    gradients[0] = product * inverse;
    gradients[channels] = sum;
    lines[SLOPE * channels] = share * product * inverse * inverse;
    lines[SHIFT * channels] = share * sum;
}

// `x` has been pooled. `skip` is null unless it has a norm of its own, and then there is no inner ReLU.
// Leaves in `dy` the gradient of the skip, which with pooling has been through the inner ReLU too.
extern "C" __global__ void norm_backward_sums(const Pack *x, Floats *lines, float *gradients, const Pack *skip,
                                              Floats *skip_lines, float *skip_gradients, Pack *dy, const Pack *second_dy,
                                              const unsigned char *masks, float *shares, unsigned *arrivals,
                                              const Step *step, Activation a, Parts parts, unsigned is_pooled) {
    unsigned channel = thread_number(), channels = a.packs_per_pixel * PACK;
    Floats sum = {}, products = {}, skip_products = {};
    if (channel < a.packs_per_pixel) {
        const Affine own(lines, channel, a.packs_per_pixel), other(skip_lines, channel, a.packs_per_pixel);
        EACH_PIXEL(step->samples * a.out_height * a.out_width) {
            unsigned pack = pixel * a.packs_per_pixel + channel, mask = masks ? masks[pack] : ~0u;
            Floats values = widen(x[pack]), more = {}, gradient = sum_of_parts(dy, second_dy, parts, pixel, channel);
            if (skip) more = widen(skip[pack]);
            EACH_LANE if (!(mask >> lane & 1)) gradient.at[lane] = 0;
            if (!is_pooled && (second_dy || masks)) dy[pack] = narrow(gradient);
            if (a.relu) own.cut_where_negative(values, gradient);
            if (is_pooled) dy[pack] = narrow(gradient);
            EACH_LANE {
                sum.at[lane] += gradient.at[lane];
                products.at[lane] += gradient.at[lane] * (values.at[lane] - own.mean.at[lane]);
                skip_products.at[lane] += gradient.at[lane] * (more.at[lane] - other.mean.at[lane]);
            }
        }
    }

    float *product_shares = shares + gridDim.y * channels, *skip_shares = product_shares + gridDim.y * channels;
    share_sums(sum, a.packs_per_pixel, shares);
    share_sums(products, a.packs_per_pixel, product_shares);
    if (skip) share_sums(skip_products, a.packs_per_pixel, skip_shares);
    if (!is_last_block(arrivals)) return;
    float total = total_in_last_block(shares, a.packs_per_pixel), product = total_in_last_block(product_shares, a.packs_per_pixel);
    float skip_product = skip ? total_in_last_block(skip_shares, a.packs_per_pixel) : 0;
    unsigned at = summed_channel(a.packs_per_pixel), count = step->samples * a.in_height * a.in_width;
    if (at == NO_CHANNEL) return;
    finish_backward(total, product, count, (float *)lines + at, gradients + at, channels);
    if (skip) finish_backward(total, skip_product, count, (float *)skip_lines + at, skip_gradients + at, channels);
}

__device__ Pack input_gradient(Floats x, Floats gradient, const Floats *lines, unsigned stride) {
    Floats mean = lines[MEAN * stride], scale = lines[SCALE * stride], slope = lines[SLOPE * stride], shift = lines[SHIFT * stride];
    EACH_LANE x.at[lane] = gradient.at[lane] * scale.at[lane] - (x.at[lane] - mean.at[lane]) * slope.at[lane] - shift.at[lane];
    return narrow(x);
}

// `x` is from before the pooling. `dx` may be `x`, and `skip_dx` may be `skip`.
extern "C" __global__ void normalise_backward(const Pack *x, const Floats *__restrict__ lines, Pack *dx, const Pack *skip,
                                              const Floats *__restrict__ skip_lines, Pack *skip_dx, const Pack *dy,
                                              const Bytes *winners, const Step *step, Activation a) {
    unsigned channel = thread_number(), pixels = a.in_height * a.in_width, used = step->samples * pixels;
    if (channel >= a.packs_per_pixel) return;
    const Affine own(lines, channel, a.packs_per_pixel);
    EACH_PIXEL(a.rows * pixels) {
        unsigned pack = pixel * a.packs_per_pixel + channel;
        Pack result = {}, skip_result = {};
        if (pixel < used) {
            Floats values = widen(x[pack]), gradient = winners ? unpool(dy, winners, a, pixel, channel) : widen(dy[pack]);
            if (skip) skip_result = input_gradient(widen(skip[pack]), gradient, skip_lines + channel, a.packs_per_pixel);
            if (a.relu && !winners) own.cut_where_negative(values, gradient);
            result = input_gradient(values, gradient, lines + channel, a.packs_per_pixel);
        }
        dx[pack] = result;
        if (skip) skip_dx[pack] = skip_result;
    }
}
