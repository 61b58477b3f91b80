//! An agent's workers of one generation: answering their channel, and telling them of a stop.

use std::time::{Duration, Instant};

use ddpl_shared::channel::memory::MemoryRequest;
use ddpl_shared::channel::store::{StoreReply, StoreRequest};
use ddpl_shared::channel::{self, Reply, Request};
use ddpl_shared::system::procfs::SignalSet;

use super::saves::SaveParticipant;
use super::worker::{ExitContext, ExitVerdict, RunningWorker, SignalDeath, Worker};
use super::{AgentAction, Observation, SIGNAL_SKEW, WorkerCommand, WorkerEvent, WorkerExit};
use crate::job::failure::{Failure, WorkerStatus};
use crate::job::options::JobOptions;
use crate::job::protocol::{
    ExitKind, RankStart, Report, StoreCall, WorkerOrder, WorkerReport, WorkerSnapshot,
};
use crate::job::signal::Signal;

const PROBE_INTERVAL: Duration = Duration::from_millis(100);

/// Workers go by their index, which is their place in each of these lists.
pub struct WorkerGroup {
    pub generation: u32,
    notice: Signal,
    ranks: Vec<u32>,
    workers: Vec<Worker>,
    uses_channel: Vec<bool>,
    /// Each is kept until the leader has been told.
    starts: Vec<Option<RankStart>>,
    reports_steps: bool,
    saves: SaveParticipant,
    /// The slot that the workers are to load.
    copy: Option<usize>,
    signal_deaths: Vec<SignalDeath>,
    next_probe: Option<Instant>,
    forward: Option<Signal>,
    is_stopping: bool,
    pub is_aborting: bool,
    owes_done: bool,
    pub actions: Vec<AgentAction>,
}

impl WorkerGroup {
    /// Generation 0 stands for the time before the first start.
    pub fn new(
        generation: u32,
        ranks: Vec<u32>,
        copy: Option<usize>,
        options: &JobOptions,
    ) -> Self {
        let start = |&rank| Some(RankStart { rank, after: None, first_step: None });
        Self {
            generation,
            notice: options.notice,
            workers: ranks.iter().map(|_| Worker::Running(RunningWorker::default())).collect(),
            uses_channel: vec![options.expects_channel; ranks.len()],
            starts: ranks.iter().map(start).collect(),
            reports_steps: false,
            saves: SaveParticipant::new(ranks.len(), options.keep.clone()),
            ranks,
            copy,
            signal_deaths: Vec::new(),
            next_probe: None,
            forward: None,
            is_stopping: false,
            is_aborting: false,
            owes_done: generation > 0,
            actions: Vec::new(),
        }
    }

    pub fn is_gone(&self) -> bool {
        self.signal_deaths.is_empty()
            && self.workers.iter().all(|worker| matches!(worker, Worker::Gone))
    }

    pub fn assert_invariants(&self, is_cut_off: bool) {
        let is_left_alone = self.workers.iter().any(|worker| matches!(worker, Worker::Running(_)));
        assert!(!is_left_alone || !(is_cut_off || self.is_aborting), "a worker will not be killed");
        assert!(self.owes_done != self.is_gone(), "the leader is told done too early or too late");
    }

    pub fn deadline(&self) -> Option<Instant> {
        let of_deaths = self.signal_deaths.iter().map(|death| death.until);
        let of_workers = self.workers.iter().filter_map(Worker::deadline);
        of_workers.chain(of_deaths).chain(self.next_probe).min()
    }

    pub fn advance(&mut self, now: Instant, is_stopping: bool) {
        self.is_stopping = is_stopping;
        for death in std::mem::take(&mut self.signal_deaths) {
            if is_stopping {
                let rank = death.failure.rank;
                self.report(WorkerReport::CanSave(rank, death.can_save));
                self.report(WorkerReport::Exited(rank, ExitKind::Killed(death.signal)));
            } else if now >= death.until {
                self.fail(now, death.failure);
            } else {
                self.signal_deaths.push(death);
            }
        }
        let is_probe_due = self.next_probe.take_if(|at| now >= *at).is_some() && !self.is_aborting;
        for index in 0..self.workers.len() {
            let lacks_notice =
                self.workers[index].running().is_some_and(|worker| !worker.has_notice());
            if is_probe_due && lacks_notice && !self.uses_channel[index] {
                self.command(index, WorkerCommand::Probe);
                self.next_probe = Some(now + PROBE_INTERVAL);
            }
            if self.workers[index].deadline().is_none_or(|at| now < at) {
                continue;
            } else if self.workers[index].escalate(now) {
                self.command(index, WorkerCommand::Kill);
            } else {
                self.report(WorkerReport::Leftovers);
                let rank = self.ranks[index];
                self.warn(format!("processes of rank {rank} are still there 20 s after SIGKILL"));
            }
        }
        if self.is_gone() && std::mem::take(&mut self.owes_done) {
            self.report(WorkerReport::Done);
        }
    }

