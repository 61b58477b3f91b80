//! The two inner loops that do nearly all the arithmetic: a dense matrix product and a sparse sum.
//!
//! The product reads its left matrix without bounds checks, which would cost more than the
//! arithmetic. It checks the largest index once, before its loop.
#![allow(unsafe_code)]
#![allow(
    clippy::needless_range_loop,
    reason = "constant indices keep the accumulators in registers"
)]

use pulp::{Simd, WithSimd};

use super::isa::{Isa, multiply_add};

const MAX_PANEL_WIDTH: usize = 32;

/// Columns of a packed right-hand matrix.
pub fn panel_width(isa: Isa) -> usize {
    if isa.lanes() == 16 { MAX_PANEL_WIDTH } else { 16 }
}

/// Positions in a buffer, in ascending order.
pub struct Offsets(Vec<usize>);

impl Offsets {
    /// `0, stride, 2 * stride, ...`
    pub fn line(count: usize, stride: usize) -> Self {
        Self::grid(1, 0, count, stride)
    }

    pub fn grid(rows: usize, row_stride: usize, columns: usize, column_stride: usize) -> Self {
        let offsets: Vec<_> = (0..rows)
            .flat_map(|row| {
                (0..columns).map(move |column| row * row_stride + column * column_stride)
            })
            .collect();
        assert!(offsets.is_sorted() && offsets.last().is_none_or(|&last| last < usize::MAX / 2));
        Self(offsets)
    }

    pub fn all(&self) -> Axis<'_> {
        Axis(&self.0)
    }

    pub fn part(&self, range: std::ops::Range<usize>) -> Axis<'_> {
        Axis(&self.0[range])
    }

    #[inline(always)]
    pub fn as_slice(&self) -> &[usize] {
        &self.0
    }
}

/// A run of [`Offsets`]; its last is its largest.
#[derive(Clone, Copy)]
pub struct Axis<'a>(&'a [usize]);

/// `out[r][c] = start + sum over k of left[rows[r] + depth[k]] * panel[k][c]`
///
/// With offset tables the left matrix need not exist in memory: it can be the patches of an image,
/// or their transpose. The sum runs in the order of `depth`, however the rows are shared out.
pub struct Product<'a> {
    pub left: &'a [f32],
    pub rows: Axis<'a>,
    pub depth: Axis<'a>,
    /// `[depth][panel_width]`
    pub panel: &'a [f32],
    pub start: InitialSum<'a>,
    pub out: &'a mut [f32],
    pub out_stride: usize,
    /// How many of the panel's columns to store.
    pub columns: usize,
}

#[derive(Clone, Copy)]
pub enum InitialSum<'a> {
    Zero,
    /// One value for each column.
    Bias(&'a [f32]),
    /// What `out` holds. Needs a whole panel of columns.
    Out,
}

impl WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // As many accumulators as leave registers for one row of the panel and a broadcast.
        match S::F32_LANES {
            16 => self.tiles::<S, 8, 2>(simd),
            8 => self.tiles::<S, 6, 2>(simd),
            _ if cfg!(target_arch = "aarch64") => self.tiles::<S, 6, 4>(simd),
            _ => self.tiles::<S, 2, 4>(simd),
        }
    }
}

