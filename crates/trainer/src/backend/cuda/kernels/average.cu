// Average pooling. Each thread has one pack of what it writes.

struct Average {
    unsigned in_height, in_width;
    unsigned out_height, out_width;
    unsigned kernel_height, kernel_width, stride;
    unsigned packs_per_pixel;
};

extern "C" __global__ void average(const Pack *x, Pack *y, Average a, unsigned packs) {
    unsigned pack = thread_number(), channel = pack % a.packs_per_pixel, pixel = pack / a.packs_per_pixel;
    if (pack >= packs) return;
    unsigned across = pixel % a.out_width, down = pixel / a.out_width % a.out_height;
    unsigned corner = (pixel / a.out_width / a.out_height * a.in_height + down * a.stride) * a.in_width + across * a.stride;
    Floats sum = {};
    for (unsigned i = 0; i < a.kernel_height; ++i) {
        for (unsigned j = 0; j < a.kernel_width; ++j) {
            Floats values = widen(x[(corner + i * a.in_width + j) * a.packs_per_pixel + channel]);
            EACH_LANE sum.at[lane] += values.at[lane];
        }
    }
    EACH_LANE sum.at[lane] /= a.kernel_height * a.kernel_width;
    y[pack] = narrow(sum);
}

extern "C" __global__ void average_backward(const Pack *dy, Pack *dx, Average a, unsigned packs) {
    unsigned pack = thread_number(), channel = pack % a.packs_per_pixel, pixel = pack / a.packs_per_pixel;
    if (pack >= packs) return;
    unsigned across = pixel % a.in_width, down = pixel / a.in_width % a.in_height, row = pixel / a.in_width / a.in_height;
    Floats sum = {};
    for (int i = min(down / a.stride, a.out_height - 1); i >= 0 && down - i * a.stride < a.kernel_height; --i) {
        for (int j = min(across / a.stride, a.out_width - 1); j >= 0 && across - j * a.stride < a.kernel_width; --j) {
            Floats values = widen(dy[((row * a.out_height + i) * a.out_width + j) * a.packs_per_pixel + channel]);
            EACH_LANE sum.at[lane] += values.at[lane];
        }
    }
    EACH_LANE sum.at[lane] /= a.kernel_height * a.kernel_width;
    dx[pack] = narrow(sum);
}
