//! Why a job is slow: what its leader has recorded, and what its times show.

use std::collections::BTreeMap;

use ddpl_shared::error::Result;
use ddpl_shared::run_dir::{RunDir, events};

use super::cluster_time::ClusterTime;
use super::performance::{Finding, FindingKind, PerformanceRecord};
use super::runs::{JobStory, RunSummary, TimeUse, span};

const LARGE_SHARE: f64 = 0.1;
/// Some waiting is the price of any shared cluster.
const LARGE_WAITING_SHARE: f64 = 0.25;
/// A short job is mostly start-up, and loses little by it.
const LEAST_SECONDS: f64 = 120.0;

pub fn read(run_dir: &RunDir) -> Result<Vec<Finding>> {
    let story = JobStory::of(run_dir, events::read(run_dir)?)?;
    let recorded = PerformanceRecord::read(run_dir).unwrap_or_default().findings;
    let waited = ClusterTime::of(&story.runs);
    Ok([recorded, of_times(&story.seconds, &story.runs, waited)].concat())
}

pub fn of_times(
    seconds: &BTreeMap<TimeUse, f64>,
    runs: &[RunSummary],
    cluster: ClusterTime,
) -> Vec<Finding> {
    let all: f64 = seconds.values().sum();
    let least = LEAST_SECONDS.max(LARGE_SHARE * all);
    let large = |time_use| {
        let spent = *seconds.get(&time_use).filter(|&&spent| spent >= least)?;
        Some(share(spent, all))
    };
    let saves = large(TimeUse::Saving).map(|share| {
        let remedy = "raise --checkpoint-every and --copy-every, or use ddpl.resume, which writes in the background";
        Finding::new(FindingKind::Saves, format!("saving and stopping take {share}"), remedy)
    });
    let start_up = large(TimeUse::StartUp).map(|share| {
        let starts: u64 = runs.iter().map(|run| 1 + u64::from(run.restarts)).sum();
        let remedy = "ask for a longer time limit, prepare the data beforehand, or pass --warm-restart if workers crash";
        Finding::new(FindingKind::StartUp, format!("start-up takes {share}, in {starts} start(s)"), remedy)
    });
    saves.into_iter().chain(start_up).chain(of_waits(runs, all, cluster)).collect()
}

/// Only a job that saves can take gaps.
fn of_waits(runs: &[RunSummary], worked: f64, cluster: ClusterTime) -> Option<Finding> {
    let waited = cluster.queued_seconds?;
    let all = waited + worked;
    let would_gain = runs.iter().any(|run| run.has_saved) && !runs.last()?.takes_gaps;
    (would_gain && waited >= LEAST_SECONDS.max(LARGE_WAITING_SHARE * all)).then(|| {
        let evidence = format!("waiting in the queue takes {}", share(waited, all));
        let remedy = "pass --time-min=auto to ddpl submit or ddpl resume, so that the job takes gaps that are shorter than its limit";
        Finding::new(FindingKind::Queue, evidence, remedy)
    })
}

fn share(part: f64, all: f64) -> String {
    format!("{:.0}% of the time ({} of {})", 100.0 * (part / all), span(part), span(all))
}

#[cfg(test)]
mod tests {
    use super::TimeUse::*;
    use super::*;

    #[test]
    fn only_a_large_share_that_is_also_long_is_a_finding() {
        let kinds = |steps, saving, start_up| {
            let seconds = [(KeptSteps, steps), (Saving, saving), (StartUp, start_up)];
            Vec::from_iter(
                of_times(&seconds.into(), &[], ClusterTime::default())
                    .iter()
                    .map(|finding| finding.kind),
            )
        };
        assert_eq!(kinds(60.0, 60.0, 60.0), []);
        assert_eq!(kinds(72_000.0, 900.0, 900.0), []);
        assert_eq!(kinds(3000.0, 600.0, 100.0), [FindingKind::Saves]);
        assert_eq!(kinds(3000.0, 0.0, 600.0), [FindingKind::StartUp]);
    }
}
