//! The two matrix products at each point of a block, for one or two groups of columns.
#![allow(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]

use pulp::{Simd, WithSimd};

use super::{GROUP, Line, Strides};
use crate::train::backend::cpu::isa::multiply_add;

/// A multiple of the rows that any processor takes at once.
pub const ROWS: usize = 8;

#[inline(always)]
pub fn load<S: Simd>(line: &Line, part: usize) -> S::f32s {
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&line[part * S::F32_LANES..][..S::F32_LANES]))
}

#[inline(always)]
pub fn store<S: Simd>(vector: S::f32s, line: &mut Line, part: usize) {
    line[part * S::F32_LANES..][..S::F32_LANES].copy_from_slice(bytemuck::cast_slice(&[vector]));
}

/// A product that takes `R` rows by `G` groups of `V` vectors at once.
trait PointProduct {
    fn groups(&self) -> usize;
    fn run<S: Simd, const R: usize, const G: usize, const V: usize>(
        &mut self,
        simd: S,
        group: usize,
    );
}

#[inline(always)]
fn run<S: Simd>(simd: S, mut product: impl PointProduct) {
    if (S::F32_LANES, product.groups()) == (16, 2) {
        return product.run::<S, 8, 2, 1>(simd, 0);
    }
    for group in 0..product.groups() {
        match S::F32_LANES {
            16 => product.run::<S, 8, 1, 1>(simd, group),
            8 => product.run::<S, 4, 1, 2>(simd, group),
            _ if cfg!(target_arch = "aarch64") => product.run::<S, 4, 1, 4>(simd, group),
            _ => product.run::<S, 2, 1, 4>(simd, group),
        }
    }
}

#[inline(always)]
fn add_products<S: Simd, const R: usize, const G: usize, const V: usize>(
    simd: S,
    sums: &mut [[[S::f32s; V]; G]; R],
    left: impl Fn(usize) -> f32,
    right: impl Fn(usize) -> Line,
) {
    let mut vectors = [[simd.splat_f32s(0.0); V]; G];
    for g in 0..G {
        let line = right(g);
        for v in 0..V {
            vectors[g][v] = load::<S>(&line, v);
        }
    }
    for r in 0..R {
        let value = simd.splat_f32s(left(r));
        for g in 0..G {
            for v in 0..V {
                sums[r][g][v] = multiply_add(simd, value, vectors[g][v], sums[r][g][v]);
            }
        }
    }
}

/// Sums over channels. `left` and `out` are blocks, and `right` is `[group][point][channel]`. Tiles
/// past the last hold stale values, whose products nothing reads.
pub struct Inner<'a> {
    pub left: &'a [Line],
    pub right: &'a [Line],
    pub out: &'a mut [Line],
    pub strides: Strides,
    pub points: usize,
    pub tiles: usize,
}

impl PointProduct for Inner<'_> {
    #[inline(always)]
    fn groups(&self) -> usize {
        self.out.len() / self.strides.group
    }

    #[inline(always)]
    fn run<S: Simd, const R: usize, const G: usize, const V: usize>(
        &mut self,
        simd: S,
        group: usize,
    ) {
        let Self { left, right, strides, points, tiles, .. } = *self;
        let (depth, (squares, _)) = (left.len() / strides.group, right.as_chunks::<GROUP>());
        for point in 0..points {
            let mut panels = [squares; G];
            for g in 0..G {
                panels[g] = &squares[((group + g) * points + point) * depth..][..depth];
            }
            for tile in (0..tiles).step_by(R) {
                let at = point * strides.point + tile;
                let mut sums = [[[simd.splat_f32s(0.0); V]; G]; R];
                for step in 0..depth {
                    let rows = &left[step * strides.group + at..][..R];
                    for k in 0..GROUP {
                        add_products(simd, &mut sums, |r| rows[r][k], |g| panels[g][step][k]);
                    }
                }
                for g in 0..G {
                    let out = &mut self.out[(group + g) * strides.group + at..][..R];
                    for r in 0..R {
                        for v in 0..V {
                            store::<S>(sums[r][g][v], &mut out[r], v);
                        }
                    }
                }
            }
        }
    }
}

/// Sums over tiles. `left` and `right` are blocks, and `out` is `[group][point][channel of left]`.
pub struct Outer<'a> {
    pub left: &'a [Line],
    pub right: &'a [Line],
    pub out: &'a mut [Line],
    pub strides: Strides,
    pub points: usize,
    pub tiles: usize,
    /// Otherwise the sums go on from what `out` holds.
    pub is_first: bool,
}

impl PointProduct for Outer<'_> {
    #[inline(always)]
    fn groups(&self) -> usize {
        self.right.len() / self.strides.group
    }

    #[inline(always)]
    fn run<S: Simd, const R: usize, const G: usize, const V: usize>(
        &mut self,
        simd: S,
        group: usize,
    ) {
        let Self { left, right, strides, points, tiles, is_first, .. } = *self;
        let channels = left.len() / strides.group * GROUP;
        for point in 0..points {
            let at = |group: usize| group * strides.group + point * strides.point;
            let mut panels = [right; G];
            for g in 0..G {
                panels[g] = &right[at(group + g)..][..tiles];
            }
            for channel in (0..channels).step_by(R) {
                let (rows, first) =
                    (&left[at(channel / GROUP)..][..tiles], channel / R % (GROUP / R) * R);
                let start = |g: usize| ((group + g) * points + point) * channels + channel;
                let mut sums = [[[simd.splat_f32s(0.0); V]; G]; R];
                if !is_first {
                    for g in 0..G {
                        let out = &self.out[start(g)..][..R];
                        for r in 0..R {
                            for v in 0..V {
                                sums[r][g][v] = load::<S>(&out[r], v);
                            }
                        }
                    }
                }
                for tile in 0..tiles {
                    add_products(simd, &mut sums, |r| rows[tile][first + r], |g| panels[g][tile]);
                }
                for g in 0..G {
                    let out = &mut self.out[start(g)..][..R];
                    for r in 0..R {
                        for v in 0..V {
                            store::<S>(sums[r][g][v], &mut out[r], v);
                        }
                    }
                }
            }
        }
    }
}

impl WithSimd for Inner<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        run(simd, self)
    }
}

impl WithSimd for Outer<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        run(simd, self)
    }
}
