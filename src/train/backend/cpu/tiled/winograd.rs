//! Winograd's F(MxM, 3x3): a tile of M x M outputs takes N x N multiplications for each pair of
//! channels, where N is M + 2. For M = 4 that is a quarter of the plain number.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::matrices::{load, store};
use super::transform::{FILTER, INPUT, OUTPUT, Transform};
use super::{GROUP, Line, Side, Square, Strides, TileGeometry, TilingMethod};
use crate::train::model::Shape;

/// The cheapest tiling of this kind, if any beats the plain one.
pub fn choose(g: TileGeometry) -> Option<Box<dyn TilingMethod>> {
    let tilings: [Box<dyn TilingMethod>; 2] =
        [Box::new(TiledWinograd::<3, 5>(g)), Box::new(TiledWinograd::<4, 6>(g))];
    let applies =
        (g.window.kernel, g.window.stride) == (3, 1) && g.input.channels.is_multiple_of(GROUP);
    let cheapest = tilings.into_iter().min_by_key(|tiling| tiling.tiles() * tiling.points());
    cheapest.filter(|tiling| applies && tiling.tiles() * tiling.points() < 6 * g.output.pixels())
}

struct TiledWinograd<const M: usize, const N: usize>(TileGeometry);

/// The squares under some tiles of an image.
struct Squares {
    shape: Shape,
    tiles: Range<usize>,
    across: usize,
    padding: usize,
}

impl Squares {
    /// For each row and each column, how far along the image's lines it is. Outside the image, that
    /// is further than any image goes.
    #[inline(always)]
    fn offsets<const SIDE: usize, const N: usize>(&self, tile: usize) -> [[usize; SIDE]; 2] {
        let Shape { height, width, channels } = self.shape;
        let mut offsets = [[0; SIDE]; 2];
        for (axis, (corner, extent, stride)) in
            [(tile / self.across, height, width), (tile % self.across, width, 1)]
                .into_iter()
                .enumerate()
        {
            for (step, offset) in offsets[axis].iter_mut().enumerate() {
                let at = (corner * (N - 2) + step).wrapping_sub(self.padding);
                *offset =
                    if at < extent { at * stride * (channels / GROUP) } else { usize::MAX / 4 };
            }
        }
        offsets
    }
}

struct Spread<'a, T> {
    transform: T,
    squares: Squares,
    /// From the group's first line.
    image: &'a [Line],
    lines: &'a mut [Line],
    stride: usize,
}

impl<const WHICH: usize, const SIDE: usize, const N: usize> WithSimd
    for Spread<'_, Transform<WHICH, SIDE, N>>
{
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { transform, squares, image, lines, stride } = self;
        for (slot, tile) in squares.tiles.clone().enumerate() {
            let [rows, columns] = squares.offsets::<SIDE, N>(tile);
            transform.square::<S, false>(
                simd,
                #[inline(always)]
                |y, x, part| {
                    load::<S>(image.get(rows[y] + columns[x]).unwrap_or(&[0.0; GROUP]), part)
                },
                #[inline(always)]
                |y, x, part, value| {
                    store::<S>(value, &mut lines[(y * N + x) * stride + slot], part)
                },
            );
        }
    }
}

struct Collect<'a, T> {
    transform: T,
    squares: Squares,
    lines: &'a [Line],
    strides: Strides,
    image: &'a mut [Line],
}

impl<const WHICH: usize, const SIDE: usize, const N: usize> WithSimd
    for Collect<'_, Transform<WHICH, SIDE, N>>
{
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { transform, squares, lines, strides, image } = self;
        for (slot, tile) in squares.tiles.clone().enumerate() {
            let [rows, columns] = squares.offsets::<SIDE, N>(tile);
            for group in 0..squares.shape.channels / GROUP {
                let (lines, image) = (&lines[group * strides.group + slot..], &mut image[group..]);
                transform.square::<S, true>(
                    simd,
                    #[inline(always)]
                    |y, x, part| load::<S>(&lines[(y * N + x) * strides.point], part),
                    #[inline(always)]
                    |y, x, part, value| match image.get_mut(rows[y] + columns[x]) {
                        Some(line) if WHICH == OUTPUT => store::<S>(value, line, part),
                        Some(line) => {
                            store::<S>(simd.add_f32s(load::<S>(line, part), value), line, part)
                        }
                        None => {}
                    },
                );
            }
        }
    }
}

