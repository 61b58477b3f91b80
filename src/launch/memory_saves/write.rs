//! The stages of writing a checkpoint of `ddpl.resume`. The files are the same as those that
//! `_resume/checkpoint.py` writes without an agent.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use ddpl_shared::run_dir::checkpoints::{CheckpointSeries, Publisher};
use ddpl_shared::run_dir::files::{self, PARTIAL_PREFIX, read_if_present, sync_directory};
use ddpl_shared::run_dir::names;

use super::rank_file::{Digests, RankCopy};
use crate::checkpoints::manifest;
use crate::job::protocol::{WriteError, WriteOrder, WriteResult, WriteStage};

pub struct WriteJob {
    order: WriteOrder,
    publisher: Publisher,
    keep: usize,
    partial: PathBuf,
    copies: Vec<(u32, Arc<File>)>,
}

impl WriteJob {
    pub fn new(
        order: WriteOrder,
        publisher: Publisher,
        keep: usize,
        copies: Vec<(u32, Arc<File>)>,
    ) -> Self {
        let name = format!("{PARTIAL_PREFIX}run-{}-write-{}", publisher.run, order.number);
        let partial = publisher.run_dir.checkpoints().join(name);
        Self { order, publisher, keep, partial, copies }
    }

    pub fn number(&self) -> u32 {
        self.order.number
    }

    pub fn run(&self, warn: impl FnOnce(String)) -> WriteResult {
        match &self.order.stage {
            WriteStage::Write => return self.write_all(),
            WriteStage::Digest => self.list_first_ranks_tensors()?,
            WriteStage::Publish { step, checksums } => {
                if let Some(warning) = self.publish(*step, checksums)? {
                    warn(warning);
                }
            }
            WriteStage::Discard => fs::remove_dir_all(&self.partial)?,
        }
        Ok(Vec::new())
    }

    fn digests_path(&self) -> PathBuf {
        self.partial.join("digests.json")
    }

    fn rank_path(&self, rank: u32) -> PathBuf {
        manifest::rank_file(&self.partial, rank as usize)
    }

    /// The list goes in a file, since through the leader it would be sent once for each agent.
    fn list_first_ranks_tensors(&self) -> io::Result<()> {
        let (_, slot) =
            self.copies.iter().find(|(rank, _)| *rank == 0).ok_or(io::ErrorKind::NotFound)?;
        names::create_directories(&self.partial)?;
        let digests = RankCopy::read(slot)?.digests()?;
        files::replace(&self.digests_path(), &serde_json::to_vec(&digests)?)
    }

    fn write_one(&self, rank: u32, slot: &File) -> Result<(u32, u32), WriteError> {
        let mut elsewhere = Digests::new();
        if rank > 0 {
            let list = read_if_present(&self.digests_path())?.ok_or_else(|| self.not_shared())?;
            elsewhere = serde_json::from_slice(&list).map_err(io::Error::from)?;
        }
        Ok((rank, RankCopy::read(slot)?.write(&self.rank_path(rank), &elsewhere)?))
    }

    fn not_shared(&self) -> io::Error {
        let directory = self.publisher.run_dir.checkpoints();
        io::Error::other(format!("the ranks do not all see the same {}", directory.display()))
    }

    fn write_all(&self) -> WriteResult {
        names::create_directories(&self.partial)?;
        thread::scope(|scope| {
            let threads = Vec::from_iter(self.copies.iter().map(|(rank, slot)| {
                thread::Builder::new().spawn_scoped(scope, || self.write_one(*rank, slot))
            }));
            let join = |thread: io::Result<thread::ScopedJoinHandle<_>>| {
                thread?.join().unwrap_or(Err(io::Error::from(io::ErrorKind::Other).into()))
            };
            threads.into_iter().map(join).collect()
        })
    }

    fn publish(&self, step: u64, checksums: &[u32]) -> io::Result<Option<String>> {
        for rank in 0..checksums.len() as u32 {
            if !names::exists(&self.rank_path(rank))? {
                return Err(self.not_shared());
            }
        }
        if checksums.len() > 1 {
            fs::remove_file(self.digests_path())?;
        }
        manifest::write(&self.partial, checksums)?;
        sync_directory(&self.partial)?;
        let series = CheckpointSeries::of_resume(&self.publisher.run_dir, self.keep);
        series.publish(&self.partial, step, &self.publisher)
    }
}