impl Product<'_> {
    #[inline(always)]
    fn tiles<S: Simd, const ROWS: usize, const VECTORS: usize>(self, simd: S) {
        let Self {
            left,
            rows: Axis(rows),
            depth: Axis(depth),
            panel,
            start,
            out,
            out_stride,
            columns,
        } = self;
        let width = VECTORS * S::F32_LANES;
        assert!(rows.last().zip(depth.last()).is_none_or(|(row, k)| row + k < left.len()));
        let panel = &panel[..depth.len() * width];
        let mut initial = [0.0; MAX_PANEL_WIDTH];
        if let InitialSum::Bias(bias) = start {
            copy_short(&bias[..columns], &mut initial);
        }
        for (tile, offsets) in rows.chunks(ROWS).enumerate() {
            let out = &mut out[tile * ROWS * out_stride..];
            let mut sums = [load::<S, VECTORS>(simd, &initial); ROWS];
            let mut bases = [left.as_ptr(); ROWS];
            for r in 0..ROWS {
                // A short tile computes its last row again and stores it once.
                let row = r.min(offsets.len() - 1);
                bases[r] = left.as_ptr().wrapping_add(offsets[row]);
                if let InitialSum::Out = start {
                    sums[r] = load(simd, &out[row * out_stride..]);
                }
            }
            for (&k, right) in depth.iter().zip(panel.chunks_exact(width)) {
                let right = load::<S, VECTORS>(simd, right);
                for r in 0..ROWS {
                    // SAFETY: both axes ascend, and the sum of their last offsets is inside `left`.
                    let value = simd.splat_f32s(unsafe { *bases[r].add(k) });
                    for v in 0..VECTORS {
                        sums[r][v] = multiply_add(simd, value, right[v], sums[r][v]);
                    }
                }
            }
            if offsets.len() == ROWS && columns == width {
                for r in 0..ROWS {
                    store::<S, VECTORS>(sums[r], &mut out[r * out_stride..]);
                }
            } else {
                let spilled = sums;
                for (r, sums) in spilled.iter().enumerate().take(offsets.len()) {
                    copy_short(&bytemuck::cast_slice(sums)[..columns], &mut out[r * out_stride..]);
                }
            }
        }
    }
}

#[inline(always)]
fn load<S: Simd, const VECTORS: usize>(simd: S, values: &[f32]) -> [S::f32s; VECTORS] {
    let mut vectors = [simd.splat_f32s(0.0); VECTORS];
    for (vector, lanes) in
        vectors.iter_mut().zip(values[..VECTORS * S::F32_LANES].chunks_exact(S::F32_LANES))
    {
        *vector = bytemuck::pod_read_unaligned(bytemuck::cast_slice(lanes));
    }
    vectors
}

#[inline(always)]
fn store<S: Simd, const VECTORS: usize>(vectors: [S::f32s; VECTORS], values: &mut [f32]) {
    for (vector, lanes) in
        vectors.into_iter().zip(values[..VECTORS * S::F32_LANES].chunks_exact_mut(S::F32_LANES))
    {
        lanes.copy_from_slice(bytemuck::cast_slice(&[vector]));
    }
}

/// Copies a row of a panel; a call to `memcpy` would cost more than the copy.
#[inline(always)]
pub fn copy_short(from: &[f32], to: &mut [f32]) {
    match from.len() {
        16 => to[..16].copy_from_slice(from),
        32 => to[..32].copy_from_slice(from),
        len => to[..len].copy_from_slice(from),
    }
}

/// One term of a sparse sum.
#[derive(Clone, Copy, Default)]
pub struct Term {
    pub offset: u32,
    pub weight: f32,
}

/// `out[i] += sum over terms of weight * source[offset + i]`, for a whole number of vectors.
#[inline(always)]
pub fn add_sparse<S: Simd>(
    simd: S,
    terms: impl Iterator<Item = Term> + Clone,
    source: &[f32],
    out: &mut [f32],
) {
    let (mut source, mut out) = (source, out);
    while out.len() >= S::F32_LANES {
        let done = match out.len() / S::F32_LANES {
            12.. => add_sparse_block::<S, 12>(simd, terms.clone(), source, out),
            6.. => add_sparse_block::<S, 6>(simd, terms.clone(), source, out),
            3.. => add_sparse_block::<S, 3>(simd, terms.clone(), source, out),
            _ => add_sparse_block::<S, 1>(simd, terms.clone(), source, out),
        };
        (source, out) = (&source[done..], &mut out[done..]);
    }
}

#[inline(always)]
fn add_sparse_block<S: Simd, const VECTORS: usize>(
    simd: S,
    terms: impl Iterator<Item = Term>,
    source: &[f32],
    out: &mut [f32],
) -> usize {
    let width = VECTORS * S::F32_LANES;
    let mut sums = load::<S, VECTORS>(simd, out);
    for term in terms {
        let row =
            load::<S, VECTORS>(simd, &source[term.offset as usize..term.offset as usize + width]);
        let weight = simd.splat_f32s(term.weight);
        for v in 0..VECTORS {
            sums[v] = multiply_add(simd, weight, row[v], sums[v]);
        }
    }
    store::<S, VECTORS>(sums, out);
    width
}
