//! What a script asks of ddpl about the checkpoints that it writes itself. It is private to the
//! Python package, and may change.
//!
//! Each request has a connection of its own, apart from the channel. So it can come from a thread,
//! a signal's handler or a child process.

use serde::{Deserialize, Serialize};

/// For the Python package, in [`super::env::STORE`]. Paths and names are in hex, here and
/// below, since they need not be UTF-8.
#[derive(Serialize)]
pub struct StoreAddress {
    pub socket: String,
    pub generation: u32,
    pub rank: u32,
    pub world_size: u32,
    pub run: u32,
    /// The agent's mount namespace. In another, only the run directory is known to be the same.
    pub mounts: String,
    pub run_dir: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoreRequest {
    pub generation: u32,
    pub rank: u32,
    pub series: SeriesName,
    #[serde(flatten)]
    pub action: StoreAction,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SeriesName {
    pub directory: String,
    pub suffix: String,
    pub keep: usize,
    pub numbers_repeats: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum StoreAction {
    Newest,
    /// The rank begins to write what may be its part of a directory.
    Enter {
        step: u64,
    },
    /// It has written that part, or had nothing to add, or has failed.
    Leave {
        step: u64,
        part: Option<String>,
        has_failed: bool,
    },
    /// It has written a whole checkpoint.
    Publish {
        step: u64,
        name: String,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StoreReply {
    /// The highest step that rank 0's node sees. One node answers, so that all ranks agree.
    pub newest: Option<u64>,
    pub error: Option<String>,
    pub errno: Option<i32>,
}

impl StoreReply {
    pub fn failed(error: String) -> Self {
        Self { error: Some(error), ..Self::default() }
    }
}
