//! What goes into the leader, and what comes out.

use ddpl_shared::channel::Metrics;
use ddpl_shared::error::{Error, ErrorKind};
use ddpl_shared::run_dir::events::{History, RunEvent, RunOutcome};
use ddpl_shared::run_dir::kept::BestScore;
use ddpl_shared::run_dir::time_request::TimeRequest;
use serde::{Deserialize, Serialize};

use crate::cluster::slurm::ArrayPlace;
use crate::cluster::slurm::controller::{JobStatus, SlurmError, TimeLimit};
use crate::cluster::slurm::submitted::Submitted;
use crate::job::attempt::{Attempt, LastStatus};
use crate::job::layout::RankAssignment;
use crate::job::options::JobOptions;
use crate::job::protocol::{Order, Report};
use crate::job::verdict::{Facts, Verdict};

#[derive(Serialize, Deserialize)]
pub struct LeaderSettings {
    pub nodes: Vec<String>,
    /// The node of each agent.
    pub agent_nodes: Vec<usize>,
    pub options: JobOptions,
    pub job: Option<JobInfo>,
    pub allow_changes: bool,
    pub history: History,
}

#[derive(Serialize, Deserialize)]
pub struct JobInfo {
    /// ddpl runs beside the job's own work, and leaves its fate alone.
    pub is_login: bool,
    pub id: String,
    pub requeues: u32,
    pub place_in_array: Option<ArrayPlace>,
    /// It comes from the environment, until Slurm answers.
    pub time: Option<TimeLimit>,
}

#[derive(Serialize, Deserialize)]
pub enum LeaderInput {
    Report(usize, Report),
    Lost(usize),
    Status(Result<JobStatus, SlurmError>),
    Attempted(Attempt),
    /// The end of [`LeaderAction::LookUpSubmission`].
    LookedUp(Result<Submitted, SlurmError>),
    /// The end of [`LeaderAction::RequestTime`].
    TimeRequested(Result<(), SlurmError>),
    /// The clock has left out some time, which Slurm may have counted.
    Woke,
    /// The user has run `ddpl cancel`.
    Cancel,
    /// The user has run `ddpl stacks`.
    AskForStacks,
    /// The end of [`LeaderAction::FindCheckpoint`].
    FoundCheckpoint(Result<FoundCheckpoint, Error>),
    /// The end of [`MarkChange::Keep`] for this step.
    Marked(u64),
    /// The run directory cannot be used.
    Refuse(Error),
    /// [`LeaderAction::Start`] could not be carried out.
    NotStarted(Error),
}

#[derive(Serialize)]
pub enum LeaderAction {
    /// Find the workers' address and port, and send each agent its ranks.
    Start(StartPlan),
    /// Look for the checkpoint that `--on-resume` is to name.
    FindCheckpoint,
    ChangeMarks(u64, MarkChange),
    HangUp(usize),
    Tell(usize, Order),
    Broadcast(Order),
    AskSlurm,
    /// Make an [`Attempt`], with Slurm's last answer.
    AttemptVerdict(Facts, LastStatus),
    LookUpSubmission {
        time_min: Option<u32>,
    },
    RequestTime(TimeRequest),
    Record(RunEvent),
    /// Traces show this text, so it must not quote a worker or a user.
    Say(String),
    Warn(String),
    /// Work goes on after this step, up to that total.
    Began(u64, Option<u64>),
    Stepped(u64),
    ShowStacks(String),
    Log {
        step: u64,
        values: Metrics,
    },
    /// Tell every agent to exit. The last action.
    End(Conclusion),
}

#[derive(Serialize)]
pub enum MarkChange {
    Keep { is_milestone: bool, best: Option<BestScore> },
    NotBest,
}

#[derive(Serialize)]
pub struct StartPlan {
    pub generation: u32,
    /// These two are indexed by agent.
    pub assignments: Vec<Vec<RankAssignment>>,
    pub agent_nodes: Vec<usize>,
    pub gpus: u32,
    pub lost_nodes: Vec<usize>,
    pub copy: Option<usize>,
    pub checkpoint: Option<String>,
}

#[derive(Serialize)]
pub struct Conclusion {
    pub outcome: RunOutcome,
    pub code: u8,
    pub remark: Option<String>,
    /// It is printed last.
    pub error: Option<Error>,
    /// If the error is a worker's, this is the line of that worker's that says most.
    pub cause: Option<String>,
}

impl Conclusion {
    /// A refusal to requeue is the error, if there is no other.
    pub fn of(Verdict { outcome, code, remark, .. }: Verdict, error: Option<Error>) -> Self {
        match (outcome, remark, error) {
            (RunOutcome::Failed, Some(text), None) => {
                Self::failed(Error::new(ErrorKind::Exit(code), text))
            }
            (_, remark, error) => Self { outcome, code, remark, error, cause: None },
        }
    }

    pub fn failed(error: Error) -> Self {
        let (outcome, code) = (RunOutcome::Failed, error.code());
        Self { outcome, code, remark: None, error: Some(error), cause: None }
    }
}

/// What `--on-resume` has found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FoundCheckpoint {
    pub path: Option<String>,
    pub warnings: Vec<String>,
}
