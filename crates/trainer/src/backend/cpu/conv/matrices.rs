//! The two matrix products at each point of a block, which do nearly all the arithmetic.
#![allow(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]

use pulp::Simd;

use super::tiling::{Block, GROUP, Line};
use crate::backend::cpu::isa::{Isa, multiply_add, with_simd};

/// No processor takes more rows at once, so a block has this many to spare.
pub const MAX_ROWS: usize = 8;
/// A panel of filters is `[group][point][depth]` lines. One point's stay in the first-level cache.
pub const PANEL_DEPTH: usize = 8 * GROUP;
/// The extra line spreads the points over the cache's sets.
pub const PANEL_STRIDE: usize = PANEL_DEPTH + 1;

/// The narrowest vectors cut a line into this many parts.
const MAX_PARTS: usize = 4;

/// The groups of columns that the registers hold.
pub fn span(isa: Isa) -> usize {
    if isa.lanes() == GROUP { 2 } else { 1 }
}

#[inline(always)]
pub fn load<S: Simd>(line: &Line, part: usize) -> S::f32s {
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&line[part * S::F32_LANES..][..S::F32_LANES]))
}

#[inline(always)]
pub fn store<S: Simd>(vector: S::f32s, line: &mut Line, part: usize) {
    line[part * S::F32_LANES..][..S::F32_LANES].copy_from_slice(bytemuck::cast_slice(&[vector]));
}

#[inline(always)]
pub fn add_to<S: Simd>(simd: S, vector: S::f32s, line: &mut Line, part: usize) {
    store::<S>(simd.add_f32s(load::<S>(line, part), vector), line, part);
}

/// What the registers hold of a product: `R` rows by `G` groups.
pub struct Sums<S: Simd, const R: usize, const G: usize>(S, [[[S::f32s; MAX_PARTS]; G]; R]);

impl<S: Simd, const R: usize, const G: usize> Sums<S, R, G> {
    #[inline(always)]
    pub fn zeros(simd: S) -> Self {
        Self(simd, [[[simd.splat_f32s(0.0); MAX_PARTS]; G]; R])
    }

    #[inline(always)]
    pub fn load(&mut self, lines: &[Line], group_stride: usize) {
        for g in 0..G {
            let lines = &lines[g * group_stride..][..R];
            for r in 0..R {
                for v in 0..GROUP / S::F32_LANES {
                    self.1[r][g][v] = load::<S>(&lines[r], v);
                }
            }
        }
    }

    #[inline(always)]
    pub fn add<'a>(&mut self, left: impl Fn(usize) -> f32, right: impl Fn(usize) -> &'a Line) {
        let Self(simd, sums) = self;
        for r in 0..R {
            let value = simd.splat_f32s(left(r));
            for g in 0..G {
                for v in 0..GROUP / S::F32_LANES {
                    sums[r][g][v] =
                        multiply_add(*simd, value, load::<S>(right(g), v), sums[r][g][v]);
                }
            }
        }
    }

    #[inline(always)]
    pub fn store(self, lines: &mut [Line], group_stride: usize) {
        for g in 0..G {
            let lines = &mut lines[g * group_stride..][..R];
            for r in 0..R {
                for v in 0..GROUP / S::F32_LANES {
                    store::<S>(self.1[r][g][v], &mut lines[r], v);
                }
            }
        }
    }
}

pub trait Product {
    /// Points, groups of columns, and rows.
    fn extent(&self) -> [usize; 3];

    /// Computes the part that starts at a point, a group of columns and a row.
    fn part<S: Simd, const R: usize, const G: usize>(
        &mut self,
        sums: Sums<S, R, G>,
        at: [usize; 3],
    );
}

/// Keeps as many sums at once as leave registers for one row of the right side, and a broadcast.
pub fn compute(isa: Isa, mut product: impl Product) {
    let [points, groups, rows] = product.extent();
    with_simd!(isa, |simd: S| {
        for point in 0..points {
            let mut group = 0;
            while group < groups {
                let mut row = 0;
                let is_pair = S::F32_LANES == GROUP && group + 1 < groups;
                while row < rows {
                    macro_rules! part {
                        ($rows:literal, $groups:literal) => {{
                            let sums = Sums::<S, $rows, $groups>::zeros(simd);
                            product.part(sums, [point, group, row]);
                            $rows
                        }};
                    }
                    row += match S::F32_LANES {
                        16 if is_pair => part!(8, 2),
                        16 => part!(8, 1),
                        8 if rows - row > 4 => part!(6, 1),
                        8 => part!(4, 1),
                        _ if cfg!(target_arch = "aarch64") => part!(4, 1),
                        _ => part!(2, 1),
                    };
                }
                group += 1 + usize::from(is_pair);
            }
        }
    })
}

/// Sums over `depth` values. `left` and `out` are blocks, and `right` is a panel. Tiles past the last
/// hold stale values, whose products nothing reads.
pub struct Inner<'a> {
    pub block: &'a Block,
    pub points: usize,
    pub left: &'a [Line],
    pub right: &'a [Line],
    pub depth: usize,
    pub out: &'a mut [Line],
    /// Otherwise the sums go on from what `out` holds.
    pub is_first: bool,
}

impl Product for Inner<'_> {
    fn extent(&self) -> [usize; 3] {
        [self.points, self.out.len() / self.block.group_stride, self.block.tiles()]
    }

    #[inline(always)]
    fn part<S: Simd, const R: usize, const G: usize>(
        &mut self,
        mut sums: Sums<S, R, G>,
        [point, group, tile]: [usize; 3],
    ) {
        let Self { block: &Block { point_stride, group_stride, .. }, points, depth, .. } = *self;
        let at = point * point_stride + tile;
        let out = &mut self.out[group * group_stride + at..];
        if !self.is_first {
            sums.load(out, group_stride);
        }
        for step in 0..depth.div_ceil(GROUP) {
            let rows = &self.left[step * group_stride + at..][..R];
            let mut right = [rows; G];
            for g in 0..G {
                let first = ((group + g) * points + point) * PANEL_STRIDE + step * GROUP;
                right[g] = &self.right[first..][..GROUP];
            }
            for k in 0..GROUP.min(depth - step * GROUP) {
                sums.add(|r| rows[r][k], |g| &right[g][k]);
            }
        }
        sums.store(out, group_stride);
    }
}

/// Sums over tiles. `left` is one group of a block and `right` is several. `out` is a panel, with a square
/// for each of those.
pub struct Outer<'a> {
    pub block: &'a Block,
    pub points: usize,
    pub left: &'a [Line],
    pub right: &'a [Line],
    pub out: &'a mut [Line],
}

impl Product for Outer<'_> {
    fn extent(&self) -> [usize; 3] {
        [self.points, self.right.len() / self.block.group_stride, GROUP]
    }

    #[inline(always)]
    fn part<S: Simd, const R: usize, const G: usize>(
        &mut self,
        mut sums: Sums<S, R, G>,
        [point, group, first]: [usize; 3],
    ) {
        let at = point * self.block.point_stride;
        let tiles = self.block.tiles();
        let left = &self.left[at..][..tiles];
        let mut right = [left; G];
        for g in 0..G {
            right[g] = &self.right[(group + g) * self.block.group_stride + at..][..tiles];
        }
        assert!(first <= GROUP - R);
        for tile in 0..tiles {
            sums.add(|r| left[tile][first + r], |g| &right[g][tile]);
        }
        sums.store(&mut self.out[point * PANEL_STRIDE + group * GROUP + first..], GROUP);
    }
}
