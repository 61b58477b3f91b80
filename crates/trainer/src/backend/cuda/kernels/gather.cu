// Turns a batch's bytes into the model's input, and puts its description where the other kernels look.

struct Images {
    unsigned height, width, colours;
    unsigned is_float;
    // Otherwise they are just this batch, in order.
    unsigned is_whole_split;
    unsigned is_augmented;
};

struct Colour {
    float scale, offset, mean;
};

__device__ float stored_value(const unsigned char *pixels, Images images, u64 at) {
    return images.is_float ? ((const float *)pixels)[at] : pixels[at];
}

// The twin of `disturb` in augment.rs. `first` is where the image starts.
__device__ float augmented_value(const unsigned char *pixels, Images images, u64 first, unsigned element, Draws draws, float mean) {
    unsigned down = element / images.colours / images.width, across = element / images.colours % images.width;
    if (down >= draws.hole_top && down < draws.hole_bottom && across >= draws.hole_left && across < draws.hole_right) return mean;
    down += draws.shift_down;
    across = (draws.is_flipped ? images.width - 1 - across : across) + draws.shift_across;
    if (down >= images.height || across >= images.width) return 0;
    return stored_value(pixels, images, first + (down * images.width + across) * images.colours + element % images.colours);
}

// `words` are a step, its samples and their targets.
extern "C" __global__ void gather(const Step *new_step, const unsigned char *pixels, const Colour *colours, unsigned *words,
                                  Pack *x, Extent extent, Images images, unsigned word_count, unsigned packs) {
    unsigned pack = thread_number();
    if (pack >= packs) return;
    for (unsigned word = pack; word < word_count; word += packs) words[word] = ((const unsigned *)new_step)[word];

    Spot spot(pack, extent);
    Floats values = {};
    if (spot.row < new_step->samples) {
        const Sample &sample = ((const Sample *)(new_step + 1))[spot.row];
        u64 first = u64(images.is_whole_split ? sample.index : spot.row) * extent.pixels * extent.channels;
        EACH_LANE if (spot.first_channel + lane < extent.channels) {
            unsigned element = spot.first_element + lane;
            Colour colour = colours[element % images.colours];
            float value = images.is_augmented ? augmented_value(pixels, images, first, element, sample.draws, colour.mean)
                                              : stored_value(pixels, images, first + element);
            values.at[lane] = value * colour.scale + colour.offset;
        }
    }
    x[pack] = narrow(values);
}
