//! Winograd's F(MxM, 3x3): a tile of M x M outputs takes N x N multiplications for each pair of
//! channels, where N is M + 2. For M = 4 that is a quarter of the plain number.

use super::matrices::{add_to, load, store};
use super::tiling::{Block, GROUP, Geometry, Line, Side, Square, Tiling};
use super::transform::{INPUT, OUTPUT, Transform};
use crate::backend::cpu::isa::{prefetch, with_simd};
use crate::model::Shape;

/// The cheapest tiling of this kind, if any beats the plain one.
pub fn choose<const FILTER: usize>(g: Geometry) -> Option<Box<dyn Tiling>> {
    let Geometry { input, output, window, .. } = g;
    let applies = (window.kernel, window.stride) == (3, 1)
        && [input, output].iter().all(|shape| shape.channels.is_multiple_of(GROUP));
    let products = |tiling: &dyn Tiling| {
        let side = tiling.tile_side();
        output.height.div_ceil(side) * output.width.div_ceil(side) * tiling.points()
    };
    let tilings: [Box<dyn Tiling>; 2] =
        [Box::new(Winograd::<3, 5, FILTER>(g)), Box::new(Winograd::<4, 6, FILTER>(g))];
    let cheapest = tilings.into_iter().min_by_key(|tiling| products(&**tiling))?;
    (applies && products(&*cheapest) < 6 * output.pixels()).then_some(cheapest)
}

struct Winograd<const M: usize, const N: usize, const FILTER: usize>(Geometry);

/// The squares of one side under a block's tiles.
#[derive(Clone, Copy)]
struct Squares<'a, const WHICH: usize, const SIDE: usize, const N: usize> {
    g: &'a Geometry,
    block: &'a Block,
}

impl<const WHICH: usize, const SIDE: usize, const N: usize> Squares<'_, WHICH, SIDE, N> {
    #[inline(always)]
    fn shape(&self) -> Shape {
        if WHICH == INPUT { self.g.input } else { self.g.output }
    }

    /// For each row or column of a square, how far along the image's lines it is. Outside the image,
    /// that is further than any image goes.
    #[inline(always)]
    fn offsets(&self, tile: usize, extent: usize, pixels: usize) -> [usize; SIDE] {
        let padding = if WHICH == INPUT { self.g.window.padding } else { 0 };
        let mut offsets = [0; SIDE];
        let stride = pixels * self.shape().channels / GROUP;
        for (step, offset) in offsets.iter_mut().enumerate() {
            let at = (tile * (N - 2) + step).wrapping_sub(padding);
            *offset = if at < extent { at * stride } else { usize::MAX / 4 };
        }
        offsets
    }

    /// Each tile fetches its share of the pixels that the next row of tiles adds. The processor does not
    /// foresee those, and would wait for memory half of the time.
    #[inline(always)]
    fn fetch_ahead(&self, image: &[Line], down: usize, across: usize) {
        let Shape { width, channels, .. } = self.shape();
        let side = N - 2;
        let first = (down * side + SIDE) * width + across * side * side;
        for pixel in 0..side * side {
            prefetch(image, (first + pixel) * (channels / GROUP));
        }
    }

    fn spread(self, images: &[Line], group: usize, lines: &mut [Line]) {
        with_simd!(self.g.isa, |simd: S| {
            let block = self.block;
            let shape = self.shape();
            let mut slot = 0;
            let stride = block.point_stride;
            let mut transform = Transform::<WHICH, SIDE, N>::default();
            for image in images.chunks(shape.size() / GROUP).take(block.images) {
                let image = &image[group..];
                for down in block.rows.clone() {
                    let rows = self.offsets(down, shape.height, shape.width);
                    for across in 0..block.across {
                        let columns = self.offsets(across, shape.width, 1);
                        let lines = &mut lines[slot..];
                        self.fetch_ahead(image, down, across);
                        transform.square::<S, false>(
                            simd,
                            #[inline(always)]
                            |y, x, part| {
                                let line = image.get(rows[y] + columns[x]);
                                load::<S>(line.unwrap_or(&[0.0; GROUP]), part)
                            },
                            #[inline(always)]
                            |y, x, part, value| {
                                store::<S>(value, &mut lines[(y * N + x) * stride], part)
                            },
                        );
                        slot += 1;
                    }
                }
            }
        })
    }

    fn collect(self, lines: &[Line], image: &mut [Line]) {
        with_simd!(self.g.isa, |simd: S| {
            let block = self.block;
            let shape = self.shape();
            let stride = block.point_stride;
            let mut transform = Transform::<WHICH, SIDE, N>::default();
            for group in 0..shape.channels / GROUP {
                let image = &mut image[group..];
                let mut slot = group * block.group_stride;
                for down in block.rows.clone() {
                    let rows = self.offsets(down, shape.height, shape.width);
                    for across in 0..block.across {
                        let columns = self.offsets(across, shape.width, 1);
                        let lines = &lines[slot..];
                        if WHICH == OUTPUT {
                            self.fetch_ahead(image, down, across);
                        }
                        transform.square::<S, true>(
                            simd,
                            #[inline(always)]
                            |y, x, part| load::<S>(&lines[(y * N + x) * stride], part),
                            #[inline(always)]
                            |y, x, part, value| match image.get_mut(rows[y] + columns[x]) {
                                Some(line) if WHICH == OUTPUT => store::<S>(value, line, part),
                                Some(line) => add_to(simd, value, line, part),
                                None => {}
                            },
                        );
                        slot += 1;
                    }
                }
            }
        })
    }
}

