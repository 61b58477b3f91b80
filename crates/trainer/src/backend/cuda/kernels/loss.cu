// Each row of the batch has totals of its own, which the host adds up when it reports.
struct RowTotals {
    double loss;
    u64 correct, top5;
};

// One thread for each row. Adds to its totals, and leaves the gradient of its scores in `dy`.
extern "C" __global__ void cross_entropy(const Pack *scores, Pack *dy, RowTotals *totals, const Step *step,
                                         const Sample *samples, const Scaler *scaler, unsigned classes, unsigned rows) {
    unsigned row = thread_number(), packs = (classes + PACK - 1) / PACK;
    if (row >= rows) return;
    scores += row * packs;
    dy += row * packs;
    if (row >= step->samples) {
        for (unsigned pack = 0; pack < packs; ++pack) dy[pack] = Pack{};
        return;
    }
    unsigned label = samples[row].label, guess = 0, ahead = 0;
    float weight = step->loss_weight * scaler->scale, best = widen(scores[0]).at[0], of_label = 0, sum = 0;
    float distances = 0, spread = step->smoothing / classes;
    RowTotals before = totals[row];
    for (unsigned pack = 0; pack < packs; ++pack) {
        Floats values = widen(scores[pack]);
        EACH_LANE {
            unsigned option = pack * PACK + lane;
            if (option == label) of_label = values.at[lane];
            if (option < classes && values.at[lane] > best) best = values.at[lane], guess = option;
        }
    }
    for (unsigned pack = 0; pack < packs; ++pack) {
        Floats values = widen(scores[pack]);
        EACH_LANE if (pack * PACK + lane < classes) {
            sum += expf(values.at[lane] - best);
            distances += best - values.at[lane];
            ahead += values.at[lane] > of_label || (values.at[lane] == of_label && pack * PACK + lane < label);
        }
    }
    float inverse = 1 / sum;
    for (unsigned pack = 0; pack < packs; ++pack) {
        Floats values = widen(scores[pack]);
        EACH_LANE {
            unsigned option = pack * PACK + lane;
            float chance = expf(values.at[lane] - best) * inverse;
            values.at[lane] = option < classes ? (chance - ((option == label) * (1 - step->smoothing) + spread)) * weight : 0;
        }
        dy[pack] = narrow(values);
    }
    float loss = logf(sum) + (1 - step->smoothing) * (best - of_label) + spread * distances;
    totals[row] = RowTotals{before.loss + loss, before.correct + (guess == label), before.top5 + (ahead < 5)};
}

// The same for the mean squared error.
extern "C" __global__ void squared_error(const Pack *outputs, Pack *dy, RowTotals *totals, const Step *step,
                                         const float *targets, const Scaler *scaler, unsigned count, unsigned rows) {
    unsigned row = thread_number(), packs = (count + PACK - 1) / PACK;
    if (row >= rows) return;
    float weight = 2 * step->loss_weight * scaler->scale / count, sum = 0;
    for (unsigned pack = 0; pack < packs; ++pack) {
        Floats values = widen(outputs[row * packs + pack]);
        EACH_LANE {
            unsigned at = pack * PACK + lane;
            float error = row < step->samples && at < count ? values.at[lane] - targets[row * count + at] : 0;
            sum += error * error;
            values.at[lane] = error * weight;
        }
        dy[row * packs + pack] = narrow(values);
    }
    totals[row].loss += sum / count;
}
