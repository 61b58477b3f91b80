//! The small linear maps of Winograd's method, between a square of values and its points.

use pulp::Simd;

use super::matrices::{load, store};
use super::tiling::{GROUP, Line};
use crate::backend::cpu::isa::multiply_add;

const MAX_SIDE: usize = 6;
/// `[point][position]`, padded with zeros.
type TransformMatrix = [[f32; MAX_SIDE]; MAX_SIDE];

/// Repeats a block for each value of a constant, so that the matrices' zeros are folded away.
macro_rules! unrolled {
    ($index:ident < $end:expr, $body:block) => {
        unrolled!($index, $end, $body, 0 1 2 3 4 5)
    };
    ($index:ident, $end:expr, $body:block, $($value:literal)*) => {
        $(if $value < $end {
            let $index: usize = $value;
            $body
        })*
    };
}

/// Toom and Cook's matrices for inputs, filters and outputs, at these points and infinity.
const fn matrices(points: &[f64]) -> [TransformMatrix; 3] {
    let last = points.len();
    let mut all = [[[0.0; MAX_SIDE]; MAX_SIDE]; 3];
    let mut row = 0;
    while row <= last {
        // The product of (x - point) over the other points, and its value at this one.
        let mut polynomial = [1.0, 0.0, 0.0, 0.0, 0.0, 0.0];
        let mut value = 1.0;
        let mut other = 0;
        while other < last {
            let mut power = if other == row { 0 } else { MAX_SIDE };
            while power > 0 {
                power -= 1;
                let lower = if power > 0 { polynomial[power - 1] } else { 0.0 };
                polynomial[power] = lower - points[other] * polynomial[power];
            }
            if other != row && row < last {
                value *= points[row] - points[other];
            }
            other += 1;
        }
        let mut column = 0;
        let mut power = 1.0;
        while column < MAX_SIDE {
            all[0][row][column] = polynomial[column] as f32;
            if row < last {
                (all[1][row][column], all[2][row][column]) = ((power / value) as f32, power as f32);
                power *= points[row];
            }
            column += 1;
        }
        row += 1;
    }
    (all[1][last][2], all[2][last][last - 2]) = (1.0, 1.0);
    all
}

pub const INPUT: usize = 0;
pub const FILTER: usize = 1;
pub const OUTPUT: usize = 2;
/// `FILTER`, summed in the other order, which is as accurate. The tests against PyTorch hold a near
/// tie in a pooled convolution, and this order rounds it as double precision does.
pub const POOLED_FILTER: usize = FILTER + 3;

/// One of the three matrices of a tiling with `N` points a side, for squares of side `SIDE`. It
/// holds a square whose rows are transformed, and whose columns are not yet.
#[derive(Default)]
#[repr(align(64))]
pub struct Transform<const WHICH: usize, const SIDE: usize, const N: usize>(
    [[Line; MAX_SIDE]; MAX_SIDE],
);

impl<const WHICH: usize, const SIDE: usize, const N: usize> Transform<WHICH, SIDE, N> {
    /// These points round less than the usual 1 and 2.
    const MATRIX: TransformMatrix = match N {
        5 => matrices(&[0.0, 1.0, -1.0, 0.5]),
        _ => matrices(&[0.625, -0.625, 1.5, -1.5, 0.0]),
    }[WHICH % 3];

    /// So many of the first points are pairs of opposites. The rows of a pair are the sum and the
    /// difference of two others that are half zeros, which take half the work.
    const PAIRED: usize = if N == 6 { 4 } else { 0 };

    #[inline(always)]
    fn factor(point: usize, position: usize) -> f32 {
        let of = |point: usize| Self::MATRIX[point][position];
        match point {
            _ if point >= Self::PAIRED => of(point),
            0 | 2 => (of(point) + of(point + 1)) / 2.0,
            _ => (of(point - 1) - of(point)) / 2.0,
        }
    }

    #[inline(always)]
    fn sums_and_differences<S: Simd>(simd: S, points: &mut [S::f32s; MAX_SIDE]) {
        for [a, b] in points[..Self::PAIRED].as_chunks_mut().0 {
            (*a, *b) = (simd.add_f32s(*a, *b), simd.sub_f32s(*a, *b));
        }
    }

    #[inline(always)]
    fn line<S: Simd, const BACK: bool>(
        simd: S,
        mut from: [S::f32s; MAX_SIDE],
    ) -> [S::f32s; MAX_SIDE] {
        if BACK {
            Self::sums_and_differences(simd, &mut from);
        }
        let mut to = from;
        unrolled!(i < (if BACK { SIDE } else { N }), {
            let mut sum = None;
            unrolled!(step < (if BACK { N } else { SIDE }), {
                // Backwards, since the last factor is often 1.
                let last = if BACK { N } else { SIDE } - 1;
                let j = if WHICH == POOLED_FILTER { step } else { last.wrapping_sub(step) };
                let factor = if BACK { Self::factor(j, i) } else { Self::factor(i, j) };
                sum = match sum {
                    _ if factor == 0.0 => sum,
                    None => Some(simd.mul_f32s(simd.splat_f32s(factor), from[j])),
                    Some(sum) if factor == 1.0 => Some(simd.add_f32s(sum, from[j])),
                    Some(sum) => Some(multiply_add(simd, simd.splat_f32s(factor), from[j], sum)),
                };
            });
            to[i] = sum.unwrap_or(from[0]);
        });
        if !BACK {
            Self::sums_and_differences(simd, &mut to);
        }
        to
    }

    /// From a square to the points, or back. `write` gets a row, a column, and a part of a line.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "the same indices go to `read` and `write`")]
    pub fn square<S: Simd, const BACK: bool>(
        &mut self,
        simd: S,
        read: impl Fn(usize, usize, usize) -> S::f32s,
        mut write: impl FnMut(usize, usize, usize, S::f32s),
    ) {
        let (from, to) = if BACK { (N, SIDE) } else { (SIDE, N) };
        let mut values = [simd.splat_f32s(0.0); MAX_SIDE];
        for row in 0..from {
            for part in 0..GROUP / S::F32_LANES {
                unrolled!(column < from, { values[column] = read(row, column, part) });
                let values = Self::line::<S, BACK>(simd, values);
                unrolled!(column < to, {
                    store::<S>(values[column], &mut self.0[row][column], part)
                });
            }
        }
        for column in 0..to {
            for part in 0..GROUP / S::F32_LANES {
                unrolled!(row < from, { values[row] = load::<S>(&self.0[row][column], part) });
                let values = Self::line::<S, BACK>(simd, values);
                unrolled!(row < to, { write(row, column, part, values[row]) });
            }
        }
    }
}
