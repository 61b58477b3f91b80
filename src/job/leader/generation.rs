//! One set of workers, from their start until all are gone. A restart replaces it whole.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use ddpl_shared::channel::Request;
use ddpl_shared::error::{Error, Result};
use ddpl_shared::run_dir::events::RunEvent;
use ddpl_shared::text::duration::brief;

use super::LeaderAction;
use super::exit_barrier::ExitBarrier;
use super::hangs::HangDetector;
use super::kv_store::KvStore;
use super::recovery::{FailureKind, JobFailure};
use super::saves::SaveCoordinator;
use super::stack_survey::StackSurvey;
use super::start_steps::StartSteps;
use super::timers::{ABORT_TIMEOUT, STOP_TIMEOUT};
use super::worker_set::{PartContext, WorkerSet};
use super::worker_stop::{StopFacts, WorkerStop};
use crate::job::failure::{Failure, WorkerStatus};
use crate::job::liveness::heartbeat_timeout;
use crate::job::options::JobOptions;
use crate::job::protocol::{ExitKind, Order, WorkerOrder, WorkerReport};

/// An error fails the job.
type Supervised = Result<(), JobFailure>;

pub struct Generation {
    workers: WorkerSet,
    /// The agents whose workers are not gone.
    busy: BTreeSet<usize>,
    aborted_at: Option<Instant>,
    /// When to tell the agents of the abort, if they have yet to be told.
    abort_order_at: Option<Instant>,
    /// The agents with processes that would not die, and may still hold their GPUs.
    leftovers: BTreeSet<usize>,
    saves: SaveCoordinator,
    hangs: HangDetector,
    survey: StackSurvey,
    stop: WorkerStop,
    exit_barrier: ExitBarrier,
    store: KvStore,
    starts: StartSteps,
    options: JobOptions,
    actions: Vec<LeaderAction>,
}

impl Generation {
    pub fn new(now: Instant, workers: WorkerSet, options: &JobOptions) -> Self {
        Self {
            busy: workers.agents.clone(),
            workers,
            aborted_at: None,
            abort_order_at: None,
            leftovers: BTreeSet::new(),
            saves: SaveCoordinator::new(now, options.checkpoint_every),
            hangs: HangDetector::new(now, options.hang_timeout),
            survey: StackSurvey::default(),
            stop: WorkerStop::default(),
            exit_barrier: ExitBarrier::new(now, options.exit_timeout),
            store: KvStore::default(),
            starts: StartSteps::default(),
            options: options.clone(),
            actions: Vec::new(),
        }
    }

    pub fn workers(&self) -> &WorkerSet {
        &self.workers
    }

    pub fn is_gone(&self) -> bool {
        self.busy.is_empty()
    }

    /// Returns whether the workers will take no more steps.
    pub fn is_over(&self) -> bool {
        self.aborted_at.is_some() || self.is_gone()
    }

    /// Saves through memory outlast a generation, so the leader ties the two together.
    pub fn saves(&mut self) -> &mut SaveCoordinator {
        &mut self.saves
    }

    /// Lends both at once, since the store reads the one while it changes the other.
    pub fn workers_and_saves(&mut self) -> (&WorkerSet, &mut SaveCoordinator) {
        (&self.workers, &mut self.saves)
    }

    /// The last that rank 0 has reported.
    pub fn last_step(&self) -> Option<u64> {
        self.hangs.step()
    }

    pub fn leftovers(&self) -> &BTreeSet<usize> {
        &self.leftovers
    }

    /// Returns whether a worker caught a signal that tells it to save, or none has started.
    pub fn is_resumable(&self) -> bool {
        self.workers.generation == 0 || self.stop.has_savers()
    }

    /// The ranks that a save is waiting for, by name.
    pub fn still_saving(&self) -> Option<String> {
        let owing =
            self.saves.owing().filter(|ranks| !ranks.is_empty() && self.aborted_at.is_none());
        owing.filter(|_| self.workers.uses_channel).map(|ranks| self.workers.name_ranks(ranks))
    }

    pub fn assert_invariants(&self, has_failed: bool) {
        let WorkerSet { live, finished, .. } = &self.workers;
        assert!(!has_failed || self.aborted_at.is_some(), "workers run on after a failure");
        assert!(live.is_disjoint(finished), "a rank has finished and is alive");
        assert!(
            self.saves.owing().is_none_or(|ranks| ranks.is_subset(live)),
            "a dead rank owes a save"
        );
    }

    pub fn ask_for_stacks(&mut self) {
        self.survey.ask();
    }

    pub fn lose(&mut self, agent: usize) {
        self.busy.remove(&agent);
    }

    /// Nothing more is decided for the workers. They are ended after `delay`, or sooner if a later
    /// call says so.
    pub fn abort(&mut self, now: Instant, delay: Duration) {
        if self.aborted_at.is_none() {
            (self.aborted_at, self.abort_order_at) = (Some(now), Some(now + delay));
        }
        self.abort_order_at = self.abort_order_at.map(|at| at.min(now + delay));
    }

    pub fn take_actions(&mut self) -> Vec<LeaderAction> {
        std::mem::take(&mut self.actions)
    }