    pub fn obey(&mut self, now: Instant, order: WorkerOrder) {
        let mut replies = Vec::new();
        match order {
            // Time enough to learn whether Slurm has given the workers the notice itself.
            WorkerOrder::Stop => self.next_probe = Some(now + SIGNAL_SKEW),
            WorkerOrder::Forward(signal) => self.forward = Some(signal),
            WorkerOrder::Hold => {
                let highest = self.saves.hold();
                self.report(WorkerReport::Held(highest));
            }
            WorkerOrder::Save { after, stop } => replies = self.saves.schedule(after, stop),
            WorkerOrder::Pass(step) => replies = self.saves.pass(step),
            WorkerOrder::Release { stop } => replies = self.saves.release(stop),
            WorkerOrder::Value(rank, value) => {
                let asker = self.ranks.iter().position(|&own| own == rank);
                replies.extend(asker.zip(Some(Reply::Value { value })));
            }
            WorkerOrder::Memory(reply) => {
                // A second program of this worker's must not load what is then no longer the newest.
                self.copy = None;
                replies.extend((0..self.ranks.len()).map(|index| (index, Reply::Memory(reply))))
            }
            WorkerOrder::ReportSteps(is_wanted) => {
                self.reports_steps = is_wanted;
                for index in 0..self.ranks.len() {
                    self.report_step(index);
                }
            }
            WorkerOrder::Inspect => {
                for index in 0..self.workers.len() {
                    if self.workers[index].running().is_some() {
                        self.command(index, WorkerCommand::Inspect);
                    }
                }
            }
            WorkerOrder::Abort => self.abort(now),
        }
        for (index, reply) in replies {
            self.reply(index, reply);
        }
    }

    pub fn abort(&mut self, now: Instant) {
        for index in 0..self.workers.len() {
            if !self.is_aborting && !matches!(self.workers[index], Worker::Gone) {
                self.command(index, WorkerCommand::SignalGroup(Signal::TERM));
                self.command(index, WorkerCommand::SignalGroup(Signal::CONT));
                // A client of the channel ignores TERM, and leaves when the channel closes.
                self.command(index, WorkerCommand::CloseChannel);
                self.workers[index].kill_soon(now);
            }
        }
        self.is_aborting = true;
    }

    pub fn not_spawned(&mut self, now: Instant, exit: WorkerExit) {
        self.workers.fill_with(|| Worker::Gone);
        let rank = self.ranks.first().copied().unwrap_or(0);
        self.fail(now, Failure { symptom: exit.symptom, ..Failure::new(rank, exit.status) });
    }

    pub fn handle(&mut self, now: Instant, index: usize, event: WorkerEvent) {
        let broken_rule = match event {
            WorkerEvent::Request(request) => self.serve(now, index, request).err(),
            WorkerEvent::Unreadable(why) => {
                Some(format!("sent an invalid message on the channel: {why}"))
            }
            WorkerEvent::Observed(observation) => return self.observe(now, index, observation),
            WorkerEvent::Exited(exit) => return self.judge(now, index, exit),
            WorkerEvent::Gone => return self.workers[index] = Worker::Gone,
        };
        if let Some(how) = broken_rule.filter(|_| !self.is_aborting) {
            self.fail(now, Failure::new(self.ranks[index], WorkerStatus::Misbehaved(how)));
        }
    }

    pub fn ask_store(&mut self, ticket: u64, request: StoreRequest) {
        let index = self.ranks.iter().position(|&rank| rank == request.rank);
        let Some(index) = index.filter(|_| request.generation == self.generation) else {
            let reply = StoreReply::failed("ddpl has ended the worker of this process".into());
            return self.actions.push(AgentAction::StoreReply(ticket, reply));
        };
        let position = self.saves.last_step(index);
        self.report(WorkerReport::Store(StoreCall { ticket, position, request }));
    }

    fn report_step(&mut self, index: usize) {
        if let Some(step) = self.saves.last_step(index).filter(|_| self.reports_steps) {
            self.report(WorkerReport::Reached(self.ranks[index], step));
        }
    }

    fn report_start(&mut self, index: usize, first_step: Option<u64>) {
        if let Some(start) = self.starts[index].take() {
            self.report(WorkerReport::Started(RankStart { first_step, ..start }));
        }
    }

