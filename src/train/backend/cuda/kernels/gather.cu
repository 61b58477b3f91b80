// Turns a batch's bytes into the model's input, and puts its description where the other kernels
// look. `pixels` is the whole split, or just this batch in order. `words` are a step, its samples and
// their targets.
extern "C" __global__ void gather(const Step *new_step, const unsigned char *pixels, const float2 *scale_and_offset,
                                  unsigned *words, Pack *x, Extent extent, unsigned colours, unsigned is_float,
                                  unsigned is_whole_split, unsigned word_count, unsigned packs) {
    unsigned pack = thread_number();
    if (pack >= packs) return;
    unsigned count = new_step->samples;
    const Sample *new_samples = (const Sample *)(new_step + 1);
    for (unsigned word = pack; word < word_count; word += packs) words[word] = ((const unsigned *)new_step)[word];

    Spot spot(pack, extent);
    Floats values = {};
    if (spot.row < count) {
        u64 image = is_whole_split ? new_samples[spot.row].index : spot.row;
        u64 first = image * extent.pixels * extent.channels + spot.first_element;
        EACH_LANE if (spot.first_channel + lane < extent.channels) {
            float2 line = scale_and_offset[(spot.first_element + lane) % colours];
            values.at[lane] = (is_float ? ((const float *)pixels)[first + lane] : pixels[first + lane]) * line.x + line.y;
        }
    }
    x[pack] = narrow(values);
}
