//! An agent's side of saves through memory: it holds its workers' slots, and writes them out.

mod divergence;
mod rank_file;
mod write;

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

use ddpl_shared::channel::memory::SLOTS;
use ddpl_shared::run_dir::checkpoints::Publisher;
use ddpl_shared::system::job_memory::MemoryUse;
use nix::sys::memfd::{MFdFlags, memfd_create};

use self::write::WriteJob;
use super::background::{BackgroundResult, BackgroundTasks};
use crate::job::agent::AgentInput;
use crate::job::protocol::{StartOrder, WriteOrder};

/// A slot has no name, so no other user can open it, and it goes with the last process that has it.
#[derive(Default)]
pub struct MemorySlots {
    /// They go by the worker's index, and outlast the workers.
    slots: Vec<Vec<Arc<File>>>,
    /// The lowest that was seen, had the slots been empty.
    least_room: Option<u64>,
    ranks: Vec<u32>,
    /// One thread, so that a disk that hangs collects no more of them.
    writer: Option<Sender<WriteJob>>,
}

impl MemorySlots {
    pub fn workers_start(&mut self, start: &StartOrder) {
        self.ranks = start.assignments.iter().map(|assignment| assignment.rank).collect();
        self.slots.resize_with(self.ranks.len(), Vec::new);
        if start.copy.is_none() {
            for slot in self.slots.iter().flatten() {
                let _ = slot.set_len(0);
            }
        }
    }

    fn bytes(&self) -> u64 {
        self.slots.iter().flatten().flat_map(|slot| slot.metadata()).map(|file| file.len()).sum()
    }

    pub fn note_use(&mut self, memory: MemoryUse) {
        let room = memory.room().saturating_add(self.bytes());
        self.least_room = Some(self.least_room.unwrap_or(room).min(room));
    }

    /// What would be left if the job went back to its peak, as at an evaluation or a restart.
    pub fn room(&mut self) -> u64 {
        if let Some(now) = MemoryUse::observe() {
            self.note_use(now);
        }
        self.least_room.unwrap_or(0).saturating_sub(self.bytes())
    }

    /// Returns fewer if the system refuses, and then the worker saves directly.
    pub fn open(&mut self, worker: usize) -> &[Arc<File>] {
        let Some(slots) = self.slots.get_mut(worker) else { return &[] };
        let new =
            (slots.len()..SLOTS).flat_map(|_| memfd_create("ddpl-copy", MFdFlags::MFD_CLOEXEC));
        slots.extend(new.map(|descriptor| Arc::new(descriptor.into())));
        slots
    }

    /// The result goes to the agent.
    pub fn write(
        &mut self,
        order: WriteOrder,
        publisher: Publisher,
        keep: usize,
        background: &BackgroundTasks,
    ) -> io::Result<()> {
        let copies = self.ranks.iter().zip(&self.slots);
        let copies = copies.map(|(&rank, slots)| Some((rank, slots.get(order.slot)?.clone())));
        let copies = copies.collect::<Option<_>>().ok_or(io::ErrorKind::NotFound)?;
        let job = WriteJob::new(order, publisher, keep, copies);
        let writer = match &mut self.writer {
            Some(writer) => writer,
            none => none.insert(start_writer(background.clone())?),
        };
        writer.send(job).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

fn start_writer(background: BackgroundTasks) -> io::Result<Sender<WriteJob>> {
    let (sender, jobs) = channel::<WriteJob>();
    std::thread::Builder::new().spawn(move || {
        for job in jobs {
            let warn = |text| background.send(BackgroundResult::Warning(text));
            let result = job.run(warn);
            background.send(BackgroundResult::ForAgent(AgentInput::Written(job.number(), result)));
        }
    })?;
    Ok(sender)
}
