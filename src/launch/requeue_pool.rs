//! One call that requeues many elements of an array. Under `rl_enable`, hundreds that each ask for
//! themselves would not all be answered before their limit.
//!
//! An element that is ready for its requeue leaves a file beside its run directory, and whichever
//! gets through to Slurm names them all.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ddpl_shared::run_dir::names;

use super::{AgentContext, background};
use crate::cluster::slurm::controller::{self, BURST_OF_REQUEUES, SlurmError, seems_down};

/// An element renews its file at each attempt. An older one is from a run that is gone, and with a
/// call's timeout this is still less than Slurm's usual pause before the next run.
const FRESH_FOR: Duration = Duration::from_secs(60);
/// The requeue does not depend on the disk.
pub(super) const DISK_TIMEOUT: Duration = Duration::from_secs(2);
/// A command sleeps this long when Slurm first turns it away.
const FIRST_BACK_OFF: Duration = Duration::from_secs(1);
const DONE: &str = "done";

#[derive(Clone)]
pub(super) struct RequeuePool {
    directory: PathBuf,
    array: u32,
    /// Its name is the element's index and its count of requeues.
    own: PathBuf,
}

impl RequeuePool {
    pub fn of(AgentContext { placement, run_dir, .. }: AgentContext) -> Option<Self> {
        let job = placement.job.as_ref()?;
        let is_large = job.place_in_array.is_some_and(|place| place.count > BURST_OF_REQUEUES);
        let (array, index) = job.array.filter(|_| is_large)?;
        let directory = run_dir.path().parent()?.join(format!(".requeue-{array}"));
        Some(Self { own: directory.join(format!("{index}-{}", job.requeues)), directory, array })
    }

    /// Returns whether Slurm is slow to answer this user.
    pub fn requeue(&self, id: &str) -> Result<bool, SlurmError> {
        let was_done = || self.on_disk(Self::take_done) == Some(true);
        if was_done() {
            return Ok(true);
        }
        let others = self.on_disk(Self::join).unwrap_or_default();
        let start = Instant::now();
        let mut is_shared = !others.is_empty();
        let mut answer = match (is_shared, index_of(&self.own)) {
            (true, Some(own)) => {
                let indices = others.iter().filter_map(|path| index_of(path)).chain([own]);
                let list = Vec::from_iter(indices.map(|index| index.to_string())).join(",");
                controller::requeue(&format!("{}_[{list}]", self.array))
            }
            _ => controller::requeue(id),
        };
        // The refusal may be for another element.
        if is_shared && answer.as_ref().is_err_and(|error| !seems_down(error.text())) {
            (answer, is_shared) = (controller::requeue(id), false);
        }
        match answer {
            Ok(()) => {
                let told = if is_shared { others } else { Vec::new() };
                self.on_disk(move |pool| pool.leave(&told));
                Ok(is_shared || start.elapsed() >= FIRST_BACK_OFF)
            }
            Err(_) if was_done() => Ok(true),
            Err(error) => Err(error),
        }
    }

    fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> Option<T> {
        let pool = self.clone();
        background::within(DISK_TIMEOUT, move || work(&pool))?.ok()
    }

    /// Returns the files of the others that are ready. Both times are by the file server's clock.
    fn join(&self) -> io::Result<Vec<PathBuf>> {
        fs::create_dir_all(&self.directory)?;
        fs::write(&self.own, "ready\n")?;
        let now = self.own.metadata()?.modified()?;
        let mut others = Vec::new();
        for path in names::list(&self.directory)?.iter().map(|name| self.directory.join(name)) {
            let Ok(written) = path.symlink_metadata().and_then(|file| file.modified()) else {
                continue;
            };
            if now.duration_since(written).is_ok_and(|age| age > FRESH_FOR) {
                let _ = fs::remove_file(path);
            } else if path != self.own && path.extension().is_none() {
                others.push(path);
            }
        }
        Ok(others)
    }

    /// Tells `others` that they are requeued. The last to leave removes the directory.
    pub fn leave(&self, others: &[PathBuf]) -> io::Result<()> {
        for path in others {
            let _ = fs::rename(path, path.with_extension(DONE));
        }
        let _ = [self.own.clone(), self.own.with_extension(DONE)].map(fs::remove_file);
        fs::remove_dir(&self.directory)
    }

    fn take_done(&self) -> io::Result<bool> {
        let is_done = names::exists(&self.own.with_extension(DONE))?;
        if is_done {
            let _ = self.leave(&[]);
        }
        Ok(is_done)
    }
}

fn index_of(path: &Path) -> Option<u32> {
    path.file_name()?.to_str()?.split_once('-')?.0.parse().ok()
}
