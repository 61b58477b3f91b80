//! What agents and their leader say to each other. Both ends are the same version of ddpl.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::failure::Failure;
use super::layout::{Seat, Task};
use super::signal::Signal;
use crate::channel::Metrics;

/// From an agent to the leader.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    Join {
        agent: usize,
        task: Task,
    },
    Signalled(Signal),
    /// A second Ctrl-C.
    Impatient,
    /// A worker reports its steps on the channel.
    UsesChannel,
    /// Whether a worker without the channel has shown that it handles the notice.
    CanSave {
        rank: u32,
        can_save: bool,
    },
    /// Steps wait for their answers now; this is the highest that has had one.
    Held {
        highest: Option<u64>,
    },
    Saved {
        rank: u32,
        step: u64,
        waits: bool,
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
    /// From rank 0 only.
    Phase {
        name: Option<String>,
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
        ending: Ending,
    },
    Failed(Failure),
    /// Every process that this agent started is gone.
    Done,
}

/// How a worker that did not fail came to exit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    Finished,
    /// It was told to stop.
    Stopped,
    /// It died of a signal that stops the job.
    Killed(Signal),
}

/// From the leader to an agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    Start(Start),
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
    Abort,
    Exit {
        code: u8,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Start {
    pub seats: Vec<Seat>,
    pub workers_per_node: Vec<usize>,
    /// Where another node reached the leader, or loopback if there is none.
    pub leader_address: IpAddr,
    pub master_addr: String,
    pub master_port: u16,
    pub run: u32,
}
