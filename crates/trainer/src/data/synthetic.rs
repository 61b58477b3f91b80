//! A generated data set for trying things out: each class is a pattern of blocks, and each
//! sample is that pattern shifted and buried in noise. It does not depend on the run's seed.

use ddpl_shared::error::{Error, Result};

use super::{Array, MAX_SPLIT_BYTES, Split};
use crate::model::Shape;
use crate::random::{Purpose, Random, element_bits};

const BLOCK: usize = 4;
const SHIFTS: usize = 4;
const PATTERN_LEVELS: u32 = 64;
const NOISE_LEVELS: usize = 193;

pub fn generate(shape: Shape, classes: usize, counts: [usize; 2]) -> Result<[Split; 2]> {
    let root = Random::new(0, Purpose::Synthetic);
    let split = |stream: u64, count: usize| {
        let mut pixels = Vec::new();
        if count * shape.size() > MAX_SPLIT_BYTES
            || pixels.try_reserve_exact(count * shape.size()).is_err()
        {
            return Err(Error::input(format_args!(
                "{count} synthetic images of {shape} do not fit in memory: they need {} MiB",
                (count * shape.size()) >> 20
            ))
            .help("lower `data.train_samples`, `data.test_samples` or `data.shape`"));
        }
        let mut random = root.fork(stream);
        let labels: Vec<_> = (0..count).map(|_| random.below(classes) as u32).collect();
        for &label in &labels {
            draw(shape, root.fork(0).fork(label.into()).bits(), &mut random, &mut pixels);
        }
        Ok(Split::labelled(vec![Array::of_pixels(pixels, shape)], labels))
    };
    Ok([split(1, counts[0])?, split(2, counts[1])?])
}

fn draw(shape: Shape, pattern: u64, random: &mut Random, pixels: &mut Vec<u8>) {
    let (down, across) = (random.below(SHIFTS), random.below(SHIFTS));
    for y in down..down + shape.height {
        for x in across..across + shape.width {
            for channel in 0..shape.channels {
                let block = (y / BLOCK * (shape.width + 1) + x / BLOCK) * shape.channels + channel;
                pixels.push(
                    (element_bits(pattern, block as u32) % PATTERN_LEVELS) as u8
                        + random.below(NOISE_LEVELS) as u8,
                );
            }
        }
    }
}
