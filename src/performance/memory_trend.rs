//! Memory that keeps growing, and will reach its limit.

use std::time::Duration;

use ddpl_shared::system::job_memory::MemoryUse;
use ddpl_shared::text::byte_size;
use ddpl_shared::text::duration::brief;

use super::{LEAST_SECONDS, START_UP_SECONDS};
use crate::record::performance::{Finding, FindingKind};

const MAX_POINTS: usize = 64;
/// Less than this is an allocator settling in.
const LEAST_GROWTH: f64 = (32 << 20) as f64;
/// It is a multiple of the time watched. A cache that fills in the first epoch is no leak.
const LONGEST_FORECAST: f64 = 50.0;

#[derive(Default)]
pub struct MemoryTrend {
    pub latest: MemoryUse,
    /// Each is a time, and the least use since the point before. Peaks that pass do not count.
    floors: Vec<(f64, f64)>,
    spacing: f64,
    unplaced: Option<f64>,
}

impl MemoryTrend {
    pub fn add(&mut self, at: f64, memory: MemoryUse) {
        self.latest = memory;
        let floor = self.unplaced.take().unwrap_or(f64::MAX).min(memory.used as f64);
        if self.floors.last().is_some_and(|last| at < last.0 + self.spacing) {
            return self.unplaced = Some(floor);
        }
        self.floors.push((at, floor));
        if self.floors.len() == MAX_POINTS {
            self.spacing = 2.0 * (at - self.floors[0].0) / MAX_POINTS as f64;
            self.floors =
                self.floors.chunks(2).map(|pair| (pair[1].0, pair[0].1.min(pair[1].1))).collect();
        }
    }

    /// Returns whether all that the trend rests on came after it.
    pub fn is_past_start_up(&self) -> bool {
        self.seconds() >= 3.0 * START_UP_SECONDS
    }

    fn seconds(&self) -> f64 {
        self.floors.first().zip(self.floors.last()).map_or(0.0, |(first, last)| last.0 - first.0)
    }

    /// Returns bytes a second: the least between four recent stretches, since one jump is no trend.
    fn growth(&self) -> Option<f64> {
        let size = Some(self.floors.len() / 6).filter(|&size| size > 0)?;
        let floor = |part: &[(f64, f64)]| {
            (part[0].0, part.iter().map(|&(_, used)| used).fold(f64::MAX, f64::min))
        };
        let parts = Vec::from_iter(self.floors.rchunks_exact(size).take(4).map(floor));
        let rate = parts
            .windows(2)
            .map(|pair| (pair[0].1 - pair[1].1) / (pair[0].0 - pair[1].0))
            .fold(f64::MAX, f64::min);
        (self.seconds() >= LEAST_SECONDS && rate * (parts[0].0 - parts[3].0) >= LEAST_GROWTH)
            .then_some(rate)
    }

    /// Also says how soon the limit is reached. Returns nothing if that is past `time_left`.
    pub fn finding(&self, host: &str, time_left: Duration) -> Option<(Duration, Finding)> {
        let (rate, MemoryUse { used, limit }) = (self.growth()?, self.latest);
        let left =
            Duration::try_from_secs_f64(self.latest.room() as f64 / rate).ok().filter(|&left| {
                left < time_left && left.as_secs_f64() < LONGEST_FORECAST * self.seconds()
            })?;
        let [rate, used, limit] = [(60.0 * rate) as u64, used, limit].map(byte_size);
        let evidence = format!(
            "memory on {host} grows by {rate} a minute, and will go from {used} to its limit of {limit} in {}",
            brief(left)
        );
        let remedy = "look for a list or cache that keeps tensors, such as losses without .item(), or raise --mem";
        Some((left, Finding::new(FindingKind::MemoryGrowth, evidence, remedy)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_steady_growth_that_reaches_the_limit_in_time_is_found() {
        let is_found = |mebibytes: fn(u64) -> u64, seconds, minutes_left: u64| {
            let mut trend = MemoryTrend::default();
            for at in 0..seconds {
                trend.add(at as f64, MemoryUse { used: mebibytes(at) << 20, limit: 100 << 30 });
            }
            assert!(trend.floors.len() < MAX_POINTS);
            trend.finding("n1", Duration::from_secs(60 * minutes_left)).is_some()
        };
        assert!(!is_found(|at| 10 * at, 20, 1200));
        for seconds in [300, 9000] {
            assert!(is_found(|at| 10 * at, seconds, 1200));
            assert!(is_found(|at| 10 * at + at % 2 * 5000, seconds, 1200));
            assert!(!is_found(|at| 10 * at, seconds, 1));
            assert!(!is_found(|at| 100 * at.min(10), seconds, 1200));
            assert!(!is_found(|at| 1000 * (at % 3), seconds, 1200));
        }
        assert!(!is_found(|at| 9000 * u64::from(at > 500), 600, 1200));
    }
}
