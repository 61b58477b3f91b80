//! The caches of Inductor and Triton follow a run from node to node, in one archive.
//! Whatever goes wrong here costs only a compile, so nothing fails the job.

mod archive;
mod listing;
mod old_paths;
mod packer;
pub(super) mod place;

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use self::listing::Listing;
pub(super) use self::packer::Packer;
use super::output::Output;
use super::{AgentContext, RunDirLocation, background, stage};

const UNPACK_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct CompileCache {
    /// It is on the node's own disk.
    directory: PathBuf,
    archive: PathBuf,
    /// The files of the directory that need no packing.
    packed: Listing,
}

impl CompileCache {
    /// Call it before joining: no worker starts until its node's first task has joined.
    /// Only the leader gets the cache back, to pack it, since all nodes compile the same.
    pub fn restore(
        AgentContext { placement, launch, run_dir }: AgentContext,
        directory: Option<&Path>,
        output: &mut Output,
    ) -> Option<Self> {
        if placement.local_task > 0
            || launch.location == RunDirLocation::Temporary
            || place::is_chosen_by_user()
        {
            return None;
        }
        let (directory, archive) = (directory?.to_owned(), place::archive(launch, run_dir));
        let (from, to) = (archive.clone(), directory.clone());
        let timeout = UNPACK_TIMEOUT.min(launch.options.job.join_timeout / 4);
        let is_stopped = || stage::check_signals().is_err();
        let unpacked =
            background::within_unless(timeout, is_stopped, move || archive::unpack(&from, &to));
        if placement.agent() > 0 || is_stopped() {
            return None;
        }
        let unpacked = unpacked.unwrap_or(Err(io::ErrorKind::TimedOut.into()));
        let packed = unpacked.unwrap_or_else(|why| {
            let archive = archive.display();
            output.warn(&format!("the workers compile afresh, without {archive}: {why}"));
            Listing::new()
        });
        if !packed.is_empty() {
            output.say("restored the compilers' caches");
        }
        Some(Self { directory, archive, packed })
    }
}
