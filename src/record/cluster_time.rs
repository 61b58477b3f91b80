//! What a job has had from the cluster: its waits in the queue, and its GPUs' time.

use serde::Serialize;

use super::runs::{RunSummary, TimeUse};

/// Each is absent if no run has recorded it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct ClusterTime {
    pub queued_seconds: Option<f64>,
    pub gpu_hours: Option<f64>,
    /// Those in steps and phases whose results have not been lost.
    pub gpu_hours_kept: Option<f64>,
}

impl ClusterTime {
    pub fn of(runs: &[RunSummary]) -> Self {
        Self::sum(runs.iter().map(|run| {
            let is_kept = |on| matches!(on, TimeUse::KeptSteps | TimeUse::Phases);
            let kept = run.spans.iter().filter(|span| is_kept(span.spent_on));
            let kept = kept.fold(0.0, |sum, span| sum + span.to - span.from);
            let hours = |seconds: f64| run.gpus.map(|gpus| f64::from(gpus) * seconds / 3600.0);
            let queued_seconds = run.queued_seconds;
            Self { queued_seconds, gpu_hours: hours(run.seconds), gpu_hours_kept: hours(kept) }
        }))
    }

    pub fn sum(all: impl IntoIterator<Item = Self>) -> Self {
        let add = |one: Option<f64>, other: Option<f64>| {
            one.into_iter().chain(other).reduce(|a, b| a + b)
        };
        all.into_iter().fold(Self::default(), |sum, part| Self {
            queued_seconds: add(sum.queued_seconds, part.queued_seconds),
            gpu_hours: add(sum.gpu_hours, part.gpu_hours),
            gpu_hours_kept: add(sum.gpu_hours_kept, part.gpu_hours_kept),
        })
    }

    pub fn and_wait(self, seconds: Option<f64>) -> Self {
        Self::sum([self, Self { queued_seconds: seconds, ..Self::default() }])
    }
}
