//! Several runs side by side: the settings that differ, and the results.

use std::collections::{BTreeMap, BTreeSet};

use ddpl_shared::error::Result;
use ddpl_shared::run_dir::RunDir;
use ddpl_shared::text::{inert, table};
use serde::Serialize;
use serde_json::Value;

use super::score::{Score, by_best};
use super::text::{describe_best, describe_gpu_hours, number};
use super::{AskSlurm, MetricsWanted, RunState, StatusReport};
use crate::record::cluster_time::ClusterTime;
use crate::record::experiment::Experiment;
use crate::record::runs::span;

const MAX_METRICS_SHOWN: usize = 6;
const NO_RESULTS: [&str; 5] = ["epoch", "lr", "images_per_s", "loss_scale", "skipped_steps"];

#[derive(Serialize)]
pub struct ComparedRun {
    #[serde(flatten)]
    pub status: StatusReport,
    /// Only the settings that differ between the runs are kept.
    settings: BTreeMap<String, Value>,
}

pub struct Comparison(pub Vec<ComparedRun>);

fn settings(run_dir: &RunDir) -> Option<BTreeMap<String, Value>> {
    let mut all = Experiment::recorded(run_dir)?.settings();
    // A setting that names the run directory differs for every run, and so tells nothing.
    let own = std::path::absolute(run_dir.path()).ok()?;
    all.retain(|_, value| {
        value.as_str().is_none_or(|text| !text.contains(&*own.to_string_lossy()))
    });
    Some(all)
}

impl Comparison {
    pub fn read(run_dirs: &[RunDir], ask: AskSlurm) -> Result<Self> {
        let all = Vec::from_iter(run_dirs.iter().map(settings));
        let differs = |name: &String, value: &Value| {
            all.iter().flatten().any(|other| other.get(name) != Some(value))
        };
        let runs = run_dirs.iter().zip(&all).map(|(run_dir, own)| {
            let mut settings = own.clone().unwrap_or_default();
            settings.retain(|name, value| differs(name, value));
            let status = StatusReport::read_with(run_dir, MetricsWanted::Curves, ask)?;
            Ok(ComparedRun { status, settings })
        });
        let mut runs = runs.collect::<Result<Vec<_>>>()?;
        runs.sort_by(|one, other| by_best(&one.status.best, &other.status.best));
        Ok(Self(runs))
    }

    /// Scores come first.
    pub(super) fn metrics(&self) -> Vec<&str> {
        let all = self.0.iter().flat_map(|run| run.status.metrics.keys().map(String::as_str));
        let mut names = Vec::from_iter(BTreeSet::from_iter(all));
        names.sort_by_key(|name| (NO_RESULTS.contains(name), Score::named(name).is_none()));
        names
    }

    /// Returns the results that the table shows, and those that it has no room for.
    fn results(&self) -> (Vec<&str>, Vec<&str>) {
        let mut shown = self.metrics();
        shown.retain(|name| !NO_RESULTS.contains(name));
        let hidden = shown.split_off(shown.len().min(MAX_METRICS_SHOWN));
        (shown, hidden)
    }

    /// Returns the headings, and then a row for each run.
    pub(super) fn rows(&self) -> Vec<Vec<String>> {
        let names = self.0.iter().flat_map(|run| run.settings.keys().map(String::as_str));
        let settings = Vec::from_iter(BTreeSet::from_iter(names));
        let (metrics, _) = self.results();
        let has_best = self.0.iter().any(|run| run.status.best.is_some());
        let best = Vec::from_iter(has_best.then_some("best"));
        let headings = [&["name"], &settings[..], &["state", "step"], &best, &metrics].concat();
        let row = |ComparedRun { status, settings: own }: &ComparedRun| {
            let plain = |value: &Value| {
                format!("{:.60}", value.as_str().map_or(value.to_string(), String::from))
            };
            let mut cells = vec![Some(status.name.clone())];
            cells.extend(settings.iter().map(|&name| own.get(name).map(plain)));
            cells.extend([Some(status.state.name()), status.step.map(|step| step.to_string())]);
            cells.extend(has_best.then(|| status.best.as_ref().map(describe_best)));
            cells.extend(metrics.iter().map(|&name| status.metrics.get(name).copied().map(number)));
            Vec::from_iter(cells.into_iter().map(Option::unwrap_or_default))
        };
        let headings = headings.into_iter().map(String::from).collect();
        [headings].into_iter().chain(self.0.iter().map(row)).collect()
    }

    /// Names the best run by each score's latest value, and what ended those that failed.
    pub(super) fn remarks(&self) -> Vec<String> {
        let all = || self.0.iter().map(|run| &run.status);
        // A score from half-way is no match for a final one.
        let has_finished = all().any(|run| run.state == RunState::Finished);
        let is_rival = |run: &&StatusReport| {
            run.state == RunState::Finished || (!has_finished && run.state != RunState::Failed)
        };
        let ((shown, hidden), among) = (self.results(), if has_finished { "" } else { " so far" });
        let mut remarks = Vec::from_iter(shown.iter().filter_map(|&name| {
            let is_more_better = Score::named(name)?.is_more_better();
            let (word, sign) = if is_more_better { ("highest", 1.0) } else { ("lowest", -1.0) };
            let values =
                all().filter(is_rival).filter_map(|run| Some((run, *run.metrics.get(name)?)));
            let values = values.filter(|(_, value)| value.is_finite());
            let (best, value) = values.max_by(|a, b| (sign * a.1).total_cmp(&(sign * b.1)))?;
            Some(format!("{word} {name}{among}: {}, in {}", number(value), best.name))
        }));
        for run in all() {
            if let Some(cause) = run.cause_of_failure() {
                remarks.push(format!("error in {}: {cause}", run.name));
            }
        }
        let sum = ClusterTime::sum(all().map(|run| run.cluster_time));
        let waited = sum.queued_seconds.filter(|&seconds| seconds >= 1.0);
        let waited = waited.map(|seconds| format!("{} in the queue", span(seconds)));
        let parts = Vec::from_iter(describe_gpu_hours(sum).into_iter().chain(waited));
        if !parts.is_empty() {
            remarks.push(format!("all runs together: {}", parts.join("; ")));
        }
        if !hidden.is_empty() {
            remarks.push(format!("not in the table, but in --json: {}", hidden.join(", ")));
        }
        remarks
    }

    pub fn text(&self) -> String {
        let remarks = String::from_iter(self.remarks().iter().map(|line| format!("\n{line}")));
        inert(&format!("{}\n", (table(self.rows()) + &remarks).trim_end()))
    }
}
