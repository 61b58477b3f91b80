//! The stages of writing a checkpoint of `ddpl.resume`. The files are the same as those that
//! `_resume/checkpoint.py` writes without an agent.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use super::rank_file::{Digests, RankCopy};
use crate::job::protocol::{WriteOrder, WriteStage};
use crate::record::RunDir;
use crate::record::files::{PARTIAL_PREFIX, sync_directory};

const FORMAT: u32 = 1;
const KEEP: usize = 3;

pub struct WriteJob {
    order: WriteOrder,
    checkpoints: PathBuf,
    partial: PathBuf,
    /// Each with its rank.
    copies: Vec<(u32, Arc<File>)>,
}

impl WriteJob {
    pub fn new(
        order: WriteOrder,
        run: u32,
        run_dir: &RunDir,
        copies: Vec<(u32, Arc<File>)>,
    ) -> Self {
        let checkpoints = run_dir.checkpoints();
        let partial = checkpoints.join(format!("{PARTIAL_PREFIX}run-{run}-write-{}", order.number));
        Self { order, checkpoints, partial, copies }
    }

    pub fn number(&self) -> u32 {
        self.order.number
    }

    pub fn run(&self) -> io::Result<Vec<(u32, u32)>> {
        match &self.order.stage {
            WriteStage::Write => return self.write_all(),
            WriteStage::Digest => self.list_first_ranks_tensors()?,
            WriteStage::Publish { step, checksums } => self.publish(*step, checksums)?,
            WriteStage::Discard => fs::remove_dir_all(&self.partial)?,
        }
        Ok(Vec::new())
    }

    fn digests_path(&self) -> PathBuf {
        self.partial.join("digests.json")
    }

    fn rank_path(&self, rank: u32) -> PathBuf {
        self.partial.join(format!("rank-{rank}.safetensors"))
    }

    /// In a file, since through the leader the list would be sent once for each agent.
    fn list_first_ranks_tensors(&self) -> io::Result<()> {
        let (_, slot) = self.copies.iter().find(|it| it.0 == 0).ok_or(io::ErrorKind::NotFound)?;
        fs::create_dir_all(&self.partial)?;
        fs::write(self.digests_path(), serde_json::to_vec(&RankCopy::read(slot)?.digests()?)?)
    }

    fn write_one(&self, rank: u32, slot: &File) -> io::Result<(u32, u32)> {
        let mut elsewhere = Digests::new();
        if rank > 0 {
            let list = fs::read(self.digests_path()).map_err(|why| self.not_shared(why))?;
            elsewhere = serde_json::from_slice(&list)?;
        }
        Ok((rank, RankCopy::read(slot)?.write(&self.rank_path(rank), &elsewhere)?))
    }

    fn not_shared(&self, why: io::Error) -> io::Error {
        let directory = self.checkpoints.display();
        io::Error::other(format!("the ranks do not all see the same {directory}: {why}"))
    }

    fn write_all(&self) -> io::Result<Vec<(u32, u32)>> {
        fs::create_dir_all(&self.partial)?;
        thread::scope(|scope| {
            let threads = Vec::from_iter(self.copies.iter().map(|(rank, slot)| {
                thread::Builder::new().spawn_scoped(scope, || self.write_one(*rank, slot))
            }));
            let join = |thread: io::Result<thread::ScopedJoinHandle<_>>| {
                thread?.join().unwrap_or(Err(io::ErrorKind::Other.into()))
            };
            threads.into_iter().map(join).collect()
        })
    }

    /// Oldest first, each with its step and, for a second save of that step, its number.
    fn up_to(&self, last: u64) -> io::Result<Vec<((u64, u64), PathBuf)>> {
        let mut found =
            Vec::from_iter(fs::read_dir(&self.checkpoints)?.flatten().filter_map(|entry| {
                let name = entry.file_name();
                let numbers = name.to_str()?.strip_prefix("step-")?;
                let (step, again) = numbers.split_once('.').unwrap_or((numbers, "0"));
                let key = (step.parse().ok()?, again.parse().ok()?);
                (key.0 <= last).then(|| (key, entry.path()))
            }));
        found.sort();
        Ok(found)
    }

    fn publish(&self, step: u64, checksums: &[u32]) -> io::Result<()> {
        for rank in 0..checksums.len() as u32 {
            fs::metadata(self.rank_path(rank)).map_err(|why| self.not_shared(why))?;
        }
        if checksums.len() > 1 {
            fs::remove_file(self.digests_path())?;
        }
        let mut manifest = File::create(self.partial.join("manifest.json"))?;
        let text = format!("{{\"ddpl_resume_format\": {FORMAT}, \"crc32\": {checksums:?}}}\n");
        manifest.write_all(text.as_bytes())?;
        manifest.sync_all()?;
        sync_directory(&self.partial)?;
        let earlier = self.up_to(step)?;
        let name = match earlier.last() {
            Some(&((same, again), _)) if same == step => {
                format!("step-{step}.{}", again.saturating_add(1))
            }
            _ => format!("step-{step}"),
        };
        fs::rename(&self.partial, self.checkpoints.join(name))?;
        sync_directory(&self.checkpoints)?;
        for (_, old) in earlier.iter().rev().skip(KEEP - 1) {
            // Out of sight first: half a directory would pass for a checkpoint. The save is done
            // even if this fails.
            let _ = fs::rename(old, &self.partial).and_then(|()| fs::remove_dir_all(&self.partial));
        }
        Ok(())
    }
}
