//! Asking Slurm about a job, and requeueing it.

use std::thread;
use std::time::{Duration, SystemTime};

use ddpl_shared::run_dir::time_request::TimeRequest;
use serde::{Deserialize, Serialize};

use super::command::{self, rows};
use super::options::minutes;
use super::preemption::{self, PreemptRules};
use super::{caller, hostlist};

pub use super::command::{SlurmError, seems_down};

/// Slurm's default `SlurmdTimeout`, and its time between pings. A job that is requeued before Slurm
/// knows of a dead node starts no sooner, and under 22.05 it comes back without its GPUs.
pub const NODE_DOWN_TIMEOUT: Duration = Duration::from_secs(7 * 60);
/// So many jobs can requeue with the 30 calls that `rl_enable` answers at once.
pub const BURST_OF_REQUEUES: u32 = 5;
pub(super) const ACCOUNTING_LAG_SECONDS: u32 = 5;
/// None of these holds free text, unlike the output of `scontrol show job`.
const FIELDS: [&str; 12] = [
    "State",
    "Reason",
    "RestartCnt",
    "PreemptTime",
    "StartTime",
    "EndTime",
    "Requeue",
    "BatchFlag",
    "TimeLimit",
    "MinTime",
    "SubmitTime",
    "EligibleTime",
];
/// A job in any state but these may yet run.
const ENDS: [&str; 10] = [
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "REVOKED",
    "TIMEOUT",
];
const HOLDS: [&str; 3] = ["REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum JobState {
    Running,
    Suspended,
    /// Its processes are being ended.
    Completing,
    /// Pending or over: it has no processes.
    Idle,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobStatus {
    pub phase: JobState,
    pub hit_time_limit: bool,
    pub requeues: u32,
    pub preempted: bool,
    /// It is asked only once it is preempted.
    pub rules: Option<PreemptRules>,
    pub time: Option<TimeLimit>,
    /// A heterogeneous job has none, and neither has one without a limit.
    pub request: Option<TimeRequest>,
    /// The Unix times between which this run waited in the queue.
    pub wait: Option<(u64, u64)>,
    pub may_requeue: bool,
    pub is_batch: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TimeLimit {
    pub whole: Duration,
    pub left: Duration,
}

impl TimeLimit {
    /// Slurm gives a job that has none a year.
    pub fn is_real(&self) -> bool {
        self.whole < Duration::from_secs(365 * 24 * 3600)
    }

    pub fn between(start: u64, end: u64, now: SystemTime) -> Option<Self> {
        let (start, end) =
            (Duration::from_secs(start), Duration::from_secs(u32::try_from(end).ok()?.into()));
        Some(Self {
            whole: end.checked_sub(start)?,
            left: end.saturating_sub(now.duration_since(SystemTime::UNIX_EPOCH).ok()?),
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum QueueState {
    /// It holds Slurm's reason, and the Unix time since which only the cluster has kept the job pending.
    Waiting(String, Option<u64>),
    /// It waits for `scontrol release`.
    Held(String),
    Suspended,
    Cancelled,
    Over,
}

impl QueueState {
    pub fn is_over(&self) -> bool {
        matches!(self, Self::Cancelled | Self::Over)
    }
}

/// A job that need not be this process's own.
#[derive(Clone, Copy)]
pub struct OtherJob<'a> {
    pub id: &'a str,
    /// It is absent for this machine's own cluster.
    pub cluster: Option<&'a str>,
    /// Slurm may hide another user's job, and then answers as for one that is over.
    pub is_this_users: bool,
}

impl OtherJob<'_> {
    fn ask(&self, fields: &[&str]) -> Result<String, SlurmError> {
        let cluster =
            Vec::from_iter(self.cluster.into_iter().flat_map(|name| ["--clusters", name]));
        ask_squeue(self.id, fields, &cluster)
    }
}

pub(super) fn ask_squeue(id: &str, fields: &[&str], more: &[&str]) -> Result<String, SlurmError> {
    let format = command::format(fields);
    caller::run("squeue", &[&["--noheader", "--states=all", "--jobs", id, &format], more].concat())
}

/// Returns nothing unless the job is running, and Slurm says so.
pub fn running_nodes(id: &str) -> Option<Vec<String>> {
    let text = ask_squeue(id, &["State", "NodeList"], &[]).ok()?;
    let lists = rows(&text).map(|[state, nodes]| (state == "RUNNING").then_some(nodes));
    hostlist::expand(&lists.collect::<Option<Vec<_>>>()?.join(",")).ok()
}

/// Asks about a job in which ddpl is not running. Returns nothing if Slurm does not tell.
pub fn queued(job: OtherJob) -> Option<QueueState> {
    let text = match job.ask(&FIELDS) {
        Err(error) if error.is_unknown_job() => String::new(),
        answer => answer.ok()?,
    };
    queue_state(&text).or((job.is_this_users && text.is_empty()).then_some(QueueState::Over))
}

/// The path of the job's batch script, as sbatch was given it.
pub fn script_of(job: OtherJob) -> Option<String> {
    let text = job.ask(&["Command"]).ok()?;
    rows(&text).next().map(|[path]| path.into())
}

/// The limit in minutes, unless the job has started.
pub fn pending_limit(job: OtherJob) -> Option<u32> {
    let text = job.ask(&["State", "TimeLimit"]).ok()?;
    rows(&text).find(|[state, _]| *state == "PENDING").and_then(|[_, limit]| minutes(limit))
}

/// An array has a line for each element, and is over when all are.
fn queue_state(text: &str) -> Option<QueueState> {
    let all = || rows::<{ FIELDS.len() }>(text);
    let [state, reason, .., eligible] =
        all().find(|[state, ..]| !ENDS.contains(state)).or(all().next())?;
    Some(state_in_queue(state, reason, eligible))
}

pub(super) fn state_in_queue(state: &str, reason: &str, eligible: &str) -> QueueState {
    let since = eligible.parse().ok().filter(|&time| time > 0);
    match (state, reason) {
        ("CANCELLED", _) => QueueState::Cancelled,
        _ if ENDS.contains(&state) => QueueState::Over,
        _ if HOLDS.contains(&state) || reason == "JobHoldMaxRequeue" => {
            QueueState::Held(reason.into())
        }
        ("SUSPENDED", _) => QueueState::Suspended,
        ("PENDING", "None") => QueueState::Waiting("pending".into(), since),
        ("PENDING", _) => QueueState::Waiting(format!("pending: {reason}"), since),
        ("RUNNING" | "CONFIGURING", _) => QueueState::Waiting("starting".into(), None),
        _ => QueueState::Waiting(state.to_lowercase(), None),
    }
}

pub fn status(id: &str) -> Result<JobStatus, SlurmError> {
    // It runs on this cluster, so squeue need not spend a call on asking for a federation.
    let text = ask_squeue(id, &FIELDS, &["--local"])?;
    let status = parse(&text, SystemTime::now())
        .ok_or_else(|| SlurmError::Failed(format!("squeue answered `{:.200}`", text.trim())))?;
    let rules = || {
        let text = ask_squeue(id, &["Partition", "QOS", "BatchFlag"], &[]).ok()?;
        let [partition, qos, batch_flag] = rows(&text).next()?;
        preemption::ask(partition, qos, batch_flag.parse().ok()?)
    };
    let is_in_grace_time = status.preempted && status.phase == JobState::Running;
    Ok(JobStatus { rules: is_in_grace_time.then(rules).flatten(), ..status })
}

/// Whether the given run of a job on this cluster still has processes, if Slurm's word settles it.
pub fn is_alive(id: &str, requeues: u32, is_this_users: bool) -> Option<bool> {
    match status(id) {
        Ok(status) if status.phase == JobState::Completing => None,
        Ok(status) if status.phase == JobState::Idle || status.requeues > requeues => Some(false),
        // A suspended job shows no other sign of life.
        Ok(status) => (status.phase == JobState::Suspended).then_some(true),
        Err(error) => (is_this_users && error.is_unknown_job()).then_some(false),
    }
}

/// `Incomplete` makes the controller skip a job that is no longer running. Without it, a requeue
/// would bring back a cancelled job; with it, a retry cannot requeue twice.
pub fn requeue(id: &str) -> Result<(), SlurmError> {
    caller::run("scontrol", &["requeue", "Incomplete", id]).map(drop)
}

/// A job that is over already is no error.
pub fn cancel(ids: &[&str], cluster: Option<&str>) -> Result<(), SlurmError> {
    let cluster = Vec::from_iter(cluster.into_iter().flat_map(|name| ["--clusters", name]));
    caller::run("scancel", &[&["--quiet"], &cluster[..], ids].concat()).map(drop)
}

/// Do not use it for one element of an array: Slurm 22.05 would cancel all that wait with it.
pub fn cancel_if_pending(ids: &[&str], cluster: Option<&str>) -> Result<(), SlurmError> {
    cancel(&[&["--state=PENDING"], ids].concat(), cluster)
}

/// Slurm lets the owner raise the limit only while the job waits. That leaves its age alone.
pub fn request_time(id: &str, request: TimeRequest) -> Result<(), SlurmError> {
    let (job, limit) = (format!("JobId={id}"), format!("TimeLimit={}", request.limit));
    let time_min = request.time_min.map(|minutes| format!("TimeMin={minutes}"));
    let words = ["update", &job, &limit].into_iter().chain(time_min.as_deref());
    caller::run("scontrol", &Vec::from_iter(words)).map(drop)
}

pub fn forbid_requeue(id: &str) -> Result<(), SlurmError> {
    caller::run("scontrol", &["update", &format!("JobId={id}"), "Requeue=0"]).map(drop)
}

/// The state in which a job has ended, such as `PREEMPTED`, if Slurm still knows it.
pub fn final_state(id: &str) -> Option<String> {
    let accounted = ["--noheader", "--parsable", "--allocations", "--format=State", "--jobs", id];
    let state =
        |text: String| Some(rows(&text).last().map(|[state]| state)?.split(' ').next()?.to_owned());
    let in_queue = ask_squeue(id, &["State"], &[]).ok().and_then(state);
    in_queue.or_else(|| state(caller::run("sacct", &accounted).ok()?))
}

/// Whether `scancel JOB.STEP` ended the job's last step. Only accounting tells that from a KILL.
pub fn was_step_cancelled(id: &str) -> bool {
    let ask = || {
        let arguments = ["--noheader", "--parsable", "--format=JobID,State", "--jobs", id];
        let text = caller::run("sacct", &arguments).ok()?;
        let is_step =
            |name: &str| name.rsplit_once('.').is_some_and(|(_, step)| step.parse::<u32>().is_ok());
        rows(&text).filter(|[name, _]| is_step(name)).last().map(|[_, state]| state.to_owned())
    };
    for _ in 0..ACCOUNTING_LAG_SECONDS {
        match ask() {
            Some(state) if state == "RUNNING" => thread::sleep(Duration::from_secs(1)),
            state => return state.is_some_and(|state| state.starts_with("CANCELLED by")),
        }
    }
    false
}

/// A heterogeneous job has a line for each component, and ends with the first of them.
fn parse(text: &str, now: SystemTime) -> Option<JobStatus> {
    let mut components = rows(text).filter_map(|row| parse_row(row, now));
    let first = components.next()?;
    Some(components.fold(first, |job, component| JobStatus {
        preempted: job.preempted || component.preempted,
        time: job.time.into_iter().chain(component.time).min_by_key(|time| time.left),
        request: None,
        ..job
    }))
}

fn parse_row(row: [&str; FIELDS.len()], now: SystemTime) -> Option<JobStatus> {
    let [state, reason, requeues, preempt_time, start, end, may_requeue, batch, rest @ ..] = row;
    let [limit, time_min, submitted, eligible] = rest;
    // A hold or a dependency is no wait for the cluster, but Slurm's pause after a requeue is.
    let waits_from = if requeues == "0" { eligible } else { submitted };
    let span = start.parse().ok().zip(end.parse().ok());
    Some(JobStatus {
        phase: match state {
            "SUSPENDED" | "STOPPED" => JobState::Suspended,
            "COMPLETING" => JobState::Completing,
            "PENDING" | "REQUEUED" | "REQUEUE_FED" | "EXPEDITING" | "STAGE_OUT" => JobState::Idle,
            _ if ENDS.contains(&state) || HOLDS.contains(&state) => JobState::Idle,
            _ => JobState::Running,
        },
        hit_time_limit: reason == "TimeLimit",
        requeues: requeues.parse().ok()?,
        preempted: preempt_time.parse::<u64>().is_ok_and(|time| time > 0),
        rules: None,
        time: span.and_then(|(start, end)| TimeLimit::between(start, end, now)),
        request: minutes(limit).map(|limit| TimeRequest { limit, time_min: minutes(time_min) }),
        wait: waits_from.parse().ok().zip(start.parse().ok()),
        may_requeue: may_requeue != "0",
        is_batch: batch != "0",
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_squeue_prints() {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1010);
        let time = |whole, left| {
            Some(TimeLimit { whole: Duration::from_secs(whole), left: Duration::from_secs(left) })
        };
        let row = "RUNNING|None|0|N/A|1000|1060|1|1|1:00|0:00|800|900|";
        let running = JobStatus {
            phase: JobState::Running,
            hit_time_limit: false,
            requeues: 0,
            preempted: false,
            rules: None,
            time: time(60, 50),
            request: Some(TimeRequest { limit: 1, time_min: None }),
            wait: Some((900, 1000)),
            may_requeue: true,
            is_batch: true,
        };
        assert_eq!(parse(&format!("{row}\n"), now), Some(running));
        assert_eq!(
            parse("COMPLETING|TimeLimit|2|N/A|1000|NONE|0|0|1-02:00:00|5:00|800|900|\n", now),
            Some(JobStatus {
                phase: JobState::Completing,
                hit_time_limit: true,
                requeues: 2,
                time: None,
                request: Some(TimeRequest { limit: 1560, time_min: Some(5) }),
                wait: Some((800, 1000)),
                may_requeue: false,
                is_batch: false,
                ..running
            })
        );
        assert_eq!(
            parse(&format!("{row}\n{}\n", row.replace("N/A|1000|1060", "1005|1000|1025")), now),
            Some(JobStatus { preempted: true, time: time(25, 15), request: None, ..running })
        );
        assert_eq!(parse("", now), None);
        let among_chatter =
            format!("note | from the site\n{}", row.replace("RUNNING", "A_NEW_STATE"));
        assert_eq!(parse(&among_chatter, now), Some(running));
    }

    #[test]
    fn only_a_known_end_means_that_a_job_is_over() {
        let read = |states: &[&str]| {
            let rows =
                states.iter().map(|state| format!("{state}|0|N/A|N/A|N/A|1|1|1:00|0:00|1|1|\n"));
            queue_state(&format!("CLUSTER: other\n{}", String::from_iter(rows))).unwrap()
        };
        for held in
            ["SPECIAL_EXIT|x", "REQUEUE_HOLD|x", "RESV_DEL_HOLD|x", "PENDING|JobHoldMaxRequeue"]
        {
            assert!(matches!(read(&[held]), QueueState::Held(_)), "{held}");
        }
        for waiting in ["REQUEUE_FED|x", "EXPEDITING|x", "A_NEW_STATE|x", "PENDING|Priority"] {
            assert!(matches!(read(&["FAILED|x", waiting]), QueueState::Waiting(..)), "{waiting}");
        }
        assert_eq!(read(&["TIMEOUT|TimeLimit"]), QueueState::Over);
        assert_eq!(read(&["CANCELLED|None"]), QueueState::Cancelled);
    }
}
