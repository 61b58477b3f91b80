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
    /// These ranks have begun another checkpoint since it was opened.
    pub moved_on: BTreeSet<u32>,
    /// All ranks are known to be past it, whatever their steps say.
    pub is_passed: bool,
}

impl Gathering {
    pub fn new(step: u64, position: Option<u64>) -> Self {
        let (writing, done, parts, moved_on) = Default::default();
        Self { step, position, writing, done, parts, moved_on, has_failed: false, is_passed: false }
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
            let seems_past = follows_usual
                || progress.reached.get(rank).copied() > self.position
                || progress.stopped.contains(rank);
            let is_past = self.is_passed
                || progress.finished.contains(rank)
                || self.moved_on.contains(rank)
                // Its part may be with a thread, or a stop may have come first.
                || (seems_past && !usual.contains(rank));
            self.writing.contains(rank) || !(is_past || self.done.contains(rank))
        })
    }

    /// Returns whether every rank has shown that it has no more to add.
    pub fn is_certain(&self, progress: &RankProgress) -> bool {
        self.done.union(&progress.finished).count() == progress.ranks as usize
    }
}
