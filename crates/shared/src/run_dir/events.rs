//! events.jsonl: what happened and why.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::kept::BestScore;
use super::time_request::{TimeHistory, TimeRequest, WholeRequest};
use super::{RunDir, files};
use crate::error::{Context, Result};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum RunEvent {
    RunStarted {
        version: String,
        job: Option<String>,
        /// The same job as `ARRAY_INDEX`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        element: Option<String>,
        requeues: u32,
        nodes: Vec<String>,
    },
    /// These files differ from those of the run before.
    CodeChanged {
        files: Vec<String>,
    },
    WorkersStarted {
        world_size: u32,
        /// All that their tasks have, used or not.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        gpus: Option<u32>,
        master_addr: String,
        master_port: u16,
        /// By `--on-resume`.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_given_a_checkpoint: bool,
    },
    TimeLimit {
        seconds: f64,
        left: f64,
        lead: f64,
    },
    /// The job waited in the queue between these Unix times.
    Queued {
        from: u64,
        to: u64,
        takes_gaps: bool,
    },
    WholeRequest(WholeRequest),
    /// Slurm has taken this for the job's next run.
    TimeRequested(TimeRequest),
    /// Only the job's first refusal is recorded.
    TimeRefused {
        message: String,
    },
    /// By this run's start-up and saves, a shorter run is not worth its start.
    ShortestGap {
        minutes: u32,
    },
    /// The workers' start-up is over.
    Working {
        step: u64,
    },
    /// The same for a script that reports no steps: its first was seen `age` seconds ago.
    StepsSeen {
        age: f64,
    },
    Phase {
        name: Option<String>,
    },
    Stopping {
        cause: String,
    },
    /// A copy in memory, made `age` seconds ago, is to go to the disk.
    Copied {
        step: u64,
        age: f64,
        /// The copies since the last such event, and the workers' pauses for them.
        count: u32,
        paused: f64,
        /// The workers wait for the disk.
        is_awaited: bool,
    },
    Saved {
        step: u64,
        seconds: f64,
        /// The part of that in which ddpl wrote a copy from memory.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        writing: Option<f64>,
    },
    SaveFailed {
        step: u64,
        message: String,
    },
    /// `--on-checkpoint` or `--on-end`.
    CommandFailed {
        message: String,
    },
    Restarting {
        cause: String,
        lost_nodes: Vec<String>,
    },
    Failed {
        message: String,
        /// If a worker has failed, this is the one line of its own that says most.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        cause: Option<String>,
    },
    AgentLost {
        node: String,
        had_joined: bool,
    },
    BadNode {
        node: String,
        reason: String,
        /// It is absent unless a worker has failed there.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        failure: Option<BlamedFailure>,
    },
    /// Its failure has followed the rank to another node.
    NodeCleared {
        node: String,
    },
    /// Slurm now keeps the job off these.
    Excluded {
        nodes: Vec<String>,
    },
    /// What is to become of a batch job. The leader's holds if it should die now.
    Verdict {
        by: Actor,
        requeue: bool,
        exit_code: u8,
    },
    /// Slurm's controller does not answer, and ddpl goes on trying.
    RequeueDelayed,
    RunEnded {
        outcome: RunOutcome,
        exit_code: u8,
        steps: Option<Steps>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlamedFailure {
    pub rank: u32,
    /// A checksum of the error.
    pub gist: String,
    /// The last that the job had reported.
    pub step: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Actor {
    Leader,
    Follower,
    BatchScript,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunOutcome {
    Finished,
    Failed,
    Requeued,
    /// Stopped, and could go on, but was not requeued.
    Unfinished,
    Cancelled,
}

/// The steps that rank 0 reported in one run, as its agent counted them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Steps {
    pub first: u64,
    pub last: u64,
    pub count: u64,
}

#[derive(Serialize, Deserialize)]
struct EventLine {
    time: String,
    run: u32,
    #[serde(flatten)]
    event: RunEvent,
}

impl RunEvent {
    pub fn into_line(self, run: u32) -> Vec<u8> {
        self.into_line_at(SystemTime::now(), run)
    }

    pub fn into_line_at(self, time: SystemTime, run: u32) -> Vec<u8> {
        let time = humantime::format_rfc3339_millis(time).to_string();
        format!("{}\n", serde_json::json!(EventLine { time, run, event: self })).into_bytes()
    }
}

pub fn append(run_dir: &RunDir, run: u32, event: RunEvent) -> std::io::Result<()> {
    files::append_line(&run_dir.events(), &event.into_line(run))
}

/// Reads each event with its time and its run. Lines that do not parse are skipped, since a kill
/// may have cut one short, and a newer ddpl may know other events.
pub fn read(run_dir: &RunDir) -> Result<Vec<(SystemTime, u32, RunEvent)>> {
    let path = run_dir.events();
    let bytes =
        files::read_if_present(&path).or_input(format_args!("cannot read {}", path.display()))?;
    let parse = |line| {
        let EventLine { time, run, event } = serde_json::from_slice(line).ok()?;
        Some((humantime::parse_rfc3339(&time).ok()?, run, event))
    };
    Ok(bytes
        .as_deref()
        .unwrap_or_default()
        .split(|&byte| byte == b'\n')
        .filter_map(parse)
        .collect())
}

/// How many saves the lead follows.
pub const RECENT_SAVES: usize = 5;

/// What earlier runs mean for this one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// How long the latest saves took, the newest last.
    pub recent_saves: Vec<Duration>,
    /// The highest step that this job has saved.
    pub highest_saved: Option<u64>,
    /// How many of this job's latest runs saved no higher step.
    pub idle_runs: u32,
    pub bad_nodes: Vec<String>,
    /// How many of those were found since the job last saved a higher step, or ran until it was stopped.
    pub fruitless_blames: u32,
    /// The failures of bad nodes that the job has yet to get past.
    pub suspects: Vec<(String, BlamedFailure)>,
    pub cleared_nodes: Vec<String>,
    /// The latest save of any job, unless the work has been finished since.
    pub last_save: Option<LastSave>,
    pub time: TimeHistory,
    /// These two are not from the events: the step of the parent's checkpoint, and the marked scores.
    pub branched_at: Option<u64>,
    pub bests: Vec<BestScore>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastSave {
    pub step: u64,
    pub is_this_jobs: bool,
    /// The workers stopped there, so the next ones can have no reason to start elsewhere.
    pub is_of_a_stop: bool,
}

impl BlamedFailure {
    pub fn is_passed_at(&self, saved: u64) -> bool {
        Some(saved) > self.step
    }
}

impl History {
    pub fn read(run_dir: &RunDir, job: Option<&str>) -> Result<Self> {
        Ok(Self::of(read(run_dir)?.into_iter().map(|(time, _, event)| (time, event)), job))
    }

    pub fn of(
        events: impl Iterator<Item = (SystemTime, RunEvent)>,
        this_job: Option<&str>,
    ) -> Self {
        let mut history = Self::default();
        let (mut is_this_job, mut is_stopping) = (false, false);
        let mut saves = Vec::new();
        for (time, event) in events {
            match event {
                RunEvent::RunStarted { job, .. } => {
                    (is_this_job, is_stopping) = (job.as_deref() == this_job, false);
                    history.idle_runs = if is_this_job { history.idle_runs + 1 } else { 0 };
                    history.time.limits.extend(is_this_job.then_some(None));
                }
                RunEvent::TimeLimit { seconds, .. } if is_this_job => {
                    if let Some(limit) = history.time.limits.last_mut() {
                        *limit = Duration::try_from_secs_f64(seconds).ok();
                    }
                }
                RunEvent::WholeRequest(whole) if is_this_job => history.time.whole = Some(whole),
                RunEvent::TimeRefused { .. } if is_this_job => history.time.was_refused = true,
                RunEvent::ShortestGap { minutes } => history.time.shortest_gap = Some(minutes),
                RunEvent::Saved { step, seconds, .. } => {
                    let took = Duration::try_from_secs_f64(seconds.min(1e6)).unwrap_or_default();
                    saves.push((time, took));
                    history.suspects.retain(|(_, failure)| !failure.is_passed_at(step));
                    history.last_save = Some(LastSave {
                        step,
                        is_this_jobs: is_this_job,
                        is_of_a_stop: is_stopping,
                    });
                    if is_this_job && Some(step) > history.highest_saved {
                        history.fruitless_blames = 0;
                        history.highest_saved = Some(step);
                        history.idle_runs = 0;
                    }
                }
                RunEvent::RunEnded { outcome: RunOutcome::Finished, .. } => {
                    (history.idle_runs, history.last_save) = (0, None)
                }
                // Another try on other nodes is no waste, and exclusions have a limit of their own.
                RunEvent::Excluded { .. } => {
                    history.idle_runs = history.idle_runs.saturating_sub(1)
                }
                RunEvent::Stopping { .. } => {
                    (history.fruitless_blames, is_stopping) = (0, true);
                    history.suspects.retain(|(_, failure)| failure.step.is_some());
                }
                RunEvent::BadNode { node, failure, .. } if is_this_job => {
                    history.fruitless_blames += 1;
                    history.suspects.extend(failure.map(|failure| (node.clone(), failure)));
                    history.cleared_nodes.retain(|cleared| *cleared != node);
                    history.bad_nodes.push(node);
                }
                RunEvent::NodeCleared { node } if is_this_job => {
                    history.bad_nodes.retain(|bad| *bad != node);
                    history.cleared_nodes.push(node);
                }
                _ => {}
            }
        }
        saves.sort_by_key(|&(time, _)| time);
        let recent = saves.drain(saves.len().saturating_sub(RECENT_SAVES)..);
        Self { recent_saves: recent.map(|(_, took)| took).collect(), ..history }
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn counts_this_jobs_runs_since_its_last_progress() {
        let run = |job: &str| RunEvent::RunStarted {
            version: String::new(),
            job: Some(job.into()),
            element: None,
            requeues: 0,
            nodes: vec![],
        };
        let saved = |step, seconds| RunEvent::Saved { step, seconds, writing: None };
        let events = [
            run("1"),
            saved(50, 9.0),
            run("2"),
            saved(10, 1.0),
            run("2"),
            saved(10, 1.0),
            run("2"),
        ];
        let of =
            |job| History::of(events.iter().map(|event| (UNIX_EPOCH, event.clone())), Some(job));
        assert_eq!((of("2").highest_saved, of("2").idle_runs), (Some(10), 2));
        assert_eq!((of("3").highest_saved, of("3").idle_runs), (None, 0));
        let left_a_node =
            [run("2"), RunEvent::Excluded { nodes: vec![] }].map(|event| (UNIX_EPOCH, event));
        assert_eq!(History::of(left_a_node.into_iter(), Some("2")).idle_runs, 0);
        assert_eq!(of("3").recent_saves, [9, 1, 1].map(Duration::from_secs));
    }

    #[test]
    fn a_slow_save_long_ago_is_forgotten() {
        let saves = [1700, 1, 2, 3, 4, 5].map(|seconds| {
            (UNIX_EPOCH, RunEvent::Saved { step: 1, seconds: f64::from(seconds), writing: None })
        });
        let recent = History::of(saves.into_iter(), None).recent_saves;
        assert_eq!(recent, [1, 2, 3, 4, 5].map(Duration::from_secs));
    }
}
