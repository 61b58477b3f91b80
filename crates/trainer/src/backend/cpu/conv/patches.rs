//! The plain tiling, for any window: a tile is one output, and its values are the patch under it.

use std::array::from_fn;

use pulp::Simd;

use super::matrices::{add_to, load, store};
use super::tiling::{Block, GROUP, Geometry, Line, Side, Square, Tiling};
use crate::backend::cpu::isa::{prefetch, with_simd};

pub struct Patches {
    g: Geometry,
    /// For each side, and each group of a patch's values.
    runs: [Vec<Vec<Run>>; 2],
}

/// The values of a group that come from one row of the patch, and so lie side by side in the image.
struct Run {
    down: usize,
    /// Where lane 0 would be, from the start of the image's row, in the first patch. It may wrap below zero.
    start: usize,
    /// For each patch of a row, the lanes that are in this run and inside the image.
    masks: Vec<Mask>,
}

/// All of a lane's bits are set, or none.
#[repr(align(64))]
struct Mask(Line);

fn runs(g: &Geometry, side: Side) -> Vec<Vec<Run>> {
    let (shape, window) = g.side(side);
    let row = window.kernel * shape.channels;
    let margin = window.padding * shape.channels;
    let run = |first: usize, down: usize| {
        let masks = (0..g.output.width).map(|patch| {
            let is_inside = |lane: usize| {
                let x = patch * window.stride * shape.channels + (first + lane) % row;
                (first + lane) / row == down
                    && x.wrapping_sub(margin) < shape.width * shape.channels
            };
            Mask(from_fn(|lane| f32::from_bits(u32::MAX * u32::from(is_inside(lane)))))
        });
        Run { down, start: first.wrapping_sub(down * row + margin), masks: masks.collect() }
    };
    let groups = (0..window.kernel * row).step_by(GROUP).map(|first| {
        let rows = first / row..window.kernel.min((first + GROUP).div_ceil(row));
        rows.map(|down| run(first, down)).collect()
    });
    groups.collect()
}

impl Mask {
    /// Its lanes of one part of a line, and zeros.
    #[inline(always)]
    fn of<S: Simd>(&self, simd: S, line: &Line, part: usize) -> S::f32s {
        simd.and_f32s(load::<S>(&self.0, part), load::<S>(line, part))
    }

    /// Its lanes and their places. This serves the two ends of a buffer, where a whole line does not fit.
    fn places(&self, at: usize) -> impl Iterator<Item = (usize, usize)> {
        (0..GROUP)
            .filter(|&lane| self.0[lane].to_bits() != 0)
            .map(move |lane| (lane, at.wrapping_add(lane)))
    }
}

impl Patches {
    pub fn new(g: Geometry) -> Self {
        Self { g, runs: [Side::Input, Side::Output].map(|side| runs(&g, side)) }
    }

    /// For a row of patches: where the run is in the first, and how far it moves with each.
    #[inline(always)]
    fn place(&self, side: Side, run: &Run, row: usize) -> Option<(usize, usize)> {
        let (shape, window) = self.g.side(side);
        let y = (row * window.stride + run.down).wrapping_sub(window.padding);
        let first = || run.start.wrapping_add(y * shape.width * shape.channels);
        (y < shape.height).then(|| (first(), window.stride * shape.channels))
    }
}

impl Tiling for Patches {
    fn tile_side(&self) -> usize {
        1
    }

    fn points(&self) -> usize {
        1
    }

    fn taps(&self) -> usize {
        1
    }

    fn spread(&self, side: Side, images: &[f32], block: &Block, group: usize, lines: &mut [Line]) {
        with_simd!(self.g.isa, |simd: S| {
            let size = self.g.side(side).0.size();
            let runs = &self.runs[side as usize][group];
            let mut rows = lines.chunks_mut(block.across);
            let mut spare = Line::default();
            for image in 0..block.images {
                for (row, lines) in block.rows.clone().zip(&mut rows) {
                    let mut is_stale = true;
                    for run in runs {
                        let Some((first, step)) = self.place(side, run, row) else { continue };
                        let mut at = first.wrapping_add(image * size);
                        prefetch(images, at.wrapping_add(2 * GROUP));
                        for (line, mask) in lines.iter_mut().zip(&run.masks) {
                            let values = images.get(at..).and_then(<[_]>::first_chunk);
                            let values = values.unwrap_or_else(|| {
                                mask.places(at).for_each(|(lane, at)| spare[lane] = images[at]);
                                &spare
                            });
                            for part in 0..GROUP / S::F32_LANES {
                                match mask.of(simd, values, part) {
                                    new if is_stale => store::<S>(new, line, part),
                                    new => add_to(simd, new, line, part),
                                }
                            }
                            at = at.wrapping_add(step);
                        }
                        is_stale = false;
                    }
                    if is_stale {
                        lines.fill(Line::default());
                    }
                }
            }
        })
    }

    fn collect(&self, side: Side, lines: &[Line], block: &Block, image: &mut [f32]) {
        with_simd!(self.g.isa, |simd: S| {
            for (index, row) in block.rows.clone().enumerate() {
                // The last group's line may spill into later pixels of the output, so it goes first.
                for (group, runs) in self.runs[side as usize].iter().enumerate().rev() {
                    let lines = &lines[group * block.group_stride + index * block.across..];
                    for run in runs {
                        let Some((mut at, step)) = self.place(side, run, row) else { continue };
                        for (line, mask) in lines.iter().zip(&run.masks) {
                            match (image.get_mut(at..).and_then(<[_]>::first_chunk_mut), side) {
                                (Some(values), Side::Output) => *values = *line,
                                (Some(values), Side::Input) => {
                                    for part in 0..GROUP / S::F32_LANES {
                                        add_to(simd, mask.of(simd, line, part), values, part);
                                    }
                                }
                                (None, Side::Output) => {
                                    mask.places(at).for_each(|(lane, at)| image[at] = line[lane])
                                }
                                (None, Side::Input) => {
                                    mask.places(at).for_each(|(lane, at)| image[at] += line[lane])
                                }
                            }
                            at = at.wrapping_add(step);
                        }
                    }
                }
            }
        })
    }

    fn spread_filters(&self, taps: &[Square], lines: &mut [Line], _: usize) {
        lines[..GROUP].copy_from_slice(&taps[0]);
    }

    fn collect_filters(&self, lines: &[Line], _: usize, taps: &mut [Square]) {
        taps[0].copy_from_slice(&lines[..GROUP]);
    }
}