    pub fn hear(&mut self, now: Instant, agent: usize, report: WorkerReport) -> Supervised {
        match report {
            WorkerReport::UsesChannel => self.workers.uses_channel = true,
            WorkerReport::Request(rank, request) => self.serve(now, rank, request)?,
            WorkerReport::CanSave(rank, can_save) => self.stop.can_save(rank, can_save),
            WorkerReport::Saving(rank) => self.saves.began(rank),
            WorkerReport::Held(highest) => self.saves.held(agent, highest),
            WorkerReport::Exited(rank, kind) => {
                self.workers.live.remove(&rank);
                self.saves.exited(rank);
                self.hangs.continued(now, rank);
                if kind == ExitKind::Finished {
                    self.workers.finished.insert(rank);
                    self.exit_barrier.progressed(now);
                } else if let ExitKind::Killed(signal) = kind {
                    self.actions.extend(self.stop.killed_unsaved(rank, signal));
                }
            }
            WorkerReport::Started(start) => {
                let agreement = self.starts.hear(&self.workers, start);
                agreement.map_err(|error| JobFailure(error, FailureKind::Permanent))?
            }
            // These are for the parts that outlast a generation.
            WorkerReport::Failed(_)
            | WorkerReport::Store(_)
            | WorkerReport::Reached(..)
            | WorkerReport::AtGate { .. } => {}
            WorkerReport::Paused(rank, true) => self.hangs.paused(now, rank),
            WorkerReport::Paused(rank, false) => self.hangs.continued(now, rank),
            WorkerReport::Snapshot(rank, snapshot) => {
                self.survey.add_snapshot(rank, snapshot.clone());
                self.hangs.add_snapshot(rank, snapshot)
            }
            WorkerReport::Leftovers => _ = self.leftovers.insert(agent),
            WorkerReport::Done => self.lose(agent),
        }
        Ok(())
    }

    fn serve(&mut self, now: Instant, rank: u32, request: Request) -> Supervised {
        let out = &mut self.actions;
        let answer = |rank: u32, value| {
            let order = Order::Workers(self.workers.generation, WorkerOrder::Value(rank, value));
            LeaderAction::Tell(self.workers.agent_of[rank as usize], order)
        };
        match request {
            Request::Begin { step, total } => {
                self.hangs.began(now, total);
                out.push(LeaderAction::Began(step, total));
            }
            Request::Step { step } => {
                self.exit_barrier.progressed(now);
                self.hangs.stepped(now, step);
                out.push(LeaderAction::Stepped(step));
            }
            Request::Saved { step, background, error } if self.aborted_at.is_none() => {
                if let Some(why) = error {
                    self.saves.not_written(rank, why);
                }
                self.saves
                    .saved(now, rank, step, !background)
                    .map_err(|how| self.blame(rank, how))?
            }
            Request::Log { step, values } => out.push(LeaderAction::Log { step, values }),
            Request::Phase { name, seconds } => {
                self.hangs.phase(now, rank, name.clone(), seconds);
                if rank == 0 {
                    out.push(LeaderAction::Record(RunEvent::Phase { name }));
                }
            }
            Request::Put { key, value } => {
                let waiting = self.store.put(key, value.clone());
                let waiting = waiting.map_err(|error| JobFailure(error, FailureKind::Permanent))?;
                out.extend(waiting.into_iter().map(|rank| answer(rank, value.clone())));
            }
            Request::Get { key } => {
                out.extend(self.store.get(rank, key).map(|value| answer(rank, value)))
            }
            Request::Hello { .. }
            | Request::Saved { .. }
            | Request::Fail { .. }
            | Request::Diverged { .. }
            | Request::Scored { .. }
            | Request::Memory(_) => {}
        }
        Ok(())
    }

    fn blame(&self, rank: u32, how: String) -> JobFailure {
        let failure = Failure::new(rank, WorkerStatus::Misbehaved(how));
        let agent = &self.workers.agent_of[rank as usize];
        JobFailure::of_worker(&failure, &self.workers.hosts.of_agents([agent]))
    }

    /// A silent node is found to be lost first.
    fn abort_timeout(&self) -> Duration {
        ABORT_TIMEOUT + heartbeat_timeout(self.options.node_timeout)
    }

    pub fn deadline(&self, is_stopping: bool) -> Option<Instant> {
        let workers = &self.workers;
        let of_parts = [
            self.stop.deadline(workers),
            self.saves.deadline(workers),
            self.survey.deadline(),
            // A stop has deadlines of its own.
            self.exit_barrier.deadline(workers).filter(|_| !is_stopping),
            self.hangs.deadline(workers, &self.saves),
        ];
        let of_abort = self.abort_order_at.or(self.aborted_at.map(|at| at + self.abort_timeout()));
        of_abort.or(of_parts.into_iter().flatten().min())
    }

    /// `stop` is absent unless the job is stopping.
    pub fn advance(&mut self, now: Instant, stop: Option<StopFacts>) -> Result<()> {
        let abort_timeout = self.abort_timeout();
        let Self { workers, options, actions: out, .. } = self;
        let cx = &mut PartContext { now, workers, options, out };
        let waited = |timeout, to| {
            let hosts = workers.hosts.of_agents(&self.busy);
            format!("waited {} for the workers on {hosts} to {to}", brief(timeout))
        };
        if let Some(since) = self.aborted_at {
            if self.abort_order_at.take_if(|at| now >= *at || stop.is_some()).is_some() {
                self.aborted_at = Some(now);
                cx.broadcast(WorkerOrder::Abort);
            } else if now >= since + abort_timeout && !self.busy.is_empty() {
                cx.warn(waited(abort_timeout, "go"));
                self.leftovers.append(&mut self.busy);
            }
            return Ok(());
        }
        self.survey.advance(cx);
        if let Some(stop) = stop {
            self.stop.tell(cx, stop);
        }
        if self.stop.advance(cx) {
            return Err(Error::failed(waited(STOP_TIMEOUT, "stop")));
        }
        if self.saves.advance(cx, stop.is_some())? {
            self.hangs.progressed(now);
        }
        if stop.is_none() {
            self.exit_barrier.advance(cx)?;
        }
        self.hangs.advance(cx, &self.saves)
    }
}
