// The parameters' gradients, on their way from the layers to the optimiser. Each thread has one pack.

// cuDNN leaves the gradients of 16-bit filters in `narrow_gradients`, and all others are in `wide`.
// `is_narrow` has a byte for each pack, and is null if none is.
__device__ Floats gradient_at(const Floats *wide, const Pack *narrow_gradients, const unsigned char *is_narrow, unsigned pack) {
    return is_narrow && is_narrow[pack] ? widen(narrow_gradients[pack]) : wide[pack];
}

// By hand, since GPUs before the A100 have no instruction for it. Ties go to the even neighbour.
__device__ unsigned round_to_bf16(float value) {
    unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Puts a bucket's gradients in `compressed`, as bf16, or in `wide` if that is null.
// If a step has several batches, `earlier` keeps their sum until the last.
extern "C" __global__ void collect_gradients(Floats *wide, const Pack *narrow_gradients, const unsigned char *is_narrow,
                                             Floats *earlier, Shorts *compressed, const Step *step, unsigned ends_step,
                                             unsigned packs) {
    unsigned pack = thread_number();
    if (pack >= packs) return;
    Floats sum = gradient_at(wide, narrow_gradients, is_narrow, pack);
    if (earlier && step->number > 0) {
        Floats kept = earlier[pack];
        EACH_LANE sum.at[lane] += kept.at[lane];
        earlier[pack] = ends_step ? Floats{} : sum;
    }
    if (!ends_step) return;
    Shorts rounded = {};
    EACH_LANE rounded.set(lane, round_to_bf16(sum.at[lane]));
    if (compressed) compressed[pack] = rounded;
    else wide[pack] = sum;
}

extern "C" __global__ void decompress_gradients(const Shorts *compressed, Floats *wide, unsigned packs) {
    if (thread_number() >= packs) return;
    Shorts rounded = compressed[thread_number()];
    Floats values;
    EACH_LANE values.at[lane] = __uint_as_float(rounded.get(lane) << 16);
    wide[thread_number()] = values;
}
