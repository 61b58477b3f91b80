//! A line for each checkpoint, for `ddpl checkpoints`.

use std::collections::BTreeMap;
use std::time::SystemTime;

use ddpl_shared::error::Result;
use ddpl_shared::run_dir::RunDir;
use ddpl_shared::run_dir::kept::BestScore;
use ddpl_shared::text::{byte_size, inert, table};
use serde::Serialize;
use serde_json::Value;

use super::text::number;
use super::{MetricsWanted, curves};
use crate::checkpoints::usage::Usage;
use crate::checkpoints::{self, Checkpoint};
use crate::record::metrics;
use crate::record::runs::{span, unix};

#[derive(Serialize)]
pub struct ShownCheckpoint {
    step: u64,
    path: String,
    bytes: u64,
    age_seconds: Option<f64>,
    score: Option<f64>,
    score_name: Option<String>,
    /// The step for which that score was logged.
    score_step: Option<u64>,
    kept: Vec<String>,
}

/// For each step, the last value of `name` that was logged up to it, and for which step.
fn scores(run_dir: &RunDir, name: &str, all: &[Checkpoint]) -> BTreeMap<u64, (u64, f64)> {
    let mut found = BTreeMap::new();
    let _ = metrics::for_lines(&run_dir.metrics(), 0..u64::MAX, |_, line| {
        let report: Value = serde_json::from_slice(line).unwrap_or_default();
        if let Some((step, value)) = report["step"].as_u64().zip(report[name].as_f64())
            && let Some(next) = all.get(all.partition_point(|checkpoint| checkpoint.step < step))
        {
            found.insert(next.step, (step, value));
        }
        Ok(())
    });
    found
}

/// The score is that of `--keep-best`, or else the loss.
pub fn read_all(run_dir: &RunDir) -> Result<Vec<ShownCheckpoint>> {
    let (all, best) = (checkpoints::list(run_dir)?, checkpoints::best_score(run_dir));
    let loss = || Some(curves::loss(&curves::read(run_dir, MetricsWanted::Latest).0)?.name.clone());
    let name = best.map(|best| best.rule.name).or_else(loss);
    let logged = name.as_ref().map(|name| scores(run_dir, name, &all)).unwrap_or_default();
    let now = unix(SystemTime::now());
    let show = |checkpoint: &Checkpoint| {
        let (step, path) = (checkpoint.step, &checkpoint.path);
        let marked =
            BestScore::read(run_dir, step).filter(|best| Some(&best.rule.name) == name.as_ref());
        let last_logged = logged.range(..=step).next_back().map(|(_, score)| *score);
        let score = marked.map(|best| (step, best.value)).or(last_logged);
        let mut kept = Vec::from_iter(checkpoint.reasons_to_keep.iter().map(|mark| mark.name()));
        if all.last().is_some_and(|last| last.step == step) {
            kept.push("last".into());
        } else if kept.is_empty() {
            kept.push("recent".into());
        }
        ShownCheckpoint {
            step,
            path: RunDir::new(path.clone()).to_string(),
            bytes: Usage::of(checkpoint.parts.iter().map(|part| &*part.path)).bytes,
            age_seconds: path
                .metadata()
                .and_then(|found| found.modified())
                .ok()
                .map(|time| (now - unix(time)).max(0.0).round()),
            score: score.map(|(_, value)| value),
            score_name: name.clone(),
            score_step: score.map(|(step, _)| step),
            kept,
        }
    };
    Ok(all.iter().map(show).collect())
}

pub fn render(all: &[ShownCheckpoint]) -> String {
    let name = all.first().and_then(|first| first.score_name.as_deref()).unwrap_or("score");
    let row = |shown: &ShownCheckpoint| {
        let mut score = shown.score.map(number).unwrap_or_default();
        // A script may count its steps from 0.
        if let Some(step) = shown.score_step.filter(|&step| step < shown.step.saturating_sub(1)) {
            score += &format!(" at step {step}");
        }
        let age = shown.age_seconds.map(span).unwrap_or_default();
        [
            shown.step.to_string(),
            byte_size(shown.bytes),
            age,
            score,
            shown.kept.join(", "),
            shown.path.clone(),
        ]
    };
    let headings = ["step", "size", "age", name, "kept as", "path"].map(String::from);
    inert(&table([headings].into_iter().chain(all.iter().map(row)).collect()))
}
