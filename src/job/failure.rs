//! A worker's failure, and the one report that the job prints about it.

use std::fmt;

use ddpl_shared::error::node_fault::NodeFault;
use ddpl_shared::error::{Error, ErrorKind, exit};
use serde::{Deserialize, Serialize};

use super::signal::Signal;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum WorkerStatus {
    Code(i32),
    Signal(Signal),
    /// The program could not be run.
    NotStarted(String),
    /// The process that watched it was killed.
    #[default]
    Unknown,
    /// It is still running, but broke the channel's rules.
    Misbehaved(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub rank: u32,
    pub status: WorkerStatus,
    /// The worker's own explanation, from the channel.
    pub message: Option<String>,
    /// It has said that running again would not help.
    pub is_final: bool,
    /// They come from the error that it recorded, or else of its stderr.
    pub last_lines: Vec<String>,
    pub is_recorded: bool,
    pub symptom: Symptom,
}

/// What a failed worker's words show. They are read outside the state machines, since a trace
/// hides them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Symptom {
    pub node_fault: Option<NodeFault>,
    /// The one line that says most about the failure.
    pub cause: Option<String>,
    /// A checksum that is the same for the same error on another rank or node.
    pub gist: String,
    /// The OOM killer has struck while it ran, and it or a child of it was killed.
    pub is_out_of_memory: bool,
}

impl WorkerStatus {
    /// A peer's death makes a worker exit or abort, but never gets it killed or makes it crash.
    pub fn is_certainly_a_cause(&self) -> bool {
        matches!(self, Self::Signal(signal) if ![Signal::TERM, Signal::ABRT, Signal::PIPE].contains(signal))
    }
}

impl fmt::Display for WorkerStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code) => write!(f, "exited with status {code}"),
            Self::Signal(signal) => write!(f, "was killed by {signal}"),
            Self::NotStarted(why) => write!(f, "could not start {why}"),
            Self::Unknown => f.write_str("lost the ddpl process that watched it"),
            Self::Misbehaved(how) => f.write_str(how),
        }
    }
}

impl Failure {
    pub fn new(rank: u32, status: WorkerStatus) -> Self {
        Self { rank, status, ..Self::default() }
    }

    fn is_bad_input(&self) -> bool {
        let seems_so = self.status == WorkerStatus::Code(exit::BAD_INPUT.into())
            || matches!(self.status, WorkerStatus::NotStarted(_));
        // If the job ends for a GPU that cannot be used, it is the user who must act.
        seems_so && self.symptom.node_fault.is_none_or(|fault| fault == NodeFault::Gpu)
    }

    /// Returns whether running again would fail again.
    pub fn is_permanent(&self) -> bool {
        let is_inputs = self.is_bad_input() && self.symptom.node_fault.is_none();
        is_inputs || self.is_final || matches!(self.status, WorkerStatus::Misbehaved(_))
    }

    pub fn report(&self, host: &str) -> Error {
        let what = format!("rank {} on {host} {}", self.rank, self.status);
        let mut error = match &self.message {
            Some(message) => Error::failed(message).note(format_args!("({what})")),
            None if self.last_lines.is_empty() => Error::failed(what),
            None => {
                let source = if self.is_recorded {
                    "the error that it recorded"
                } else {
                    "its last lines of stderr"
                };
                Error::failed(what).quote(source, &self.last_lines)
            }
        };
        if self.symptom.is_out_of_memory {
            error = error
                .note("the kernel's OOM killer ended it, or a child of it")
                .help("raise --mem, or use smaller batches or fewer loader workers");
        } else if self.status == WorkerStatus::Signal(Signal::KILL) {
            error = error.help(
                "if nobody killed it, it ran out of memory: ask for more, or use smaller batches",
            );
        }
        if self.is_bad_input() { error.of_kind(ErrorKind::Input) } else { error }
    }
}
