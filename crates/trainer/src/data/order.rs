//! Which samples make up each batch. The whole state is one number, the count of samples seen.

use crate::random::{Purpose, Random};

pub struct SampleOrder {
    shuffle: Option<Random>,
    batch_size: usize,
    /// The order of `epoch`.
    samples: Vec<u32>,
    epoch: Option<u64>,
}

impl SampleOrder {
    pub fn new(samples: usize, batch_size: usize, shuffle_seed: Option<u64>) -> Self {
        let shuffle = shuffle_seed.map(|seed| Random::new(seed, Purpose::Shuffle));
        Self { shuffle, batch_size, samples: vec![0; samples], epoch: None }
    }

    /// The epoch, and the offset in it, after `seen` samples.
    pub fn position(&self, seen: u64) -> (u64, usize) {
        let per_epoch = self.samples.len() as u64;
        (seen / per_epoch, (seen % per_epoch) as usize)
    }

    /// The next global batch. The last one of an epoch may be short.
    pub fn batch(&mut self, seen: u64) -> &[u32] {
        let (epoch, offset) = self.position(seen);
        if self.epoch.replace(epoch) != Some(epoch) {
            for (slot, sample) in self.samples.iter_mut().zip(0..) {
                *slot = sample;
            }
            if let Some(mut random) = self.shuffle.map(|random| random.fork(epoch)) {
                for last in (1..self.samples.len()).rev() {
                    self.samples.swap(last, random.below(last + 1));
                }
            }
        }
        &self.samples[offset..self.samples.len().min(offset + self.batch_size)]
    }

    /// How many more batches there are until `epochs` are complete.
    pub fn steps_until(&self, seen: u64, epochs: u64) -> u64 {
        let (epoch, offset) = self.position(seen);
        let batches = |samples: usize| samples.div_ceil(self.batch_size) as u64;
        match epochs.checked_sub(epoch + 1) {
            Some(whole) => {
                batches(self.samples.len() - offset) + whole * batches(self.samples.len())
            }
            None => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ddpl_shared::ranks::partition_range;

    #[test]
    fn an_epoch_visits_every_sample_once_on_any_number_of_ranks() {
        for ranks in 1..=5 {
            let mut order = SampleOrder::new(23, 5, Some(7));
            let mut visited = Vec::<u32>::new();
            let mut steps = 0;
            while visited.len() < 23 {
                let batch = order.batch(23 + visited.len() as u64);
                for rank in 0..ranks {
                    visited.extend(&batch[partition_range(batch.len(), rank, ranks)]);
                }
                steps += 1;
            }
            assert!(!visited.is_sorted());
            visited.sort_unstable();
            assert_eq!(visited, (0..23).collect::<Vec<u32>>());
            assert_eq!(order.steps_until(23, 2), steps);
        }
    }

    #[test]
    fn a_batch_depends_only_on_the_count_of_samples_seen() {
        let mut running = SampleOrder::new(100, 10, Some(1));
        let first = running.batch(30).to_vec();
        assert_ne!(running.batch(130), first);
        assert_eq!(running.batch(230), SampleOrder::new(100, 10, Some(1)).batch(230));
        assert_eq!(SampleOrder::new(100, 3, None).batch(230), [30, 31, 32]);
    }

    #[test]
    fn counts_the_steps_left_from_the_middle_of_an_epoch() {
        let order = SampleOrder::new(10, 4, None);
        assert_eq!(
            [0, 4, 9, 10, 20, 25].map(|seen| order.steps_until(seen, 2)),
            [6, 5, 4, 3, 0, 0]
        );
    }
}
