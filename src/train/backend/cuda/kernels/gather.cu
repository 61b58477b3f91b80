// Turns a batch's bytes into the model's input, and puts its description where the other kernels
// look. `pixels` is the whole split, or just this batch in order.
extern "C" __global__ void gather(const Step *new_step, const Sample *new_samples, const unsigned char *pixels,
                                  const float2 *scale_and_offset, Step *step, Sample *samples, Pack *x,
                                  Extent extent, unsigned colours, unsigned is_whole_split, unsigned packs) {
    unsigned pack = thread_number();
    if (pack >= packs) return;
    unsigned count = new_step->samples;
    if (pack == 0) *step = *new_step;
    if (pack < count) samples[pack] = new_samples[pack];

    Spot spot(pack, extent);
    Floats values = {};
    if (spot.row < count) {
        u64 image = is_whole_split ? new_samples[spot.row].index : spot.row;
        const unsigned char *from = pixels + image * extent.pixels * extent.channels + spot.first_element;
        EACH_LANE if (spot.first_channel + lane < extent.channels) {
            float2 line = scale_and_offset[(spot.first_element + lane) % colours];
            values.at[lane] = from[lane] * line.x + line.y;
        }
    }
    x[pack] = narrow(values);
}
