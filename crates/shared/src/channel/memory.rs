//! The messages of a save through memory. They are private to `ddpl.resume`, and may change.

use serde::{Deserialize, Serialize};

/// Each worker has this many slots, which are files in memory that its agent holds.
pub const SLOTS: usize = 2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum MemoryRequest {
    Open,
    /// Asks which slot to copy the state into.
    Copy {
        step: u64,
        bytes: u64,
        /// What the job could still take on this node at its peak. The agent fills it in.
        #[serde(default)]
        room: u64,
    },
    Copied {
        /// The worker's whole pause.
        seconds: f64,
        /// ddpl did not ask for this save, and the answer is to wait for the disk.
        waits: bool,
        error: Option<String>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum MemoryReply {
    /// The slots' descriptors come with it.
    Opened {
        /// After a restart in place, this slot has the state to go on from.
        newest: Option<usize>,
    },
    CopyInto {
        slot: usize,
    },
    /// ddpl has the copies of all ranks.
    Kept,
    /// Nothing in the slots is needed any more, and the workers must write this save themselves.
    SaveDirectly,
}
