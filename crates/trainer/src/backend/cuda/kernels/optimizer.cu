// SGD and AdamW by PyTorch's formulas, and the loss scaling of f16. Each thread has one pack.
// `working` is the copy of the weights that the model reads, and is null in f32.

// At the lowest scale an overflow is no longer skipped: the model has diverged, and that must show.
constexpr float LOWEST_SCALE = 1, HIGHEST_SCALE = 1 << 30;
constexpr unsigned STEPS_BEFORE_GROWTH = 2000;

__device__ bool skips(const Scaler *scaler) { return scaler->has_overflowed && scaler->scale > LOWEST_SCALE; }

// Runs on the summed gradients, which are the same on all ranks, so all of them skip together.
extern "C" __global__ void find_overflow(const Floats *wide, const Pack *narrow_gradients, const unsigned char *is_narrow,
                                         Scaler *scaler, unsigned packs) {
    if (thread_number() >= packs) return;
    Floats values = gradient_at(wide, narrow_gradients, is_narrow, thread_number());
    EACH_LANE if (!isfinite(values.at[lane])) atomicOr(&scaler->has_overflowed, 1);
}

// One thread, after the update.
extern "C" __global__ void rescale(Scaler *scaler, const Step *step) {
    Scaler next = *scaler;
    if (step->number > 0 && skips(scaler)) {
        next.scale /= 2;
        next.good_steps = 0;
        ++next.skipped;
    } else if (step->number > 0 && ++next.good_steps >= STEPS_BEFORE_GROWTH) {
        next.scale = fminf(2 * next.scale, HIGHEST_SCALE);
        next.good_steps = 0;
    }
    next.has_overflowed = 0;
    *scaler = next;
}

extern "C" __global__ void narrow_weights(const Floats *weights, Pack *working, unsigned packs) {
    if (thread_number() < packs) working[thread_number()] = narrow(weights[thread_number()]);
}

struct Sgd {
    float momentum, weight_decay;
    unsigned nesterov;
};

extern "C" __global__ void sgd(const Floats *wide, const Pack *narrow_gradients, const unsigned char *is_narrow,
                               Floats *weights, Pack *working, Floats *moments, const Step *step,
                               const Scaler *scaler, unsigned packs, Sgd rule) {
    unsigned pack = thread_number();
    if (pack >= packs) return;
    Floats scaled = gradient_at(wide, narrow_gradients, is_narrow, pack);
    Floats weight = weights[pack], velocity = moments[pack];
    if (step->number == 0 || skips(scaler)) return;
    float unscale = scaler->factor / scaler->scale;
    EACH_LANE {
        float gradient = scaled.at[lane] * unscale + rule.weight_decay * weight.at[lane];
        velocity.at[lane] = rule.momentum * velocity.at[lane] + gradient;
        weight.at[lane] -= step->lr * (rule.nesterov ? gradient + rule.momentum * velocity.at[lane] : velocity.at[lane]);
    }
    moments[pack] = velocity;
    weights[pack] = weight;
    if (working) working[pack] = narrow(weight);
}

struct AdamW {
    float weight_decay, eps;
    // For each of the two betas: one minus it, and its logarithm.
    float rates[2], logs[2];
};

// `moments` holds all the means, and then all the squares.
extern "C" __global__ void adamw(const Floats *wide, const Pack *narrow_gradients, const unsigned char *is_narrow,
                                 Floats *weights, Pack *working, Floats *moments, const Step *step,
                                 const Scaler *scaler, unsigned packs, AdamW rule) {
    unsigned pack = thread_number();
    if (pack >= packs) return;
    Floats scaled = gradient_at(wide, narrow_gradients, is_narrow, pack);
    Floats weight = weights[pack], mean = moments[pack], square = moments[packs + pack];
    if (step->number == 0 || skips(scaler)) return;
    float unscale = scaler->factor / scaler->scale, updates = step->number - scaler->skipped;
    float step_size = step->lr / -expm1f(updates * rule.logs[0]);
    float root_correction = 1 / sqrtf(-expm1f(updates * rule.logs[1]));
    EACH_LANE {
        float gradient = scaled.at[lane] * unscale;
        mean.at[lane] += rule.rates[0] * (gradient - mean.at[lane]);
        square.at[lane] += rule.rates[1] * (gradient * gradient - square.at[lane]);
        weight.at[lane] = weight.at[lane] * (1 - step->lr * rule.weight_decay) -
                          step_size * mean.at[lane] / (sqrtf(square.at[lane]) * root_correction + rule.eps);
    }
    moments[pack] = mean;
    moments[packs + pack] = square;
    weights[pack] = weight;
    if (working) working[pack] = narrow(weight);
}

// For a grid that is one thread wide. The gradients are taken as pixels of one pack.
extern "C" __global__ void square_sums(const Floats *wide, const Pack *narrow_gradients, const unsigned char *is_narrow,
                                       float *shares, const Scaler *scaler, unsigned packs) {
    Floats sum = {};
    float unscale = 1 / scaler->scale;
    EACH_PIXEL(packs) {
        Floats values = gradient_at(wide, narrow_gradients, is_narrow, pixel);
        EACH_LANE sum.at[lane] += values.at[lane] * unscale * (values.at[lane] * unscale);
    }
    share_sums(sum, 1, shares);
}

// One block.
extern "C" __global__ void clip(const float *shares, Scaler *scaler, unsigned count, float most) {
    __shared__ float lanes[PACK];
    float sum = total_of_shares(shares, count, 1);
    if (threadIdx.x < PACK) lanes[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x > 0) return;
    for (unsigned lane = 1; lane < PACK; ++lane) sum += lanes[lane];
    scaler->factor = fminf(most / (sqrtf(sum) + 1e-6f), 1);
}

// Batch norm's statistics. What the ranks observed has been summed like gradients.
extern "C" __global__ void track(Floats *running, const Floats *observed, const Step *step, const Scaler *scaler,
                                 float momentum, unsigned packs) {
    unsigned pack = thread_number();
    if (pack >= packs || step->number == 0 || skips(scaler)) return;
    Floats values = running[pack], news = observed[pack];
    EACH_LANE values.at[lane] += momentum * (news.at[lane] - values.at[lane]);
    running[pack] = values;
}
