//! What agents and their leader say to each other. Both ends are the same version of ddpl.
//!
//! A generation is one set of workers, from their start until a restart replaces them.

use std::io;
use std::net::IpAddr;

use ddpl_shared::channel::Request;
use ddpl_shared::channel::memory::MemoryReply;
use ddpl_shared::channel::store::{SeriesName, StoreReply, StoreRequest};
use serde::{Deserialize, Serialize};

use super::failure::Failure;
use super::layout::{RankAssignment, TaskResources};
use super::signal::Signal;
use crate::performance::sample::Sample;

/// An agent sends these to the leader.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    Join {
        agent: usize,
        task: TaskResources,
    },
    Ping,
    Signalled(Signal),
    /// A second Ctrl-C.
    ForceStop,
    /// It is about the generation with this number.
    Workers(u32, WorkerReport),
    /// A stage of the write with this number has ended.
    Written(u32, WriteResult),
    /// The [`StoreOrder`] with this number has been carried out.
    Stored(u32, StoreReply),
    /// No state machine sends it or sees it.
    Sample(Box<Sample>),
}

/// The ranks whose files were written, each with its checksum.
pub type WriteResult = Result<Vec<(u32, u32)>, WriteError>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum WriteError {
    Failed(String),
    /// This trained tensor is not finite.
    Diverged(String),
}

impl From<io::Error> for WriteError {
    fn from(error: io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum WorkerReport {
    /// A worker reports its steps on the channel.
    UsesChannel,
    /// What this rank said on the channel. Only rank 0's `Begin` and `Step` are passed on.
    Request(u32, Request),
    Store(StoreCall),
    /// Where a rank has started, once it has taken a step or has ended without any.
    Started(RankStart),
    /// This rank has finished that step. Only after [`WorkerOrder::ReportSteps`].
    Reached(u32, u64),
    /// Whether this rank, without the channel, has shown that it handles the notice.
    CanSave(u32, bool),
    /// This rank has been told to save now.
    Saving(u32),
    /// Steps wait for their answers now; this is the highest that has had one.
    Held(Option<u64>),
    /// Rank 0 has finished this step, which may have to be kept. All ranks wait there for a `Pass`.
    AtGate {
        step: u64,
        is_milestone: bool,
    },
    Exited(u32, ExitKind),
    Failed(Failure),
    /// Whether a signal has stopped this rank, or let it go on.
    Paused(u32, bool),
    Snapshot(u32, WorkerSnapshot),
    /// Some of a worker's processes have outlived SIGKILL.
    Leftovers,
    /// Every process that this agent started is gone.
    Done,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoreCall {
    /// Tells the agent whom to answer.
    pub ticket: u64,
    /// The last step that the rank has reported.
    pub position: Option<u64>,
    pub request: StoreRequest,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankStart {
    pub rank: u32,
    /// It comes from the rank's last `begin`.
    pub after: Option<u64>,
    pub first_step: Option<u64>,
}

/// Where a worker of a hung job is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WorkerSnapshot {
    pub step: Option<u64>,
    pub state: ProcessState,
    /// Python's, with the innermost frame last.
    pub stack: Vec<String>,
}

/// The most telling state among a worker's processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ProcessState {
    Ordinary,
    /// It is in a sleep that no signal ends.
    InKernel,
    Stopped,
    /// It is at the prompt of Python's debugger.
    InDebugger,
}

/// How a worker that did not fail came to exit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ExitKind {
    Finished,
    /// It was told to stop, and chose its moment.
    Stopped,
    /// What ddpl sent has ended it, wherever it was.
    Interrupted,
    /// It died of a signal that stops the job.
    Killed(Signal),
}

/// The leader sends these to an agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    Pong,
    Start(StartOrder),
    /// It is for the generation with this number.
    Workers(u32, WorkerOrder),
    Write(WriteOrder),
    Store(StoreOrder),
    /// The answer to the [`StoreCall`] with this ticket.
    StoreReply(u64, StoreReply),
    /// The run is over, with this exit code. The leader has yet to print its last words, and
    /// answers no more pings.
    Ended(u8),
    Exit,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum WorkerOrder {
    /// Give the notice to workers that do not use the channel.
    Stop,
    /// The run is over whatever happens: workers that cannot save get this signal.
    Forward(Signal),
    Hold,
    /// Ends a hold. The first step past `after` is saved.
    Save {
        after: Option<u64>,
        stop: bool,
    },
    /// Opens the gates up to this step.
    Pass(u64),
    /// Every rank has saved.
    Release {
        stop: bool,
    },
    /// What this rank asked for.
    Value(u32, String),
    /// The answer that all workers wait for.
    Memory(MemoryReply),
    /// Whether to report the steps of all ranks.
    ReportSteps(bool),
    /// Report where each worker is.
    Inspect,
    Abort,
}

/// Takes a copy in the workers' slots a stage closer to the disk. It may outlast those workers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WriteOrder {
    /// Counts this run's writes.
    pub number: u32,
    pub slot: usize,
    pub stage: WriteStage,
}

/// All but `Write` are for rank 0's agent alone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum WriteStage {
    /// Lists rank 0's tensors, so that the other ranks can leave out those that are the same.
    Digest,
    Write,
    Publish {
        step: u64,
        checksums: Vec<u32>,
    },
    Discard,
}

/// Work on the checkpoints that a script writes itself. It may outlast the workers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoreOrder {
    /// Counts this run's orders.
    pub number: u32,
    pub series: SeriesName,
    pub work: StoreWork,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "action")]
pub enum StoreWork {
    FindNewest,
    /// Several parts are directories, and are put together.
    Publish {
        step: u64,
        parts: Vec<String>,
        /// A part may yet be missing, so one more of the older ones is kept.
        is_unsure: bool,
    },
    /// Adds to a directory that is published already, unless that has been pruned.
    Add {
        step: u64,
        parts: Vec<String>,
    },
    Discard {
        parts: Vec<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StartOrder {
    pub assignments: Vec<RankAssignment>,
    /// Counts the starts of this run's workers, from 1.
    pub generation: u32,
    pub lost_nodes: Vec<usize>,
    pub ranks_on_node: Vec<u32>,
    /// It is in Slurm's notation. A list for each agent would grow with the square of the job.
    pub workers_per_node: String,
    /// Where another node reached the leader, or loopback if there is none.
    pub leader_address: IpAddr,
    pub master_addr: String,
    pub master_port: u16,
    pub run: u32,
    /// `--on-resume` passes it on. The leader looks, so that all ranks get the same.
    pub checkpoint: Option<String>,
    /// The slot in which the last workers have left the newest state.
    pub copy: Option<usize>,
}

impl StartOrder {
    /// torchrun counts from 0.
    pub fn attempt(&self) -> u32 {
        self.generation - 1
    }
}
