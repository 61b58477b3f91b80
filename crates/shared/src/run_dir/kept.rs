//! Which checkpoints are kept beside the newest. Each reason is a file `kept/MARK-STEP`, so whoever
//! prunes needs only a listing, and a later run with other options keeps them too.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{RunDir, files, names};

const FORMAT: u32 = 1;
/// A best's save may be on its way to the disk still, so the marks before it must stay for a while.
const BESTS_MARKED: usize = 4;

/// `--keep`, `--keep-every` and `--keep-best`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KeepRules {
    pub newest: Option<usize>,
    pub every: Option<u64>,
    pub best: Option<ScoreRule>,
}

impl KeepRules {
    /// A program may report only some steps, and then the first that is due stands in.
    pub fn is_milestone(&self, step_before: Option<u64>, step: u64) -> bool {
        let before = step_before.unwrap_or(step.saturating_sub(1));
        self.every.is_some_and(|every| step.checked_div(every) > before.checked_div(every))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ScoreRule {
    pub name: String,
    pub is_max: bool,
}

impl ScoreRule {
    /// Less is better.
    pub fn cost(&self, value: f64) -> f64 {
        if self.is_max { -value } else { value }
    }
}

/// What a best's mark holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BestScore {
    #[serde(flatten)]
    pub rule: ScoreRule,
    pub value: f64,
    pub step: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    Best,
    Milestone,
    Pinned,
    /// `--on-checkpoint` has started for this step, or has ended. These keep nothing.
    Calling,
    Called,
}

impl Mark {
    const ALL: [Self; 5] = [Self::Best, Self::Milestone, Self::Pinned, Self::Calling, Self::Called];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn path(self, run_dir: &RunDir, step: u64) -> PathBuf {
        run_dir.kept().join(format!("{}-{step}", self.name()))
    }

    pub fn set(self, run_dir: &RunDir, step: u64) -> io::Result<()> {
        files::replace(&self.path(run_dir, step), &[])
    }

    pub fn remove(self, run_dir: &RunDir, step: u64) -> io::Result<()> {
        let path = self.path(run_dir, step);
        if names::exists(&path)? { files::remove(&path) } else { Ok(()) }
    }
}

impl BestScore {
    /// The marks of later steps are from work that was given up. The best by another rule gets a pin.
    pub fn mark(&self, run_dir: &RunDir) -> io::Result<()> {
        let last = Marks::read(run_dir)?.steps(Mark::Best).pop();
        if let Some(other) =
            last.and_then(|step| Self::read(run_dir, step)).filter(|last| last.rule != self.rule)
        {
            Mark::Pinned.set(run_dir, other.step)?;
        }
        let mut record = serde_json::json!(self);
        record["format"] = FORMAT.into();
        files::replace(&Mark::Best.path(run_dir, self.step), format!("{record}\n").as_bytes())?;
        let marked = Marks::read(run_dir)?.steps(Mark::Best);
        let (earlier, later) = marked.split_at(marked.partition_point(|&step| step <= self.step));
        let outdated = &earlier[..earlier.len().saturating_sub(BESTS_MARKED)];
        outdated.iter().chain(later).try_for_each(|&step| Mark::Best.remove(run_dir, step))
    }

    pub fn read(run_dir: &RunDir, step: u64) -> Option<Self> {
        serde_json::from_slice(&files::read_if_present(&Mark::Best.path(run_dir, step)).ok()??).ok()
    }
}

#[derive(Default)]
pub struct Marks(BTreeSet<(Mark, u64)>);

impl Marks {
    pub fn read(run_dir: &RunDir) -> io::Result<Self> {
        let names = names::list(&run_dir.kept())?;
        let marks = names.iter().filter_map(|name| {
            let (word, step) = name.to_str()?.split_once('-')?;
            Some((Mark::ALL.into_iter().find(|mark| mark.name() == word)?, step.parse().ok()?))
        });
        Ok(Self(marks.collect()))
    }

    pub fn has(&self, mark: Mark, step: u64) -> bool {
        self.0.contains(&(mark, step))
    }

    /// The lowest comes first.
    pub fn steps(&self, mark: Mark) -> Vec<u64> {
        self.0.range((mark, 0)..=(mark, u64::MAX)).map(|&(_, step)| step).collect()
    }

    /// A mark is made before its save, and each best beats those before. So the best checkpoint is
    /// the last of the `saved` steps that has the mark.
    pub fn best_among(&self, saved: impl IntoIterator<Item = u64>) -> Option<u64> {
        saved.into_iter().filter(|&step| self.has(Mark::Best, step)).max()
    }

    pub fn reasons_to_keep(&self, step: u64, best: Option<u64>) -> Vec<Mark> {
        let marks =
            [Mark::Milestone, Mark::Pinned].into_iter().filter(|&mark| self.has(mark, step));
        (best == Some(step)).then_some(Mark::Best).into_iter().chain(marks).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_milestone_is_the_first_reported_step_that_is_due() {
        let rules = KeepRules { every: Some(10), ..KeepRules::default() };
        let steps =
            [(None, 0), (None, 10), (None, 11), (Some(8), 12), (Some(10), 19), (Some(9), 35)];
        let found = steps.map(|(before, step)| rules.is_milestone(before, step));
        assert_eq!(found, [false, true, false, true, false, true]);
    }
}
