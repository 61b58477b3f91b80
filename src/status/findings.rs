//! Why a job is slow: what its leader has recorded, and what its times show.

use std::collections::BTreeMap;

use ddpl_shared::text::byte_size;

use super::runs::{RunSummary, TimeUse};
use super::text::span;
use crate::performance::{percent, step_time};
use crate::record::performance::{Finding, FindingKind, PerformanceRecord, StepSplit};

const LARGE_SHARE: f64 = 0.1;
/// A short job is mostly start-up, and loses little by it.
const LEAST_SECONDS: f64 = 120.0;
/// Of own work, waiting for data, and waiting for other ranks.
pub const PART_NAMES: [&str; 3] = ["own work", "waiting for data", "waiting for other ranks"];

pub fn of_times(seconds: &BTreeMap<TimeUse, f64>, runs: &[RunSummary]) -> Vec<Finding> {
    let all: f64 = seconds.values().sum();
    let large = |on| {
        let spent = *seconds.get(&on).filter(|&&it| it >= LEAST_SECONDS.max(LARGE_SHARE * all))?;
        Some(format!("{} of the time ({} of {})", percent(spent / all), span(spent), span(all)))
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
    saves.into_iter().chain(start_up).collect()
}

/// Each is a label and its text.
pub fn facts(record: &PerformanceRecord) -> impl Iterator<Item = [String; 2]> {
    let mut split = StepSplit::default();
    record.ranks.iter().for_each(|it| split += it.split);
    let step = (split.total() > 0.0).then(|| {
        let whole: f64 = split.means().iter().sum();
        let parts = split.means().into_iter().zip(PART_NAMES).filter(|it| it.0 >= 0.005 * whole);
        let parts =
            Vec::from_iter(parts.map(|(part, name)| format!("{} {name}", percent(part / whole))));
        format!("{}: {}", step_time(whole), parts.join(", "))
    });
    let machine = record.machine.as_ref().map(|it| {
        let [used, limit] = [it.memory.used, it.memory.limit].map(byte_size);
        let [read, written] = [it.bytes_read_per_s, it.bytes_written_per_s]
            .map(|it| it / 1e6);
        format!(
            "{:.1} of {} CPUs busy; {used} of {limit} on {}; {read:.1} MB/s read, {written:.1} written",
            it.busy_cpus, it.cpus, it.fullest_node
        )
    });
    let gpus = record.gpus.map(|it| {
        let [used, limit] = [it.memory.used, it.memory.limit].map(byte_size);
        format!(
            "{}, {} busy; up to {used} of {limit}; {:.0} W each",
            it.count,
            percent(it.busy),
            it.watts
        )
    });
    let facts = [("a step", step), ("machine", machine), ("GPUs", gpus)];
    facts.into_iter().filter_map(|(label, text)| Some([label.into(), text?]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_large_share_that_is_also_long_is_a_finding() {
        let kinds = |steps, saving, start_up| {
            let seconds = [
                (TimeUse::KeptSteps, steps),
                (TimeUse::Saving, saving),
                (TimeUse::StartUp, start_up),
            ];
            Vec::from_iter(of_times(&seconds.into(), &[]).iter().map(|it| it.kind))
        };
        assert_eq!(kinds(60.0, 60.0, 60.0), []);
        assert_eq!(kinds(72_000.0, 900.0, 900.0), []);
        assert_eq!(kinds(3000.0, 600.0, 100.0), [FindingKind::Saves]);
        assert_eq!(kinds(3000.0, 0.0, 600.0), [FindingKind::StartUp]);
    }
}
