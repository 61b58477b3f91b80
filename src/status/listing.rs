//! A line for each run, for `ddpl ls`.

use std::time::SystemTime;

use ddpl_shared::run_dir::RunDir;
use ddpl_shared::run_dir::kept::BestScore;
use ddpl_shared::text::{inert, table};
use serde::Serialize;

use super::text::{date, number};
use super::{MetricsWanted, RunState, StatusReport, curves};
use crate::cluster::slurm::queue::Queue;
use crate::record::runs::{span, unix};
use crate::record::submissions::Submission;

const HEADINGS: [&str; 9] =
    ["name", "state", "job", "step", "left", "loss", "best", "age", "remark"];
const BEST_COLUMN: usize = 6;

#[derive(Default, Serialize)]
pub struct ListedRun {
    name: String,
    run_dir: String,
    /// A directory that cannot be read has none.
    pub state: Option<RunState>,
    detail: Option<String>,
    job: Option<String>,
    step: Option<u64>,
    total: Option<u64>,
    seconds_left: Option<f64>,
    loss: Option<f64>,
    pub best: Option<BestScore>,
    /// The time of its first submission or start.
    pub created: Option<f64>,
    expected_start: Option<u64>,
}

impl ListedRun {
    pub fn read(run_dir: &RunDir, queue: &Queue) -> Self {
        let named = Self { name: run_dir.name(), run_dir: run_dir.to_string(), ..Self::default() };
        let status = match StatusReport::read_with(run_dir, MetricsWanted::Latest, &|job| {
            queue.state(job)
        }) {
            Ok(status) => status,
            Err(error) => return Self { detail: Some(error.headline().into()), ..named },
        };
        let submitted = Submission::all_jobs(run_dir).first().map(|job| unix(job.time));
        let started = status.runs.first().map(|run| run.started);
        let job = status.job_name().cloned();
        let queued = job.as_deref().filter(|_| status.state == RunState::Queued);
        Self {
            state: Some(status.state),
            detail: status.detail.clone().or(status.cause_of_failure()),
            expected_start: queued.and_then(|id| queue.expected_start(id)),
            job,
            step: status.step,
            total: status.total,
            seconds_left: status.seconds_left.filter(|_| !status.state.is_over()),
            loss: curves::loss(&status.curves).map(|curve| curve.latest),
            best: status.best,
            created: submitted.into_iter().chain(started).reduce(f64::min),
            ..named
        }
    }

    fn row(&self, now: f64) -> [String; 9] {
        let total = self.total.map(|total| format!("/{total}")).unwrap_or_default();
        let start = self.expected_start.map(|at| format!("; may start {}", date(at as f64)));
        [
            Some(self.name.clone()),
            Some(self.state.map_or("unreadable".into(), RunState::name)),
            self.job.clone(),
            self.step.map(|step| format!("{step}{total}")),
            self.seconds_left.map(span),
            self.loss.map(number),
            self.best.as_ref().map(|best| format!("{} {}", best.rule.name, number(best.value))),
            self.created.map(|at| span(now - at)),
            self.detail.clone().map(|detail| detail + &start.unwrap_or_default()),
        ]
        .map(Option::unwrap_or_default)
    }
}

pub fn render(all: &[ListedRun]) -> String {
    let now = unix(SystemTime::now());
    let rows = all.iter().map(|run| run.row(now));
    let mut rows =
        Vec::from_iter([HEADINGS.map(String::from)].into_iter().chain(rows).map(Vec::from));
    if all.iter().all(|run| run.best.is_none()) {
        rows.iter_mut().for_each(|row| _ = row.remove(BEST_COLUMN));
    }
    inert(&table(rows))
}
