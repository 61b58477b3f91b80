//! Several runs side by side: the settings that differ, and the results.

use std::collections::{BTreeMap, BTreeSet};

use ddpl_shared::error::Result;
use ddpl_shared::run_dir::RunDir;
use ddpl_shared::text::{inert, table};
use serde::Serialize;
use serde_json::Value;

use super::score::Score;
use super::text::number;
use super::{AskSlurm, MetricsWanted, RunState, StatusReport};
use crate::record::experiment::{Experiment, ExperimentKind};

const MAX_METRICS_SHOWN: usize = 6;
const NO_RESULTS: [&str; 5] = ["epoch", "lr", "images_per_s", "loss_scale", "skipped_steps"];

#[derive(Serialize)]
pub struct ComparedRun {
    #[serde(flatten)]
    pub status: StatusReport,
    /// Those that differ between the runs.
    settings: BTreeMap<String, Value>,
}

pub struct Comparison(pub Vec<ComparedRun>);

/// Takes `--lr 0.1`, `--lr=0.1` and `lr=0.1` for settings, and numbers any other word.
fn of_command(words: &[&str]) -> BTreeMap<String, Value> {
    let is_flag = |word: &str| word.starts_with('-') && word.parse::<f64>().is_err();
    let (mut words, mut settings, mut operands) = (words.iter().peekable(), BTreeMap::new(), 0);
    while let Some(word) = words.next() {
        let (name, value) = match word.split_once('=') {
            Some((name, value)) => (name.into(), value),
            None if is_flag(word) => {
                (word.to_string(), *words.next_if(|it| !is_flag(it)).unwrap_or(&"yes"))
            }
            None => {
                operands += 1;
                (
                    if operands == 1 {
                        "program".into()
                    } else {
                        format!("argument {}", operands - 1)
                    },
                    *word,
                )
            }
        };
        let earlier = settings.get(&name).and_then(Value::as_str).map(|it| format!("{it} "));
        settings.insert(name, Value::from(earlier.unwrap_or_default() + value));
    }
    settings
}

fn settings(run_dir: &RunDir) -> Option<BTreeMap<String, Value>> {
    let experiment = Experiment::recorded(run_dir)?;
    let words = experiment.identity().get("command").and_then(Value::as_array);
    let mut all = match words.filter(|_| experiment.kind == ExperimentKind::Run) {
        Some(words) => of_command(&Vec::from_iter(words.iter().filter_map(Value::as_str))),
        None => experiment.identity().clone(),
    };
    let own = std::path::absolute(run_dir.path()).ok()?;
    all.retain(|_, value| value.as_str().is_none_or(|it| !it.contains(&*own.to_string_lossy())));
    Some(all)
}

impl Comparison {
    pub fn read(run_dirs: &[RunDir], ask: AskSlurm) -> Result<Self> {
        let all = Vec::from_iter(run_dirs.iter().map(settings));
        let differs = |name: &String, value: &Value| {
            all.iter().flatten().any(|it| it.get(name) != Some(value))
        };
        let runs = run_dirs.iter().zip(&all).map(|(run_dir, own)| {
            let mut settings = own.clone().unwrap_or_default();
            settings.retain(|name, value| differs(name, value));
            Ok(ComparedRun {
                status: StatusReport::read_with(run_dir, MetricsWanted::Curves, ask)?,
                settings,
            })
        });
        runs.collect::<Result<_>>().map(Self)
    }

    /// Scores first.
    pub(super) fn metrics(&self) -> Vec<&str> {
        let all = self.0.iter().flat_map(|run| run.status.metrics.keys().map(String::as_str));
        let mut names = Vec::from_iter(BTreeSet::from_iter(all));
        names.sort_by_key(|name| (NO_RESULTS.contains(name), Score::named(name).is_none()));
        names
    }

    fn results(&self) -> Vec<&str> {
        self.metrics()
            .into_iter()
            .filter(|it| !NO_RESULTS.contains(it))
            .take(MAX_METRICS_SHOWN)
            .collect()
    }

    /// The headings, and then a row for each run.
    pub(super) fn rows(&self) -> Vec<Vec<String>> {
        let settings = BTreeSet::from_iter(
            self.0.iter().flat_map(|run| run.settings.keys().map(String::as_str)),
        );
        let metrics = self.results();
        let headings = ["name"]
            .into_iter()
            .chain(settings.iter().copied())
            .chain(["state", "step"])
            .chain(metrics.iter().copied());
        let row = |ComparedRun { status, settings: own }: &ComparedRun| {
            let plain = |value: &Value| {
                format!("{:.60}", value.as_str().map_or(value.to_string(), String::from))
            };
            let cells = [Some(status.name.clone())].into_iter();
            let cells = cells.chain(settings.iter().map(|&name| own.get(name).map(plain)));
            let cells =
                cells.chain([Some(status.state.name()), status.step.map(|it| it.to_string())]);
            let cells = cells
                .chain(metrics.iter().map(|&name| status.metrics.get(name).copied().map(number)));
            Vec::from_iter(cells.map(Option::unwrap_or_default))
        };
        [headings.map(String::from).collect()].into_iter().chain(self.0.iter().map(row)).collect()
    }

    /// The best run by each score's latest value, and what ended those that failed.
    pub(super) fn remarks(&self) -> Vec<String> {
        let all = || self.0.iter().map(|run| &run.status);
        let has_finished = all().any(|it| it.state == RunState::Finished);
        let rivals = || {
            all().filter(|it| {
                if has_finished {
                    it.state == RunState::Finished
                } else {
                    it.state != RunState::Failed
                }
            })
        };
        let shown = self.results();
        let best = shown.iter().filter_map(|&name| {
            let (word, sign) = if Score::named(name)?.is_more_better() {
                ("highest", 1.0)
            } else {
                ("lowest", -1.0)
            };
            let values = rivals()
                .filter_map(|it| Some((it, *it.metrics.get(name).filter(|it| it.is_finite())?)));
            let (best, value) = values.max_by(|a, b| (sign * a.1).total_cmp(&(sign * b.1)))?;
            let among = if has_finished { "" } else { " so far" };
            Some(format!("{word} {name}{among}: {}, in {}", number(value), best.name))
        });
        let hidden =
            self.metrics().into_iter().filter(|it| !NO_RESULTS.contains(it) && !shown.contains(it));
        let hidden = Some(Vec::from_iter(hidden).join(", ")).filter(|it| !it.is_empty());
        let failures = all()
            .filter_map(|it| Some(format!("error in {}: {}", it.name, it.cause_of_failure()?)));
        best.chain(failures)
            .chain(hidden.map(|it| format!("not in the table, but in --json: {it}")))
            .collect()
    }

    pub fn text(&self) -> String {
        let remarks = String::from_iter(self.remarks().iter().map(|line| format!("\n{line}")));
        inert(&format!("{}\n", (table(self.rows()) + &remarks).trim_end()))
    }
}
