//! Asking Slurm about a job, and requeueing it. These calls block, so the launcher runs them on
//! threads. The commands inherit its blocked signals and so survive the TERM that ends a job.

use std::io::ErrorKind;
use std::process::Command;
use std::thread;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::hostlist;
use crate::subprocess;

/// Slurm's default `SlurmdTimeout`, and its time between pings. A job that is requeued before Slurm
/// knows of a dead node starts no sooner, and under 22.05 it comes back without its GPUs.
pub const NODE_DOWN_TIMEOUT: Duration = Duration::from_secs(7 * 60);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);
const REQUEUE_ATTEMPTS: u32 = 5;
/// None of these holds free text, unlike the output of `scontrol show job`.
const FIELDS: &str =
    "State:|,Reason:|,RestartCnt:|,PreemptTime:|,StartTime:|,EndTime:|,Requeue:|,BatchFlag:|";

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
    pub time: Option<TimeLimit>,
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SlurmError {
    /// The command is not installed, as in most containers.
    Unavailable(String),
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RequeueResult {
    Done,
    /// The job had been cancelled, or had passed its limit.
    TooLate,
    Refused(String),
}

pub enum QueueState {
    /// With Slurm's reason.
    Waiting(String),
    Cancelled,
    Over,
}

fn ask_squeue(id: &str, fields: &str) -> Result<String, SlurmError> {
    let mut squeue = Command::new("squeue");
    squeue
        .args(["--noheader", "--states=all", "--jobs", id, "--Format", fields])
        .env("SLURM_TIME_FORMAT", "%s");
    // The user's defaults could filter the job out.
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SQUEUE_"))
    {
        squeue.env_remove(name);
    }
    run(squeue)
}

/// Nothing unless the job is running, and Slurm says so.
pub fn running_nodes(id: &str) -> Option<Vec<String>> {
    let text = ask_squeue(id, "State:|,NodeList:|").ok()?;
    let lists = text.lines().map(|line| line.strip_prefix("RUNNING|")?.strip_suffix('|'));
    hostlist::expand(&lists.collect::<Option<Vec<_>>>()?.join(",")).ok()
}

/// For a job in which ddpl is not running. Nothing if Slurm cannot be asked.
pub fn queued(id: &str) -> Option<QueueState> {
    let text = match ask_squeue(id, FIELDS) {
        Err(SlurmError::Failed(why)) if why.contains("Invalid job id") => String::new(),
        answer => answer.ok()?,
    };
    let waiting = text.lines().find_map(|line| {
        let mut fields = line.split('|').map(str::trim);
        match (fields.next()?, fields.next()?) {
            ("PENDING", "None") => Some("pending".into()),
            ("PENDING", reason) => Some(format!("pending: {reason}")),
            ("RUNNING" | "CONFIGURING", _) => Some("starting".into()),
            (state @ ("COMPLETING" | "SUSPENDED" | "REQUEUED"), _) => Some(state.to_lowercase()),
            _ => None,
        }
    });
    let over = if text.starts_with("CANCELLED") { QueueState::Cancelled } else { QueueState::Over };
    Some(waiting.map_or(over, QueueState::Waiting))
}

pub fn status(id: &str) -> Result<JobStatus, SlurmError> {
    let text = ask_squeue(id, FIELDS)?;
    parse(&text, SystemTime::now())
        .ok_or_else(|| SlurmError::Failed(format!("squeue answered {text:?}")))
}

/// Whether the given run of a job still has processes, if Slurm's word settles it.
pub fn is_alive(id: &str, requeues: u32) -> Option<bool> {
    match status(id) {
        Ok(status) if status.phase == JobState::Completing => None,
        Ok(status) if status.phase == JobState::Idle || status.requeues > requeues => Some(false),
        // A suspended job shows no other sign of life.
        Ok(status) => (status.phase == JobState::Suspended).then_some(true),
        Err(SlurmError::Failed(why)) if why.contains("Invalid job id") => Some(false),
        Err(_) => None,
    }
}

/// `Incomplete` makes the controller skip a job that is no longer running. Without it, a requeue
/// would bring back a cancelled job; with it, a retry cannot requeue twice.
pub fn requeue(id: &str, requeues: u32) -> RequeueResult {
    let mut attempts = 0;
    loop {
        let mut scontrol = Command::new("scontrol");
        scontrol.args(["requeue", "Incomplete", id]);
        attempts += 1;
        match run(scontrol) {
            // Its exit status does not say whether it acted.
            Ok(_)
                if status(id).is_ok_and(|status| {
                    status.requeues <= requeues && status.phase != JobState::Running
                }) =>
            {
                return RequeueResult::TooLate;
            }
            Ok(_) => return RequeueResult::Done,
            Err(SlurmError::Failed(_)) if attempts < REQUEUE_ATTEMPTS => {
                thread::sleep(Duration::from_millis(500))
            }
            Err(SlurmError::Failed(why) | SlurmError::Unavailable(why)) => {
                return RequeueResult::Refused(why);
            }
        }
    }
}

/// A heterogeneous job has a line for each component, and ends with the first of them.
fn parse(text: &str, now: SystemTime) -> Option<JobStatus> {
    let mut components = text.lines().filter_map(|line| parse_line(line, now));
    let first = components.next()?;
    Some(components.fold(first, |job, component| JobStatus {
        preempted: job.preempted || component.preempted,
        time: job.time.into_iter().chain(component.time).min_by_key(|time| time.left),
        ..job
    }))
}

fn parse_line(line: &str, now: SystemTime) -> Option<JobStatus> {
    let fields: Vec<_> = line.split('|').map(str::trim).collect();
    let [state, reason, requeues, preempt_time, start, end, may_requeue, batch, ..] = fields[..]
    else {
        return None;
    };
    Some(JobStatus {
        phase: match state {
            "RUNNING" | "CONFIGURING" | "RESIZING" | "SIGNALING" => JobState::Running,
            "SUSPENDED" | "STOPPED" => JobState::Suspended,
            "COMPLETING" => JobState::Completing,
            _ => JobState::Idle,
        },
        hit_time_limit: reason == "TimeLimit",
        requeues: requeues.parse().ok()?,
        preempted: preempt_time.parse::<u64>().is_ok_and(|time| time > 0),
        time: start
            .parse()
            .ok()
            .zip(end.parse().ok())
            .and_then(|(start, end)| TimeLimit::between(start, end, now)),
        may_requeue: may_requeue != "0",
        is_batch: batch != "0",
    })
}

fn run(command: Command) -> Result<String, SlurmError> {
    subprocess::output(command, COMMAND_TIMEOUT).map_err(|error| match error.kind() {
        ErrorKind::NotFound => SlurmError::Unavailable(error.to_string()),
        _ => SlurmError::Failed(error.to_string()),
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
        let running = JobStatus {
            phase: JobState::Running,
            hit_time_limit: false,
            requeues: 0,
            preempted: false,
            time: time(60, 50),
            may_requeue: true,
            is_batch: true,
        };
        assert_eq!(parse("RUNNING|None|0|N/A|1000|1060|1|1|\n", now), Some(running));
        assert_eq!(
            parse("COMPLETING|TimeLimit|2|N/A|1000|NONE|0|0|\n", now),
            Some(JobStatus {
                phase: JobState::Completing,
                hit_time_limit: true,
                requeues: 2,
                time: None,
                may_requeue: false,
                is_batch: false,
                ..running
            })
        );
        assert_eq!(
            parse("RUNNING|None|0|N/A|1000|1060|1|1|\nRUNNING|None|0|1005|1000|1025|1|1|\n", now),
            Some(JobStatus { preempted: true, time: time(25, 15), ..running })
        );
        assert_eq!(parse("", now), None);
    }
}
