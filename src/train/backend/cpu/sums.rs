//! Sums over all pixels of a batch, for each channel, in an order that no thread count changes.

use rayon::prelude::*;

use super::buffer::zeros;
use super::isa::{Isa, vectorised};
use crate::error::Result;
use crate::train::model::Shape;

/// Rows that are summed in f32, before their sum goes on in f64.
const ROWS: usize = 128;
const SHORTEST_ROW: usize = 256;

/// Loops over a few channels do not vectorise. So a row is several pixels, and what belongs to a
/// channel is repeated to that length.
pub fn row_length(channels: usize) -> usize {
    SHORTEST_ROW.next_multiple_of(channels)
}

pub fn task_length(channels: usize) -> usize {
    ROWS * row_length(channels)
}

pub struct ChannelSums {
    isa: Isa,
    /// Two rows for each task.
    partial: Vec<f32>,
    totals: Vec<[f64; 2]>,
}

impl ChannelSums {
    pub fn new(isa: Isa, shape: Shape, capacity: usize) -> Result<Self> {
        let tasks = (capacity * shape.size()).div_ceil(task_length(shape.channels));
        let partial = zeros(tasks * 2 * row_length(shape.channels))?;
        Ok(Self { isa, partial, totals: zeros(shape.channels)? })
    }

    /// `add` is given each row's place among `length` values, and two rows of sums to add to.
    pub fn of(
        &mut self,
        length: usize,
        add: impl Fn(std::ops::Range<usize>, &mut [f32], &mut [f32]) + Sync,
    ) -> &[[f64; 2]] {
        let (isa, channels) = (self.isa, self.totals.len());
        let (row, task) = (row_length(channels), task_length(channels));
        let partial = &mut self.partial[..length.div_ceil(task) * 2 * row];
        partial.par_chunks_mut(2 * row).enumerate().for_each(|(index, sums)| {
            sums.fill(0.0);
            let (first, second) = sums.split_at_mut(row);
            vectorised!(isa, {
                for start in (index * task..length.min((index + 1) * task)).step_by(row) {
                    add(start..length.min(start + row), first, second);
                }
            });
        });
        self.totals.fill([0.0; 2]);
        for (index, sums) in partial.chunks_exact(row).enumerate() {
            for sums in sums.chunks_exact(channels) {
                let totals = self.totals.iter_mut().zip(sums);
                totals.for_each(|(total, &sum)| total[index % 2] += f64::from(sum));
            }
        }
        &self.totals
    }
}
