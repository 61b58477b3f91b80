//! One copy into memory by all ranks: they ask for a slot, and then say that they have filled it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use ddpl_shared::channel::memory::MemoryRequest;

#[derive(Default)]
pub struct CopyRound {
    pub step: u64,
    waiting: BTreeSet<u32>,
    pub needs: BTreeMap<usize, NodeNeed>,
    /// It is absent until the leader grants one.
    pub slot: Option<usize>,
    /// When ddpl asked for this save, if it did.
    pub asked_at: Option<Instant>,
    /// The slowest rank has paused for this long.
    pub pause: Duration,
    pub waits_for_disk: bool,
    pub error: Option<String>,
}

/// These are bytes, for all of a node's workers together.
#[derive(Clone, Copy)]
pub struct NodeNeed {
    pub copy: u64,
    pub room: u64,
}

impl CopyRound {
    pub fn hear(&mut self, rank: u32, node: usize, request: MemoryRequest) {
        match request {
            MemoryRequest::Copy { step, bytes, room } => {
                let need = self.needs.entry(node).or_insert(NodeNeed { copy: 0, room });
                need.copy = need.copy.saturating_add(bytes);
                (need.room, self.step) = (need.room.min(room), step);
            }
            MemoryRequest::Copied { seconds, waits, error } => {
                let pause = Duration::try_from_secs_f64(seconds.min(1e6)).unwrap_or_default();
                (self.pause, self.waits_for_disk) = (self.pause.max(pause), waits);
                self.error = self.error.take().or(error);
            }
            MemoryRequest::Open => return,
        }
        self.waiting.insert(rank);
    }

    pub fn is_waiting_with(&self, ranks: usize) -> bool {
        ranks > 0 && self.waiting.len() == ranks
    }

    pub fn grant(&mut self, slot: usize) {
        (self.slot, self.waiting) = (Some(slot), BTreeSet::new());
    }
}
