// Where the two branches of a residual block meet: the sum on the way forward, and on the way back the two
// gradients of the block's input.

extern "C" __global__ void add(const Pack *first, const Pack *second, Pack *sum, unsigned relu, unsigned packs) {
    unsigned pack = thread_number();
    if (pack >= packs) return;
    Floats values = widen(first[pack]), more = widen(second[pack]);
    EACH_LANE {
        values.at[lane] += more.at[lane];
        if (relu && values.at[lane] < 0) values.at[lane] = 0;
    }
    sum[pack] = narrow(values);
}

// Of a gradient in two parts. The second has only every `stride`th row and column: the rest would be zeros.
struct Parts {
    unsigned height, width, packs_per_pixel, stride;
};

// `second` may be null.
__device__ Floats sum_of_parts(const Pack *first, const Pack *second, Parts p, unsigned pixel, unsigned channel) {
    Floats sum = widen(first[pixel * p.packs_per_pixel + channel]);
    if (!second) return sum;
    if (p.stride > 1) {
        unsigned across = pixel % p.width, down = pixel / p.width % p.height, row = pixel / p.width / p.height;
        if (across % p.stride || down % p.stride) return sum;
        unsigned height = (p.height - 1) / p.stride + 1, width = (p.width - 1) / p.stride + 1;
        pixel = (row * height + down / p.stride) * width + across / p.stride;
    }
    Floats more = widen(second[pixel * p.packs_per_pixel + channel]);
    EACH_LANE sum.at[lane] += more.at[lane];
    return sum;
}

extern "C" __global__ void join_parts(Pack *first, const Pack *second, Parts p, unsigned packs) {
    unsigned pack = thread_number();
    if (pack < packs) first[pack] = narrow(sum_of_parts(first, second, p, pack / p.packs_per_pixel, pack % p.packs_per_pixel));
}