/// From taps to points, or back. Each side is lines, and how far apart its taps or points are.
struct FilterTransform<'a, const N: usize, const BACK: bool> {
    from: (&'a [Line], usize),
    to: (&'a mut [Line], usize),
}

impl<const N: usize, const BACK: bool> WithSimd for FilterTransform<'_, N, BACK> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { from: (from, from_stride), to: (to, to_stride) } = self;
        let (from_side, to_side) = if BACK { (N, 3) } else { (3, N) };
        for line in 0..GROUP {
            Transform::<FILTER, 3, N>.square::<S, BACK>(
                simd,
                #[inline(always)]
                |y, x, part| load::<S>(&from[(y * from_side + x) * from_stride + line], part),
                #[inline(always)]
                |y, x, part, value| {
                    store::<S>(value, &mut to[(y * to_side + x) * to_stride + line], part)
                },
            );
        }
    }
}

impl<const M: usize, const N: usize> TiledWinograd<M, N> {
    fn squares(&self, side: Side, tiles: Range<usize>) -> Squares {
        let TileGeometry { input, output, window, .. } = self.0;
        let (shape, padding) =
            if let Side::Input = side { (input, window.padding) } else { (output, 0) };
        Squares { shape, tiles, across: output.width.div_ceil(M), padding }
    }
}

impl<const M: usize, const N: usize> TilingMethod for TiledWinograd<M, N> {
    fn tiles(&self) -> usize {
        self.0.output.height.div_ceil(M) * self.0.output.width.div_ceil(M)
    }

    fn points(&self) -> usize {
        N * N
    }

    fn depth(&self) -> usize {
        self.0.input.channels / GROUP
    }

    fn spread(
        &self,
        side: Side,
        image: &[f32],
        tiles: Range<usize>,
        group: usize,
        lines: &mut [Line],
        strides: Strides,
    ) {
        let (isa, squares) = (self.0.isa, self.squares(side, tiles));
        let (image, stride) = (&image.as_chunks().0[group..], strides.point);
        match side {
            Side::Input => isa.dispatch(Spread {
                transform: Transform::<INPUT, N, N>,
                squares,
                image,
                lines,
                stride,
            }),
            Side::Output => isa.dispatch(Spread {
                transform: Transform::<OUTPUT, M, N>,
                squares,
                image,
                lines,
                stride,
            }),
        }
    }

    fn collect(
        &self,
        side: Side,
        lines: &[Line],
        strides: Strides,
        tiles: Range<usize>,
        image: &mut [f32],
    ) {
        let (isa, squares, image) =
            (self.0.isa, self.squares(side, tiles), image.as_chunks_mut().0);
        match side {
            Side::Input => isa.dispatch(Collect {
                transform: Transform::<INPUT, N, N>,
                squares,
                lines,
                strides,
                image,
            }),
            Side::Output => isa.dispatch(Collect {
                transform: Transform::<OUTPUT, M, N>,
                squares,
                lines,
                strides,
                image,
            }),
        }
    }

    fn taps(&self) -> usize {
        9
    }

    fn spread_filters(&self, taps: &[Square], lines: &mut [Line], stride: usize) {
        self.0.isa.dispatch(FilterTransform::<N, false> {
            from: (taps.as_flattened(), GROUP),
            to: (lines, stride),
        })
    }

    fn collect_filters(&self, lines: &[Line], stride: usize, taps: &mut [Square]) {
        self.0.isa.dispatch(FilterTransform::<N, true> {
            from: (lines, stride),
            to: (taps.as_flattened_mut(), GROUP),
        })
    }
}
