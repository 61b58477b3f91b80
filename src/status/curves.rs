//! The numbers of metrics.jsonl, thinned to what a picture can show.

use std::ops::Range;

use ddpl_shared::run_dir::RunDir;
use serde_json::{Map, Value};

use super::score::Score;
use crate::record::metrics;

const MAX_CURVES: usize = 32;
const MAX_POINTS: usize = 1024;
/// Of a longer file, so much is read at the end, and so much in even samples of the rest.
const READ_BYTES: u64 = 16 << 20;
const SAMPLES: u64 = 1024;
const LATEST_BYTES: u64 = 16 << 10;

pub struct Curve {
    pub name: String,
    pub latest: f64,
    /// Each is a step and a value: the mean of `span` reports, but the last may be of fewer.
    pub points: Vec<[f64; 2]>,
    span: usize,
    in_last: usize,
}

impl Curve {
    fn new(name: String, point: [f64; 2]) -> Self {
        Self { name, latest: point[1], points: vec![point], span: 1, in_last: 1 }
    }

    fn add(&mut self, point: [f64; 2]) {
        self.latest = point[1];
        if self.in_last == self.span && self.points.len() == MAX_POINTS {
            let pairs = self
                .points
                .chunks(2)
                .map(|pair| [0, 1].map(|at| pair[0][at] / 2.0 + pair[1][at] / 2.0));
            (self.points, self.span, self.in_last) =
                (pairs.collect(), 2 * self.span, 2 * self.span);
        }
        self.in_last = self.in_last % self.span + 1;
        match self.points.last_mut().filter(|_| self.in_last > 1) {
            Some(mean) => {
                *mean = [0, 1].map(|at| mean[at] + (point[at] - mean[at]) / self.in_last as f64)
            }
            None => self.points.push(point),
        }
    }

    /// Returns the least and the greatest step, and then the same for the values.
    pub fn bounds(&self) -> [[f64; 2]; 2] {
        [0, 1].map(|axis| {
            let all = self.points.iter().map(|point| point[axis]);
            [all.clone().fold(f64::INFINITY, f64::min), all.fold(f64::NEG_INFINITY, f64::max)]
        })
    }

    /// Scales the points so that both axes run from 0 to 1 between the bounds.
    pub fn shares(&self, bounds: [[f64; 2]; 2]) -> impl Iterator<Item = [f64; 2]> {
        self.points.iter().map(move |point| {
            [0, 1].map(|axis| match bounds[axis] {
                [low, high] if (high - low).is_normal() => (point[axis] - low) / (high - low),
                _ => 0.5,
            })
        })
    }
}

/// Finds the curve that is named `loss`, or else the first that is a loss.
pub fn loss<'a>(curves: impl IntoIterator<Item = &'a Curve>) -> Option<&'a Curve> {
    let losses = curves.into_iter().filter(|curve| Score::named(&curve.name) == Some(Score::Loss));
    losses.min_by_key(|curve| curve.name != "loss")
}

/// How much of metrics.jsonl to read.
#[derive(Clone, Copy, PartialEq)]
pub enum MetricsWanted {
    Curves,
    /// This is for a brief report, which may also lack what performance.json holds.
    Latest,
}

fn parts_to_read(length: u64) -> Vec<Range<u64>> {
    let end = if length > 2 * READ_BYTES { length - READ_BYTES } else { 0 };
    let starts = (0..SAMPLES).filter(|_| end > 0).map(|index| end / SAMPLES * index);
    starts.map(|at| at..at + READ_BYTES / SAMPLES).chain(std::iter::once(end..length)).collect()
}

/// Also returns the last step that was logged.
pub fn read(run_dir: &RunDir, wanted: MetricsWanted) -> (Vec<Curve>, Option<u64>) {
    let (mut curves, mut last_step) = (Vec::<Curve>::new(), None);
    let mut add = |_, line: &[u8]| {
        let report: Map<String, Value> = serde_json::from_slice(line).unwrap_or_default();
        let Some(step) = report.get("step").and_then(Value::as_u64) else { return Ok(()) };
        last_step = Some(step);
        for (name, value) in report.into_iter().filter(|(name, _)| name != "step") {
            // Null stands for a number that is not finite.
            let Some(value) = value.as_f64().or(value.is_null().then_some(f64::NAN)) else {
                continue;
            };
            let (point, known) = ([step as f64, value], curves.len());
            match curves.iter_mut().find(|curve| curve.name == name) {
                Some(curve) if value.is_nan() => curve.latest = value,
                Some(curve) => curve.add(point),
                None if known == MAX_CURVES || value.is_nan() => {}
                None => curves.push(Curve::new(name, point)),
            }
        }
        Ok(())
    };
    let path = run_dir.metrics();
    let length = metrics::length(&path);
    let end = length.saturating_sub(LATEST_BYTES)..length;
    let parts = if wanted == MetricsWanted::Curves { parts_to_read(length) } else { vec![end] };
    // What cannot be read is left out of the curves.
    let _ = parts.into_iter().try_for_each(|part| metrics::for_lines(&path, part, &mut add));
    (curves, last_step)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_more_is_read_of_a_longer_file_and_nothing_twice() {
        for length in [0, 5, 2 * READ_BYTES, 2 * READ_BYTES + 1, 1 << 40] {
            let parts = parts_to_read(length);
            let read: u64 = parts.iter().map(|part| part.end - part.start).sum();
            assert_eq!((read, parts[0].start), (length.min(2 * READ_BYTES), 0));
            assert!(parts.windows(2).all(|pair| pair[0].end <= pair[1].start));
            assert_eq!(parts.last().unwrap().end, length);
        }
    }

    #[test]
    fn a_long_curve_is_thinned_to_means_that_still_lie_on_it() {
        let mut curve = Curve::new(String::new(), [0.0; 2]);
        for step in 1..100_000 {
            curve.add([step.into(), 2.0 * f64::from(step)]);
        }
        assert!((MAX_POINTS / 2..=MAX_POINTS).contains(&curve.points.len()));
        assert!(curve.points.iter().all(|[step, value]| (value - 2.0 * step).abs() < 1e-6));
        assert_eq!((curve.points[0][0], curve.latest), (63.5, 199_998.0));
    }
}
