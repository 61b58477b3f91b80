// Each row of the batch has totals of its own, which the host adds up when it reports.
struct RowTotals {
    double loss;
    u64 correct;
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
    unsigned label = samples[row].label, guess = 0;
    float weight = step->loss_weight * scaler->scale, best = widen(scores[0]).at[0], of_label = 0, sum = 0;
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
        EACH_LANE if (pack * PACK + lane < classes) sum += expf(values.at[lane] - best);
    }
    float inverse = 1 / sum;
    for (unsigned pack = 0; pack < packs; ++pack) {
        Floats values = widen(scores[pack]);
        EACH_LANE {
            unsigned option = pack * PACK + lane;
            float chance = expf(values.at[lane] - best) * inverse;
            values.at[lane] = option < classes ? (chance - (option == label)) * weight : 0;
        }
        dy[pack] = narrow(values);
    }
    totals[row] = RowTotals{before.loss + (logf(sum) + (best - of_label)), before.correct + (guess == label)};
}