impl<const M: usize, const N: usize, const FILTER: usize> Winograd<M, N, FILTER> {
    /// From taps to points, or back. Each side is lines, and how far apart its taps or points are.
    fn transform_filters<const BACK: bool>(
        &self,
        (from, from_stride): (&[Line], usize),
        (to, to_stride): (&mut [Line], usize),
    ) {
        with_simd!(self.0.isa, |simd: S| {
            let (from_side, to_side) = if BACK { (N, 3) } else { (3, N) };
            let mut transform = Transform::<FILTER, 3, N>::default();
            for line in 0..GROUP {
                transform.square::<S, BACK>(
                    simd,
                    #[inline(always)]
                    |y, x, part| load::<S>(&from[(y * from_side + x) * from_stride + line], part),
                    #[inline(always)]
                    |y, x, part, value| {
                        store::<S>(value, &mut to[(y * to_side + x) * to_stride + line], part)
                    },
                );
            }
        })
    }
}

impl<const M: usize, const N: usize, const FILTER: usize> Tiling for Winograd<M, N, FILTER> {
    fn tile_side(&self) -> usize {
        M
    }

    fn points(&self) -> usize {
        N * N
    }

    fn taps(&self) -> usize {
        9
    }

    fn spread(&self, side: Side, images: &[f32], block: &Block, group: usize, lines: &mut [Line]) {
        let g = &self.0;
        let images = images.as_chunks().0;
        match side {
            Side::Input => Squares::<INPUT, N, N> { g, block }.spread(images, group, lines),
            Side::Output => Squares::<OUTPUT, M, N> { g, block }.spread(images, group, lines),
        }
    }

    fn collect(&self, side: Side, lines: &[Line], block: &Block, image: &mut [f32]) {
        let g = &self.0;
        let image = image.as_chunks_mut().0;
        match side {
            Side::Input => Squares::<INPUT, N, N> { g, block }.collect(lines, image),
            Side::Output => Squares::<OUTPUT, M, N> { g, block }.collect(lines, image),
        }
    }

    fn spread_filters(&self, taps: &[Square], lines: &mut [Line], stride: usize) {
        self.transform_filters::<false>((taps.as_flattened(), GROUP), (lines, stride))
    }

    fn collect_filters(&self, lines: &[Line], stride: usize, taps: &mut [Square]) {
        self.transform_filters::<true>((lines, stride), (taps.as_flattened_mut(), GROUP))
    }
}
