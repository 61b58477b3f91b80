//! What agents and their leader say to each other. Both ends are the same version of ddpl.

use std::net::IpAddr;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::failure::Failure;
use super::layout::{RankAssignment, TaskResources};
use super::signal::Signal;
use crate::channel::Metrics;

/// From an agent to the leader.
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
    /// A worker reports its steps on the channel.
    UsesChannel,
    /// Whether a worker without the channel has shown that it handles the notice.
    CanSave {
        rank: u32,
        can_save: bool,
    },
    /// Steps wait for their answers now; this is the highest that has had one.
    Held {
        attempt: u32,
        highest: Option<u64>,
    },
    Saved {
        rank: u32,
        step: u64,
        waits: bool,
        error: Option<String>,
    },
    /// From rank 0 only.
    Began {
        step: u64,
        total: Option<u64>,
    },
    /// From rank 0 only, whose agent is in the leader's process.
    Stepped {
        step: u64,
    },
    Log {
        step: u64,
        values: Metrics,
    },
    Phase {
        rank: u32,
        name: Option<String>,
        seconds: Option<u32>,
    },
    Put {
        key: String,
        value: String,
    },
    Get {
        rank: u32,
        key: String,
    },
    Exited {
        rank: u32,
        ending: ExitKind,
    },
    Failed(Failure),
    /// A signal has stopped the worker, or let it go on.
    Paused {
        rank: u32,
        is_paused: bool,
    },
    Snapshot {
        rank: u32,
        snapshot: WorkerSnapshot,
    },
    /// Some of a worker's processes have outlived SIGKILL.
    Leftovers,
    /// Every process that this agent started is gone.
    Done,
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
    /// In a sleep that no signal ends.
    InKernel,
    Stopped,
}

/// How a worker that did not fail came to exit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ExitKind {
    Finished,
    /// It was told to stop.
    Stopped,
    /// It died of a signal that stops the job.
    Killed(Signal),
}

/// From the leader to an agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    Pong,
    Start(StartOrder),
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
    /// Every rank has saved.
    Release {
        stop: bool,
    },
    Value {
        rank: u32,
        value: String,
    },
    /// Report where each worker is.
    Inspect,
    Abort,
    /// The run is over. The leader has yet to print its last words, and answers no more pings.
    Ended {
        code: u8,
    },
    Exit,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StartOrder {
    pub assignments: Vec<RankAssignment>,
    /// How often this run has started its workers before.
    pub attempt: u32,
    pub lost_nodes: Vec<usize>,
    pub ranks_on_node: Range<u32>,
    /// In Slurm's notation. A list for each agent would grow with the square of the job.
    pub workers_per_node: String,
    /// Where another node reached the leader, or loopback if there is none.
    pub leader_address: IpAddr,
    pub master_addr: String,
    pub master_port: u16,
    pub run: u32,
}
