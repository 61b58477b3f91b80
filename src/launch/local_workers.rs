//! An agent's workers, and what it keeps for them from one generation to the next.

use std::io;

use ddpl_shared::channel::memory::{MemoryReply, MemoryRequest};
use ddpl_shared::channel::{Reply, Request};
use ddpl_shared::run_dir::checkpoints::{DEFAULT_KEEP, Publisher};
use mio::{Registry, Token};

use super::background::BackgroundTasks;
use super::compile_cache::{CompileCache, Packer};
use super::memory_saves::MemorySlots;
use super::output::Output;
use super::poll_source::PollSource;
use super::process::environment::SpawnContext;
use super::process::private_dir::PrivateDir;
use super::process::warm::{self, WarmPython};
use super::process::worker::WorkerProcesses;
use super::sampler::Sampler;
use super::stage::StagedData;
use super::{AgentContext, store};
use crate::job::agent::{WorkerCommand, WorkerEvent};
use crate::job::protocol::{StartOrder, StoreOrder, WriteOrder};
use crate::performance::sample::Sample;

pub(super) struct LocalWorkers<'a> {
    context: AgentContext<'a>,
    background: BackgroundTasks,
    pub processes: WorkerProcesses,
    slots: MemorySlots,
    warm: Option<WarmPython>,
    sampler: Sampler,
    private: PrivateDir,
    staged: Option<StagedData>,
    /// The first start hands it to the packer.
    cache: Option<CompileCache>,
    pub packer: Option<Packer>,
    /// It is known from the first start on.
    run: u32,
}

impl<'a> LocalWorkers<'a> {
    pub fn new(
        context: AgentContext<'a>,
        private: PrivateDir,
        staged: Option<StagedData>,
        cache: Option<CompileCache>,
        background: BackgroundTasks,
    ) -> io::Result<Self> {
        let sampler = Sampler::start(context.placement.host(), &background)?;
        if private.python_path.is_some() {
            store::listen(&private.store_socket(), background.clone())?;
        }
        let (processes, slots, warm, packer, run) = Default::default();
        Ok(Self {
            context,
            background,
            processes,
            slots,
            warm,
            sampler,
            private,
            staged,
            cache,
            packer,
            run,
        })
    }

    pub fn spawn(
        &mut self,
        start: &StartOrder,
        registry: &Registry,
        output: &mut Output,
    ) -> io::Result<()> {
        let (AgentContext { placement, launch, run_dir }, private) = (self.context, &self.private);
        let staged = self.staged.as_ref().map(|data| &*data.path);
        let context = SpawnContext { launch, placement, run_dir, private, staged, start };
        self.run = start.run;
        self.slots.workers_start(start);
        self.sampler.workers_start(start, placement, private);
        self.processes = WorkerProcesses::spawn(&context, self.warm.as_ref(), registry)?;
        if let Some(cache) = self.cache.take() {
            self.packer = Packer::start(cache, self.background.clone());
        }
        if start.generation == 1 && launch.program.options.restarts_warm {
            match WarmPython::start(&context, &self.background) {
                Ok(warm) => self.warm = warm,
                Err(why) => output.warn(&warm::cold_start_warning(why)),
            }
        }
        Ok(())
    }

    pub fn poll(
        &mut self,
        token: Token,
        registry: &Registry,
        output: &mut Output,
    ) -> Vec<WorkerEvent> {
        let mut events = self.processes.poll(token, registry, output);
        for event in &mut events {
            if let WorkerEvent::Request(Request::Memory(MemoryRequest::Copy { room, .. })) = event {
                *room = self.slots.room();
            }
        }
        if matches!(PollSource::of(token).0, PollSource::Keeper) {
            self.sampler.watch(self.processes.keepers());
        }
        events
    }

    pub fn perform(&mut self, index: usize, command: WorkerCommand) {
        // A warm Python that hangs would hold the worker's socket for ever.
        if command == WorkerCommand::Kill && self.processes.is_pending(index) {
            self.warm = None;
        }
        self.processes.perform(index, command);
    }

    pub fn open_slots(&mut self, index: usize, newest: Option<usize>) {
        let reply = Reply::Memory(MemoryReply::Opened { newest });
        self.processes.reply_with_files(index, &reply, self.slots.open(index));
    }

    pub fn write(&mut self, order: WriteOrder) -> io::Result<()> {
        let keep = self.context.launch.options.job.keep.newest.unwrap_or(DEFAULT_KEEP);
        self.slots.write(order, self.publisher(), keep, &self.background)
    }

    pub fn store(&self, order: StoreOrder) -> io::Result<()> {
        store::perform(order, self.publisher(), &self.background)
    }

    fn publisher(&self) -> Publisher {
        Publisher { run_dir: self.context.run_dir.clone(), run: self.run }
    }

    /// `found` is from the sampler's thread.
    pub fn sample(&mut self, found: Option<Sample>) -> Sample {
        let sample = self.sampler.complete(found);
        if let Some(memory) = sample.memory {
            self.slots.note_use(memory);
        }
        sample
    }
}
