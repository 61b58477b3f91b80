//! What `ddpl clean` may remove from a run that is over.

use std::io;
use std::path::{Path, PathBuf};

use ddpl_shared::error::{Context, Result};
use ddpl_shared::run_dir::checkpoints::ListedCheckpoint;
use ddpl_shared::run_dir::files::{self, PARTIAL_PREFIX};
use ddpl_shared::run_dir::kept::Mark;
use ddpl_shared::run_dir::{RunDir, names};

use super::{Checkpoint, Writer, manifest};

#[derive(Default)]
pub struct Cleaning {
    pub checkpoints: Vec<Checkpoint>,
    /// What killed saves have left.
    pub partials: Vec<PathBuf>,
    pub compile_caches: Option<PathBuf>,
    /// Why others stay that a user would expect to go.
    pub remarks: Vec<String>,
}

/// ddpl cannot judge a script's own format, but has published it only once it was whole.
fn is_whole(checkpoint: &Checkpoint) -> bool {
    match checkpoint.writer() {
        Writer::Resume => manifest::check_all(&checkpoint.path).is_ok(),
        Writer::Trainer => ddpl_trainer::export_weights(&checkpoint.path, &mut io::sink()).is_ok(),
        Writer::Script => true,
        Writer::Unknown => false,
    }
}

fn has_only_own_files(part: &ListedCheckpoint) -> bool {
    let ranks = manifest::read(&part.path).map_or(0, |checksums| checksums.len());
    let own = (0..ranks).map(|rank| manifest::rank_file(&part.path, rank));
    let own = Vec::from_iter(own.chain([manifest::path(&part.path)]));
    names::list(&part.path)
        .is_ok_and(|names| names.iter().all(|name| own.contains(&part.path.join(name))))
}

/// The parts of other series with the same step are left alone.
fn own_parts(checkpoint: &Checkpoint) -> Vec<ListedCheckpoint> {
    let (writer, mut parts) = (checkpoint.writer(), checkpoint.parts.clone());
    parts.retain(|part| match writer {
        Writer::Resume => has_only_own_files(part),
        Writer::Trainer => part.path == checkpoint.path,
        Writer::Script => checkpoint.recorded.contains(&part.path),
        Writer::Unknown => false,
    });
    parts
}

impl Cleaning {
    pub fn plan(run_dir: &RunDir) -> Result<Self> {
        let (mut plan, mut all) = (Self::default(), super::list(run_dir)?);
        for directory in [run_dir.path().into(), run_dir.checkpoints()] {
            let mut names = names::list(&directory).unwrap_or_default();
            names.retain(|name| name.as_encoded_bytes().starts_with(PARTIAL_PREFIX.as_bytes()));
            plan.partials.extend(names.iter().map(|name| directory.join(name)));
        }
        plan.compile_caches = Some(run_dir.compile_caches()).filter(|path| path.exists());
        let may_go =
            |checkpoint: &Checkpoint| !checkpoint.is(Mark::Pinned) && !checkpoint.is(Mark::Best);
        // The last is the one that a resume would take.
        while let Some(last) = all.pop()
            && all.iter().any(may_go)
            && !is_whole(&last)
        {
            plan.remarks.push(format!(
                "step {} is damaged or not ddpl's, so the one before stays too",
                last.step
            ));
        }
        for mut checkpoint in all.into_iter().filter(may_go) {
            checkpoint.parts = own_parts(&checkpoint);
            if checkpoint.parts.is_empty() {
                plan.remarks.push(format!(
                    "step {} stays, since ddpl may not have written all of it",
                    checkpoint.step
                ));
            } else {
                plan.checkpoints.push(checkpoint);
            }
        }
        Ok(plan)
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let parts = self.checkpoints.iter().flat_map(|checkpoint| &checkpoint.parts);
        parts.map(|part| &*part.path).chain(self.other_paths())
    }

    fn other_paths(&self) -> impl Iterator<Item = &Path> {
        self.partials.iter().chain(&self.compile_caches).map(PathBuf::as_path)
    }

    pub fn carry_out(&self, run_dir: &RunDir) -> Result<()> {
        let attempt = |path: &Path| format!("cannot remove {}", path.display());
        for part in self.checkpoints.iter().flat_map(|checkpoint| &checkpoint.parts) {
            part.retire(run_dir).or_failed(attempt(&part.path))?;
        }
        self.other_paths().try_for_each(|path| files::remove(path).or_failed(attempt(path)))
    }
}
