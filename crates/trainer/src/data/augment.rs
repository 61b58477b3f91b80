//! Fitting an image to the model's input, and changing it at random for training.

use bytemuck::{Pod, Zeroable};
use image::imageops::{FilterType, crop_imm, resize};
use image::{ImageBuffer, Luma, Pixel, Rgb};

use super::{Dataset, Element};
use crate::config::Augment;
use crate::model::Shape;
use crate::random::Random;

/// A resized crop has torchvision's limits.
const WIDEST_RATIO: f64 = 4.0 / 3.0;
const CROP_ATTEMPTS: usize = 10;

/// Each is down, then across.
#[derive(Debug, PartialEq)]
struct Region {
    corner: [usize; 2],
    size: [usize; 2],
}

/// What chance does to one sample: crop, flip and cutout, in that order. All zeros do nothing.
/// The GPU's kernels have a twin of it. Each pair is down, then across.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Draws {
    /// From a pixel to the one that it shows. Past the edge is black.
    shift: [i32; 2],
    is_flipped: u32,
    hole_start: [u32; 2],
    hole_end: [u32; 2],
}

impl Draws {
    /// `random` is the sample's own stream.
    pub fn new(data: &Dataset, random: Random) -> Self {
        let Augment { crop_padding: padding, flip, cutout, .. } = data.augment;
        let mut random = random.fork(1);
        let shift = [(); 2].map(|()| random.below(2 * padding + 1) as i32 - padding as i32);
        // It is drawn even without `flip`, so that the later draws stay the same.
        let is_flipped = (random.below(2) == 1 && flip).into();
        let ends = [data.shape.height, data.shape.width]
            .map(|extent| random.below(extent) + cutout.div_ceil(2));
        let hole_start = ends.map(|end| end.saturating_sub(cutout) as u32);
        Self { shift, is_flipped, hole_start, hole_end: ends.map(|end| end as u32) }
    }
}

pub fn apply(data: &Dataset, stored: Shape, mut image: Vec<u8>, random: Option<Random>) -> Vec<u8> {
    let augment = data.augment;
    let shape = data.shape;
    let chosen = random.zip(augment.resized_crop);
    let region = chosen.and_then(|(random, areas)| random_region(stored, areas, random.fork(0)));
    if let Some(region) = region.or_else(|| (stored != shape).then(|| middle(stored, shape))) {
        image = match shape.channels {
            1 => scaled::<Luma<u8>>(image, stored, region, shape),
            _ => scaled::<Rgb<u8>>(image, stored, region, shape),
        };
    }
    match random {
        Some(random) if augment != Augment::default() => {
            disturb(data, &image, Draws::new(data, random))
        }
        _ => image,
    }
}

/// The largest region with the proportions of `wanted`.
fn middle(Shape { height, width, .. }: Shape, wanted: Shape) -> Region {
    let size = [
        (width * wanted.height / wanted.width).clamp(1, height),
        (height * wanted.width / wanted.height).clamp(1, width),
    ];
    Region { corner: [(height - size[0]) / 2, (width - size[1]) / 2], size }
}

fn random_region(image: Shape, [least, most]: [f64; 2], mut random: Random) -> Option<Region> {
    (0..CROP_ATTEMPTS).find_map(|_| {
        let area = image.pixels() as f64 * (least + random.fraction() * (most - least));
        let ratio = WIDEST_RATIO.powf(2.0 * random.fraction() - 1.0);
        let size =
            [area / ratio, area * ratio].map(|square| (square.sqrt().round() as usize).max(1));
        let room = [image.height.checked_sub(size[0])?, image.width.checked_sub(size[1])?];
        Some(Region { corner: room.map(|room| random.below(room + 1)), size })
    })
}

fn scaled<P: Pixel<Subpixel = u8> + 'static>(
    pixels: Vec<u8>,
    from: Shape,
    Region { corner, size }: Region,
    to: Shape,
) -> Vec<u8> {
    let image = ImageBuffer::<P, _>::from_raw(from.width as u32, from.height as u32, pixels)
        .expect("a sample has the size of its shape");
    let [top, left] = corner.map(|pixels| pixels as u32);
    let [height, width] = size.map(|pixels| pixels as u32);
    let part = crop_imm(&image, left, top, width, height);
    resize(&*part, to.width as u32, to.height as u32, FilterType::Triangle).into_raw()
}

fn disturb(data: &Dataset, image: &[u8], draws: Draws) -> Vec<u8> {
    let Shape { height, width, .. } = data.shape;
    let pixel = image.len() / data.shape.pixels();
    let [hole_rows, hole_columns] =
        [0, 1].map(|axis| draws.hole_start[axis] as usize..draws.hole_end[axis] as usize);
    let shifted = |axis: usize, at: usize, extent| {
        at.checked_add_signed(draws.shift[axis] as isize).filter(|&at| at < extent)
    };
    let means = data.means();
    let mean: Vec<u8> = match data.element {
        Element::Byte => means.map(|mean| mean as u8).collect(),
        Element::Float => means.flat_map(f32::to_le_bytes).collect(),
    };
    let mut changed = vec![0; image.len()];
    for (row, pixels) in changed.chunks_exact_mut(width * pixel).enumerate() {
        for (column, to) in pixels.chunks_exact_mut(pixel).enumerate() {
            let unflipped = if draws.is_flipped == 1 { width - 1 - column } else { column };
            let from = match shifted(0, row, height).zip(shifted(1, unflipped, width)) {
                _ if hole_rows.contains(&row) && hole_columns.contains(&column) => &mean,
                Some((y, x)) => &image[(y * width + x) * pixel..],
                None => continue,
            };
            for (to, from) in to.iter_mut().zip(from) {
                *to = *from;
            }
        }
    }
    changed
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Purpose;

    #[test]
    fn regions_lie_inside_and_have_the_area_that_was_asked_for() {
        let photo = Shape { height: 300, width: 400, channels: 3 };
        let square = Shape::row(3);
        assert_eq!(middle(photo, square), Region { corner: [0, 50], size: [300, 300] });
        for seed in 0..1000 {
            let random = Random::new(seed, Purpose::Augment);
            let Region { corner, size } = random_region(photo, [0.1, 0.5], random).unwrap();
            assert!(corner[0] + size[0] <= 300 && corner[1] + size[1] <= 400);
            assert!((11_800..60_400).contains(&(size[0] * size[1])));
            assert!((0.74..1.35).contains(&(size[0] as f64 / size[1] as f64)));
        }
    }
}
