//! The launch options that the state machines decide by.

use std::ops::RangeInclusive;
use std::time::Duration;

use ddpl_shared::run_dir::kept::KeepRules;
use serde::{Deserialize, Serialize};

use super::layout::Nproc;
use super::signal::Signal;

#[derive(Clone, Serialize, Deserialize)]
pub struct JobOptions {
    pub nproc: Nproc,
    /// The job may shrink to the first of these.
    pub nodes: Option<RangeInclusive<usize>>,
    pub join_timeout: Duration,
    /// How long a node may be silent.
    pub node_timeout: Duration,
    pub lead: Option<Duration>,
    pub checkpoint_every: Duration,
    /// This is the time between copies that stay in memory.
    pub copy_every: Option<Duration>,
    pub keep: KeepRules,
    pub exit_timeout: Duration,
    pub hang_timeout: Duration,
    pub is_hang_fatal: bool,
    pub max_restarts: u32,
    pub notice: Signal,
    pub requeue: RequeueMode,
    pub max_requeues: Option<u32>,
    pub is_chained: bool,
    /// It is known in advance for the trainer.
    pub expects_channel: bool,
    /// `--on-resume` is given, so each start waits for a search.
    pub finds_checkpoint: bool,
}

impl JobOptions {
    /// Returns nothing unless the job has a range of nodes.
    pub fn least_nodes(&self) -> Option<usize> {
        self.nodes.as_ref().filter(|nodes| nodes.start() < nodes.end()).map(|nodes| *nodes.start())
    }

    pub fn forbids_requeue(&self) -> bool {
        self.requeue == RequeueMode::Never || self.max_requeues == Some(0) || self.is_chained
    }

    pub fn may_shrink(&self) -> bool {
        self.least_nodes().is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RequeueMode {
    Auto,
    Always,
    Never,
}

impl RequeueMode {
    pub fn parse(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(Self::Auto),
            "always" => Ok(Self::Always),
            "never" => Ok(Self::Never),
            _ => Err("expected auto, always or never".into()),
        }
    }
}
