// The parameters' gradients, on their way from the layers to the optimiser. Each thread has one pack.

// cuDNN leaves the gradients of 16-bit filters in `narrow_gradients`, and all others are in `wide`.
// `is_narrow` has a byte for each pack, and is null if none is.
__device__ Floats gradient_at(const Floats *wide, const Pack *narrow_gradients, const unsigned char *is_narrow, unsigned pack) {
    return is_narrow && is_narrow[pack] ? widen(narrow_gradients[pack]) : wide[pack];
}

// Makes a bucket's gradients wide. If a step has several batches, `earlier` keeps their sum until the last.
extern "C" __global__ void collect_gradients(Floats *wide, const Pack *narrow_gradients, const unsigned char *is_narrow,
                                             Floats *earlier, const Step *step, unsigned ends_step, unsigned packs) {
    unsigned pack = thread_number();
    if (pack >= packs) return;
    Floats sum = gradient_at(wide, narrow_gradients, is_narrow, pack);
    if (earlier && step->number > 0) {
        Floats kept = earlier[pack];
        EACH_LANE sum.at[lane] += kept.at[lane];
        earlier[pack] = ends_step ? Floats{} : sum;
    }
    if (ends_step) wide[pack] = sum;
}
