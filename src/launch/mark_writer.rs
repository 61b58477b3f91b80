//! Carrying out the leader's changes to the marks of checkpoints. It waits for the disk.

use std::io;

use ddpl_shared::run_dir::RunDir;
use ddpl_shared::run_dir::kept::Mark;

use crate::job::leader::MarkChange;

pub fn change_marks(run_dir: &RunDir, step: u64, change: MarkChange) -> io::Result<()> {
    match change {
        MarkChange::Keep { is_milestone, best } => {
            if is_milestone {
                Mark::Milestone.set(run_dir, step)?;
            }
            best.map_or(Ok(()), |best| best.mark(run_dir))
        }
        MarkChange::NotBest => Mark::Best.remove(run_dir, step),
    }
}
