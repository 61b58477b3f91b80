//! The plain tiling, for any window: a tile is one output, and its values are the patch under it.

use std::ops::Range;

use super::{GROUP, Line, Side, Square, Strides, TileGeometry, TilingMethod};
use crate::train::backend::cpu::isa::vectorised;
use crate::train::backend::cpu::pointwise::add;

pub struct Patches {
    g: TileGeometry,
    /// For each group of a patch's values.
    runs: Vec<Vec<PatchRun>>,
}

/// Values of a group that lie side by side in the image.
#[derive(Clone, Copy)]
struct PatchRun {
    lane: usize,
    length: usize,
    /// From the patch's corner: in rows, and in values.
    down: usize,
    across: usize,
}

impl Patches {
    pub fn new(g: TileGeometry) -> Self {
        let row = g.window.kernel * g.input.channels;
        let size = g.window.kernel * row;
        let runs = (0..size).step_by(GROUP).map(|first| {
            let end = size.min(first + GROUP);
            let rows = (first / row..end.div_ceil(row)).map(|down| {
                let start = first.max(down * row);
                let length = end.min((down + 1) * row) - start;
                PatchRun { lane: start - first, length, down, across: start - down * row }
            });
            rows.collect()
        });
        Self { g, runs: runs.collect() }
    }

    /// For each tile, the lanes of `run` that are inside the image, and where they start in it.
    #[inline(always)]
    fn walk(
        &self,
        run: PatchRun,
        tiles: Range<usize>,
        mut task: impl FnMut(usize, Range<usize>, usize),
    ) {
        let TileGeometry { input, output, window, .. } = self.g;
        let (row, margin) = (input.width * input.channels, window.padding * input.channels);
        for down in tiles.start / output.width..tiles.end.div_ceil(output.width) {
            let y = (down * window.stride + run.down).wrapping_sub(window.padding);
            if y >= input.height {
                continue;
            }
            let first = down * output.width;
            for tile in tiles.start.max(first)..tiles.end.min(first + output.width) {
                let x = (tile - first) * window.stride * input.channels + run.across;
                let (start, end) = (x.max(margin), (x + run.length).min(margin + row));
                if start < end {
                    let lanes = run.lane + start - x..run.lane + end - x;
                    task(tile - tiles.start, lanes, y * row + start - margin);
                }
            }
        }
    }
}

impl TilingMethod for Patches {
    fn tiles(&self) -> usize {
        self.g.output.pixels()
    }

    fn points(&self) -> usize {
        1
    }

    fn depth(&self) -> usize {
        self.runs.len()
    }

    fn spread(
        &self,
        side: Side,
        image: &[f32],
        tiles: Range<usize>,
        group: usize,
        lines: &mut [Line],
        _: Strides,
    ) {
        let (lines, width) = (&mut lines[..tiles.len()], self.g.output.channels / GROUP);
        vectorised!(self.g.isa, {
            if let Side::Output = side {
                let pixels =
                    image.as_chunks().0[tiles.start * width + group..].iter().step_by(width);
                return lines.iter_mut().zip(pixels).for_each(|(line, pixel)| *line = *pixel);
            }
            lines.fill(Line::default());
            for &run in &self.runs[group] {
                self.walk(
                    run,
                    tiles.clone(),
                    #[inline(always)]
                    |slot, lanes, at| {
                        // A whole line that starts before the run, and a choice by lane, beat a short copy.
                        match image
                            .get(at.wrapping_sub(lanes.start)..)
                            .and_then(<[_]>::first_chunk::<GROUP>)
                        {
                            Some(values) => {
                                let (start, length) = (lanes.start as u32, lanes.len() as u32);
                                let (old, new) = (lines[slot], *values);
                                lines[slot] = std::array::from_fn(|lane| {
                                    if (lane as u32).wrapping_sub(start) < length {
                                        new[lane]
                                    } else {
                                        old[lane]
                                    }
                                });
                            }
                            None => lines[slot][lanes.clone()]
                                .copy_from_slice(&image[at..][..lanes.len()]),
                        }
                    },
                );
            }
        })
    }

    fn collect(
        &self,
        side: Side,
        lines: &[Line],
        strides: Strides,
        tiles: Range<usize>,
        image: &mut [f32],
    ) {
        let width = self.g.output.channels / GROUP;
        vectorised!(self.g.isa, {
            if let Side::Output = side {
                let pixels = image.as_chunks_mut().0[tiles.start * width..tiles.end * width]
                    .chunks_exact_mut(width);
                for (slot, pixel) in pixels.enumerate() {
                    (0..width).for_each(|group| pixel[group] = lines[group * strides.group + slot]);
                }
                return;
            }
            for (group, runs) in self.runs.iter().enumerate() {
                let lines = &lines[group * strides.group..];
                for &run in runs {
                    self.walk(
                        run,
                        tiles.clone(),
                        #[inline(always)]
                        |slot, lanes, at| match lanes.len() {
                            GROUP => add(&{ lines[slot] }, &mut image[at..][..GROUP]),
                            _ => add(&lines[slot][lanes], &mut image[at..]),
                        },
                    );
                }
            }
        })
    }

    fn taps(&self) -> usize {
        1
    }

    fn spread_filters(&self, taps: &[Square], lines: &mut [Line], _: usize) {
        lines[..GROUP].copy_from_slice(&taps[0]);
    }

    fn collect_filters(&self, lines: &[Line], _: usize, taps: &mut [Square]) {
        taps[0].copy_from_slice(&lines[..GROUP]);
    }
}