    /// Fails with the rule that the worker broke.
    fn serve(&mut self, now: Instant, index: usize, request: Request) -> Result<(), String> {
        let rank = self.ranks[index];
        let is_progress = matches!(request, Request::Begin { .. } | Request::Step { .. });
        if is_progress && !std::mem::replace(&mut self.uses_channel[index], true) {
            self.report(WorkerReport::UsesChannel);
        }
        match request {
            Request::Hello { .. } => {
                self.reply(index, Reply::Welcome { version: channel::VERSION })
            }
            Request::Begin { step, total } => {
                self.saves.begin(index, step, total);
                if let Some(start) = &mut self.starts[index] {
                    start.after = Some(step);
                }
            }
            Request::Step { step } => {
                if let Some(step) = self.saves.overdue_save(now, index) {
                    self.warn(format!("rank {rank} has still not said that it saved step {step}, and until it does nothing more is saved"));
                }
                if let Some(reply) = self.saves.step(index, step)? {
                    self.reply(index, reply);
                }
                self.report_start(index, Some(step));
                self.report_step(index);
                if let Some(is_milestone) = self.saves.gate(index).filter(|_| rank == 0) {
                    self.report(WorkerReport::AtGate { step, is_milestone });
                }
            }
            Request::Saved { step, background, .. } => {
                self.saves.saved(index, step, !background)?
            }
            Request::Fail { message, transient, .. } => {
                if let Some(worker) = self.workers[index].running() {
                    worker.explain(message, !transient);
                }
                return Ok(());
            }
            Request::Memory(MemoryRequest::Open) => {
                self.actions.push(AgentAction::OpenSlots(index, self.copy))
            }
            // These are for the leader alone.
            Request::Memory(_)
            | Request::Diverged { .. }
            | Request::Scored { .. }
            | Request::Log { .. }
            | Request::Phase { .. }
            | Request::Put { .. }
            | Request::Get { .. } => {}
        }
        if rank == 0 || !is_progress {
            self.report(WorkerReport::Request(rank, request));
        }
        Ok(())
    }

    fn observe(&mut self, now: Instant, index: usize, observation: Observation) {
        let rank = self.ranks[index];
        match (observation, self.workers[index].running()) {
            (Observation::Catches(caught), _) => self.notify(now, index, caught),
            (Observation::SignalledDirectly { signal, is_caught: true }, Some(worker)) => {
                worker.catch(signal == self.notice);
                self.report(WorkerReport::CanSave(rank, true));
            }
            (Observation::SignalledDirectly { signal, .. }, Some(worker)) => {
                worker.fail_to_catch(now, signal)
            }
            (Observation::SignalledDirectly { .. }, None) => {}
            (Observation::Paused(is_paused), _) => {
                self.report(WorkerReport::Paused(rank, is_paused))
            }
            (Observation::Snapshot(state, stack), _) => {
                let step = self.saves.last_step(index);
                self.report(WorkerReport::Snapshot(rank, WorkerSnapshot { step, state, stack }));
            }
        }
    }

    /// The notice would kill a worker that has no handler yet, so it waits for one.
    fn notify(&mut self, now: Instant, index: usize, caught: SignalSet) {
        let Some(worker) = self.workers[index].running() else { return };
        if caught.contains(self.notice.0) && !worker.has_notice() {
            worker.catch(true);
            self.command(index, WorkerCommand::Signal(self.notice));
            self.report(WorkerReport::CanSave(self.ranks[index], true));
        } else if let Some(signal) = self.forward
            && let Some(command) = worker.forward(signal)
        {
            self.command(index, command);
            if !caught.contains(signal.0) {
                self.workers[index].kill_soon(now);
            }
        }
    }

    fn judge(&mut self, now: Instant, index: usize, exit: WorkerExit) {
        let Some(worker) = self.workers[index].exit(now) else { return };
        let (rank, is_aborting) = (self.ranks[index], self.is_aborting);
        let context = ExitContext {
            rank,
            notice: self.notice,
            is_aborting,
            was_told_to_stop: self.uses_channel[index].then(|| self.saves.was_told_to_stop(index)),
            is_stopping: self.is_stopping,
            has_steps_left: self.saves.has_steps_left(index),
        };
        match worker.judge(now, exit, &context) {
            ExitVerdict::Failed(failure) => self.fail(now, failure),
            ExitVerdict::Signalled(death) => self.signal_deaths.push(death),
            ExitVerdict::Clean(kind) => {
                if let Some(step) = self.saves.unconfirmed_save(index).filter(|_| !is_aborting) {
                    self.warn(format!("rank {rank} never said that it saved step {step}"));
                }
                if kind == ExitKind::Finished {
                    self.report_start(index, None);
                }
                self.report(WorkerReport::Exited(rank, kind));
            }
        }
    }

    fn fail(&mut self, now: Instant, failure: Failure) {
        self.report(WorkerReport::Failed(failure));
        self.abort(now);
    }

    fn report(&mut self, report: WorkerReport) {
        self.actions.push(AgentAction::Report(Report::Workers(self.generation, report)));
    }

    fn command(&mut self, index: usize, command: WorkerCommand) {
        self.actions.push(AgentAction::Worker(index, command));
    }

    fn reply(&mut self, index: usize, reply: Reply) {
        if self.saves.unconfirmed_save(index).is_some()
            && matches!(reply, Reply::Save | Reply::Stop)
        {
            self.report(WorkerReport::Saving(self.ranks[index]));
        }
        self.command(index, WorkerCommand::Reply(reply));
    }

    fn warn(&mut self, text: String) {
        self.actions.push(AgentAction::Warn(text));
    }
}
