// The masks are those of the CPU backend: these three functions are twins of those in random.rs.

__device__ u64 first_bits(u64 stream) {
    u64 z = stream + 0x9e3779b97f4a7c15ull;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ z >> 27) * 0x94d049bb133111ebull;
    return z ^ z >> 31;
}

__device__ u64 fork_stream(u64 stream, u64 label) { return first_bits(first_bits(stream) ^ label); }

__device__ unsigned element_bits(u64 key, unsigned element) {
    unsigned x = element * 0x9e3779b9u + unsigned(key);
    x = (x ^ x >> 16) * 0x85ebca6bu ^ unsigned(key >> 32);
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

// The same in both directions.
extern "C" __global__ void dropout(const Pack *from, Pack *to, const Step *step, const Sample *samples, Extent extent,
                                   unsigned layer, unsigned drop_below, float scale, unsigned packs) {
    unsigned pack = thread_number();
    if (pack >= packs) return;
    Spot spot(pack, extent);
    Floats values = widen(from[pack]);
    if (step->number > 0 && spot.row < step->samples) {
        u64 key = first_bits(fork_stream(fork_stream(step->dropout_stream, layer), samples[spot.row].index));
        EACH_LANE values.at[lane] *= element_bits(key, spot.first_element + lane) < drop_below ? 0 : scale;
    }
    to[pack] = narrow(values);
}
