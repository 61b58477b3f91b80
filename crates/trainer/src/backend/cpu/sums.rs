//! Sums over all pixels of a batch, for each channel, in an order that no thread count changes.

use ddpl_shared::error::Result;
use rayon::prelude::*;

use super::buffer::{Buffer, zeros};
use super::isa::{Isa, vectorised};
use crate::model::Shape;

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
    partial: Buffer,
    totals: Vec<[f64; 2]>,
}

impl ChannelSums {
    pub fn new(isa: Isa, shape: Shape, capacity: usize) -> Result<Self> {
        let tasks = (capacity * shape.size()).div_ceil(task_length(shape.channels));
        let partial = Buffer::zeros(tasks * 2 * row_length(shape.channels))?;
        Ok(Self { isa, partial, totals: zeros(shape.channels)? })
    }

    /// `add` is given each task, and two rows of sums to add to. Only the last may be below [`task_length`].
    pub fn of<T>(
        &mut self,
        tasks: impl IndexedParallelIterator<Item = T>,
        add: impl Fn(T, &mut [f32], &mut [f32]) + Sync,
    ) -> &[[f64; 2]] {
        let isa = self.isa;
        let channels = self.totals.len();
        let row = row_length(channels);
        let partial = &mut self.partial[..tasks.len() * 2 * row];
        partial.par_chunks_mut(2 * row).zip(tasks).for_each(|(sums, task)| {
            sums.fill(0.0);
            let (first, second) = sums.split_at_mut(row);
            vectorised!(isa, add(task, first, second));
        });
        self.totals.fill([0.0; 2]);
        for (index, sums) in partial.chunks_exact(row).enumerate() {
            for sums in sums.chunks_exact(channels) {
                for (total, &sum) in self.totals.iter_mut().zip(sums) {
                    total[index % 2] += f64::from(sum);
                }
            }
        }
        &self.totals
    }
}
