//! One checkpoint of which several ranks may each write a part, and when it is whole.
//!
//! No rank says that it has no part. So the checkpoint is whole once every rank has either written
//! one, or has been seen past the place where it would have.

use std::collections::{BTreeMap, BTreeSet};

/// How far the ranks of a generation have got.
#[derive(Default)]
pub struct RankProgress {
    pub ranks: u32,
    pub reached: BTreeMap<u32, u64>,
    pub finished: BTreeSet<u32>,
    /// They have exited because they were told to.
    pub stopped: BTreeSet<u32>,
}

pub struct Gathering {
    pub step: u64,
    /// The last step that its first writer had reported.
    pub position: Option<u64>,
    pub writing: BTreeSet<u32>,
    pub done: BTreeSet<u32>,
    pub parts: BTreeMap<u32, String>,
    pub has_failed: bool,
    /// All ranks are known to be past it, whatever their steps say.
    pub is_passed: bool,
}

impl Gathering {
    pub fn new(step: u64, position: Option<u64>) -> Self {
        let (writing, done, parts) = Default::default();
        Self { step, position, writing, done, parts, has_failed: false, is_passed: false }
    }

    pub fn has_met(&self, rank: u32) -> bool {
        self.writing.contains(&rank) || self.done.contains(&rank)
    }

    /// The ranks that may yet add a part. `usual` are those that wrote the checkpoint before.
    pub fn awaited<'a>(
        &'a self,
        progress: &'a RankProgress,
        usual: &'a BTreeSet<u32>,
    ) -> impl Iterator<Item = u32> + 'a {
        // Without steps, nothing but the last checkpoint shows who writes.
        let follows_usual = self.position.is_none() && !usual.is_empty();
        (0..progress.ranks).filter(move |rank| {
            let is_past = self.is_passed
                || progress.reached.get(rank).copied() > self.position
                || progress.finished.contains(rank)
                // A stop may have come between a rank and its part.
                || ((follows_usual || progress.stopped.contains(rank)) && !usual.contains(rank));
            self.writing.contains(rank) || !(is_past || self.done.contains(rank))
        })
    }
}
