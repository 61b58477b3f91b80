//! The decisions that concern the whole job. A run ends in a fixed order: every save ends, every
//! worker is gone, the job is requeued at most once, and only then may any agent exit.
//!
//! Each part keeps its fields to itself. This file passes facts between them, with `recovering`,
//! `concluding` and `generation`.

mod bad_nodes;
mod checkpoint_search;
mod concluding;
mod copy_round;
mod diagnosis;
mod disk_write;
mod exit_barrier;
mod generation;
mod hangs;
mod hosts;
mod interface;
mod kept_saves;
mod kv_store;
mod lost_save;
mod membership;
mod memory_saves;
mod pace;
mod recovering;
mod recovery;
mod requeue;
mod saves;
mod slurm_notices;
mod stack_survey;
mod start_steps;
mod stop_state;
mod store;
mod time_limit;
mod time_requests;
mod timers;
mod worker_set;
mod worker_stop;

use std::time::{Duration, Instant};

use ddpl_shared::channel::Request;
use ddpl_shared::channel::memory::MemoryReply;
use ddpl_shared::error::Error;
use ddpl_shared::error::node_fault::NodeFault;
use ddpl_shared::run_dir::events::RunEvent;
use ddpl_shared::text::duration::brief;

use self::bad_nodes::BadNodes;
use self::checkpoint_search::CheckpointSearch;
use self::generation::Generation;
use self::kept_saves::KeptSaves;
use self::lost_save::LostSave;
use self::membership::Membership;
use self::memory_saves::MemorySaves;
use self::recovery::{FailureKind, JobFailure, Recovery, Remedy};
use self::requeue::Requeuer;
use self::slurm_notices::SlurmNotices;
use self::stop_state::StopState;
use self::store::Store;
use self::time_requests::TimeRequests;
use self::timers::REFUSAL_TIMEOUT;
use self::worker_set::{PartContext, WorkerSet};
use super::Machine;
use super::liveness::HeartbeatMonitor;
use super::protocol::{Order, RankStart, Report, WorkerOrder, WorkerReport};
use super::signal::Signal;
use super::verdict::{Cause, Facts};

pub use self::interface::*;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// A job that has failed already waits for its agents only until then.
    Joining(Instant),
    Working,
    /// Every worker that can be reached is gone, and they may be started again.
    Recovering,
    Concluding,
    Ended,
}

pub struct Leader {
    settings: LeaderSettings,
    phase: Phase,
    membership: Membership,
    heartbeats: HeartbeatMonitor,
    generation: Generation,
    memory: MemorySaves,
    kept: KeptSaves,
    store: Store,
    search: CheckpointSearch,
    lost_save: LostSave,
    recovery: Recovery,
    bad_nodes: BadNodes,
    stop: StopState,
    notices: SlurmNotices,
    requeuer: Requeuer,
    time_requests: TimeRequests,
    is_past_requeue_deadline: bool,
    actions: Vec<LeaderAction>,
}

impl Machine for Leader {
    type Settings = LeaderSettings;
    type Input = LeaderInput;
    type Action = LeaderAction;

    fn new(now: Instant, settings: LeaderSettings) -> Self {
        let LeaderSettings { options, history, .. } = &settings;
        // Workers that an earlier run saw save may be killed before they can say so again.
        let uses_channel = options.expects_channel || history.highest_saved.is_some();
        let no_workers = WorkerSet { uses_channel, ..WorkerSet::default() };
        let stop = StopState::new(now, &settings);
        Self {
            phase: Phase::Joining(now + REFUSAL_TIMEOUT.min(options.join_timeout)),
            membership: Membership::new(now, &settings),
            heartbeats: HeartbeatMonitor::new(settings.agent_nodes.len(), options.node_timeout),
            generation: Generation::new(now, no_workers, options),
            memory: MemorySaves::new(now, options),
            kept: KeptSaves::new(&options.keep, &history.bests),
            store: Store::default(),
            search: CheckpointSearch::default(),
            lost_save: LostSave::new(&settings),
            recovery: Recovery::new(options.max_restarts),
            bad_nodes: BadNodes::new(history),
            time_requests: TimeRequests::new(now, &settings, stop.timer().spread()),
            stop,
            notices: SlurmNotices::default(),
            requeuer: Requeuer::new(&settings),
            is_past_requeue_deadline: false,
            actions: Vec::new(),
            settings,
        }
    }

    fn handle(&mut self, now: Instant, input: LeaderInput) {
        match input {
            _ if self.phase == Phase::Ended => {}
            LeaderInput::Report(agent, _) | LeaderInput::Lost(agent) if !self.listens_to(agent) => {
                self.recovery.came_back(agent)
            }
            LeaderInput::Report(agent, report) => self.hear(now, agent, report),
            LeaderInput::Lost(agent) => {
                let host = self.membership.host(agent);
                let error =
                    format!("the ddpl agent on {host} is gone: it was killed, or its node failed");
                self.lose(now, agent, Error::failed(error));
            }
            LeaderInput::Woke => self.stop.ask_again(now),
            LeaderInput::AskForStacks => self.generation.ask_for_stacks(),
            LeaderInput::Cancel => self.stop.cancel(),
            LeaderInput::Status(answer) => {
                self.stop.answered(now, &answer);
                if let Ok(status) = &answer {
                    self.time_requests.hear(now, status, &mut self.actions);
                }
                let LeaderSettings { job, options, .. } = &self.settings;
                let (id, is_login) =
                    job.as_ref().map_or(("", false), |job| (&job.id, job.is_login));
                let wants_requeue = !options.forbids_requeue() && !is_login;
                let notices = self.notices.tell(id, answer, self.stop.timer(), wants_requeue);
                self.actions.extend(notices);
            }
            LeaderInput::Attempted(attempt) => {
                let has_answered = self.stop.last_status().is_some();
                self.requeuer.attempted(now, attempt, has_answered, &mut self.actions)
            }
            LeaderInput::LookedUp(answer) => {
                self.time_requests.looked_up(answer, &mut self.actions)
            }
            LeaderInput::TimeRequested(answer) => {
                self.time_requests.updated(answer, &mut self.actions)
            }
            LeaderInput::FoundCheckpoint(found) => self.search.hear(found, &mut self.actions),
            LeaderInput::Marked(step) => self.kept.marked(step),
            LeaderInput::Refuse(error) => self.fail(now, JobFailure(error, FailureKind::Permanent)),
            LeaderInput::NotStarted(error) => self.give_up(now, error),
        }
    }

    fn advance(&mut self, now: Instant) -> Vec<LeaderAction> {
        if self.phase == Phase::Ended {
            return Vec::new();
        }
        if self.stop.advance(now) {
            self.actions.push(LeaderAction::AskSlurm);
        }
        for agent in self.heartbeats.silent(now) {
            let (host, silence) =
                (self.membership.host(agent), brief(self.settings.options.node_timeout));
            let error =
                format!("no word from {host} for {silence}: the node or its network has failed");
            self.lose(now, agent, Error::failed(error));
        }
        if let Phase::Joining(until) = self.phase {
            self.await_agents(now, until);
        }
        self.requeuer.advance(now);
        self.requeue_in_time(now);
        self.follow_memory_saves(now);
        self.follow_store(now);
        if self.phase == Phase::Working {
            self.supervise(now);
        }
        self.follow_kept_saves(now);
        if self.phase == Phase::Recovering {
            self.recover(now);
        }
        self.follow_time_requests(now);
        // The leader's own death would be a node's fault.
        let if_lost = Facts { is_resumable: true, ..self.facts(Cause::Stopped) };
        let facts = self.cause().map_or(if_lost, |cause| self.facts(cause));
        self.requeuer.keep_record(facts, &mut self.actions);
        if self.phase == Phase::Concluding && self.is_disk_settled() {
            self.conclude();
        }
        std::mem::take(&mut self.actions)
    }

    fn deadline(&self) -> Option<Instant> {
        let of_phase = match self.phase {
            Phase::Joining(until) if self.is_refused() => Some(until),
            Phase::Joining(_) => self.search.deadline().or(Some(self.membership.join_deadline())),
            Phase::Working => self.generation.deadline(self.stop.is_stopping()),
            Phase::Recovering if self.waits_for_disk() => None,
            Phase::Recovering if self.remedy() == Some(Remedy::Requeue) => self.recovery_deadline(),
            Phase::Recovering => self.search.deadline().or(self.recovery_deadline()),
            Phase::Concluding => None,
            Phase::Ended => return None,
        };
        let of_parts = [
            self.stop.deadline(),
            self.heartbeats.deadline(),
            self.requeuer.deadline(),
            self.time_requests.deadline(),
            self.memory.deadline(),
            self.kept.deadline(),
            self.store.deadline(),
        ];
        [of_phase, self.requeue_deadline()].into_iter().chain(of_parts).flatten().min()
    }

    fn assert_invariants(&self) {
        let (is_working, has_failed) = (self.phase == Phase::Working, self.recovery.has_failed());
        assert!(!is_working || !self.generation.is_gone(), "waiting for workers that are gone");
        let has_a_reason = has_failed || !self.is_disk_settled();
        assert!(self.phase != Phase::Recovering || has_a_reason, "recovering from nothing");
        let is_decided = self.stop_cause().is_some() || self.stop.is_urgent();
        assert!(is_decided || !self.stop.is_stopping(), "a reason to stop leads to no verdict");
        self.generation.assert_invariants(is_working && has_failed);
    }
}

impl Leader {
    pub fn listens_to(&self, agent: usize) -> bool {
        !self.membership.is_lost(agent)
    }

    fn hear(&mut self, now: Instant, agent: usize, report: Report) {
        if agent > 0 {
            self.heartbeats.heard(now, agent);
        }
        match report {
            Report::Join { task, .. } => self.membership.join(agent, task),
            // The driver keeps those.
            Report::Sample(_) => {}
            Report::Ping => self.actions.push(LeaderAction::Tell(agent, Order::Pong)),
            Report::Signalled(Signal::TERM) if self.requeuer.explains_term() => {}
            Report::Signalled(signal) => self.stop.signalled(now, signal),
            Report::ForceStop => {
                self.warn("killing the workers, whether or not they have saved".into());
                self.generation.abort(now, Duration::ZERO);
                self.memory.give_up();
                self.store.give_up();
            }
            Report::Written(number, result) => {
                self.memory.written(agent, &self.membership.host(agent), number, result)
            }
            Report::Stored(number, reply) => self.store.stored(number, reply),
            // An agent with no workers left can answer a hold so late that a restart has begun.
            Report::Workers(number, _) if number != self.generation.workers().generation => {}
            Report::Workers(_, WorkerReport::Failed(failure)) => {
                self.worker_failed(now, agent, &failure)
            }
            Report::Workers(_, WorkerReport::Request(rank, Request::Memory(request))) => {
                let asked_at = self.generation.saves().asked_at();
                self.memory.hear(rank, self.membership.node(agent), request, asked_at)
            }
            Report::Workers(_, WorkerReport::Request(_, Request::Diverged { step, what })) => {
                self.diverged(now, step, &what)
            }
            Report::Workers(_, WorkerReport::Request(_, Request::Scored { step })) => {
                self.kept.scored(step, &mut self.actions)
            }
            Report::Workers(_, WorkerReport::AtGate { step, is_milestone }) => {
                self.kept.reached(now, step, is_milestone)
            }
            Report::Workers(_, WorkerReport::Store(call)) => {
                self.store.hear(agent, call, &mut self.actions)
            }
            Report::Workers(_, WorkerReport::Reached(rank, step)) => self.store.reached(rank, step),
            Report::Workers(_, report) => {
                if let WorkerReport::Exited(rank, kind) = report
                    && !self.generation.is_over()
                {
                    self.store.exited(rank, kind);
                }
                if let WorkerReport::Started(RankStart { rank: 0, first_step: Some(step), .. }) =
                    report
                    && let Err(error) = self.lost_save.check(step, &mut self.actions)
                {
                    self.fail(now, JobFailure(error, FailureKind::Permanent));
                }
                let result = self.generation.hear(now, agent, report);
                self.collect(now, result);
            }
        }
    }

    /// The last moment at which the job can still act before its time is up.
    pub fn last_moment(&self) -> Option<Instant> {
        self.stop.timer().requeue_deadline()
    }

    fn is_refused(&self) -> bool {
        self.recovery.is_final(false)
    }

    fn await_agents(&mut self, now: Instant, until: Instant) {
        if self.stop.is_urgent() || (self.is_refused() && now >= until) {
            self.phase = Phase::Concluding;
        } else if self.membership.is_complete() {
            self.end_joining(now);
        } else if !self.is_refused()
            && let Err(error) = self.membership.await_absent(now, &mut self.actions)
        {
            for agent in self.membership.absent() {
                self.lose(now, agent, error.clone());
            }
            if self.membership.may_shrink() {
                self.end_joining(now);
            } else {
                // What keeps a task from joining is nearly always the same in the next run.
                self.recovery = Recovery::default();
                self.give_up(now, error);
            }
        }
    }

    fn end_joining(&mut self, now: Instant) {
        let failed_checks = match self.membership.failed_checks() {
            Ok(failed_checks) => failed_checks,
            Err(error) => return self.give_up(now, error),
        };
        for (node, error) in failed_checks {
            self.bad_nodes.suspect(node, NodeFault::Check);
            self.fail(now, JobFailure(error, FailureKind::Certain));
        }
        if self.recovery.has_failed() {
            self.phase = Phase::Recovering
        } else if self.has_searched(now) {
            self.start(now, None)
        }
    }

    fn has_searched(&mut self, now: Instant) -> bool {
        let is_over = self.search.is_over(now, &self.settings.options, &mut self.actions);
        is_over.unwrap_or_else(|error| {
            self.recovery = Recovery::default();
            self.give_up(now, error);
            false
        })
    }

    fn start(&mut self, now: Instant, copy: Option<usize>) {
        let options = &self.settings.options;
        let (last, checkpoint) = (self.generation.workers(), self.search.take());
        match self.membership.start(last, copy, checkpoint, &mut self.actions) {
            Ok(workers) => {
                self.store.workers_start();
                self.kept.workers_start();
                self.time_requests.pace.workers_start();
                (self.generation, self.phase) =
                    (Generation::new(now, workers, options), Phase::Working)
            }
            Err(error) => self.give_up(now, error),
        }
    }

    fn supervise(&mut self, now: Instant) {
        let stop =
            self.stop.reason().map(|reason| (reason, self.stop_cause(), self.stop.timer().lead()));
        if let Err(error) = self.generation.advance(now, stop) {
            self.collect(now, Err(JobFailure(error, FailureKind::Certain)));
            return self.supervise(now);
        }
        self.collect(now, Ok(()));
        if self.generation.is_gone() {
            self.phase = Phase::Recovering;
        }
    }

    fn follow_memory_saves(&mut self, now: Instant) {
        let (workers, options, mut out) =
            (self.generation.workers(), &self.settings.options, Vec::new());
        let cx = &mut PartContext { now, workers, options, out: &mut out };
        self.memory.advance(cx, self.stop.is_stopping(), self.generation.is_over());
        self.generation.saves().set_period(self.memory.save_period());
        self.pass_on(out);
        if let Some((step, tensor)) = self.memory.take_divergence() {
            self.diverged(now, step, &format!("`{tensor}`"));
        }
    }

    fn diverged(&mut self, now: Instant, step: u64, what: &str) {
        self.recovery.diverged(step, what);
        self.generation.abort(now, Duration::ZERO);
    }

    fn follow_kept_saves(&mut self, now: Instant) {
        let are_over = self.generation.is_over();
        let (workers, saves) = self.generation.workers_and_saves();
        let (options, out) = (&self.settings.options, &mut self.actions);
        let cx = &mut PartContext { now, workers, options, out };
        if let Some(step) = self.kept.advance(cx, saves, are_over) {
            self.memory.keep(step);
        }
    }

    fn follow_store(&mut self, now: Instant) {
        let are_gone = self.generation.is_gone();
        let (workers, saves) = self.generation.workers_and_saves();
        let (options, out) = (&self.settings.options, &mut self.actions);
        self.store.advance(&mut PartContext { now, workers, options, out }, saves, are_gone);
    }

    fn is_disk_settled(&self) -> bool {
        self.memory.is_settled() && self.store.is_settled()
    }

    /// Takes over what the generation has decided.
    fn collect(&mut self, now: Instant, result: Result<(), JobFailure>) {
        let actions = self.generation.take_actions();
        for action in &actions {
            if let LeaderAction::Stepped(step) = *action {
                self.stop.note_step(now, self.generation.workers().generation);
                self.time_requests.pace.stepped(now, step);
            }
        }
        self.pass_on(actions);
        if let Err(failure) = result {
            self.fail(now, failure);
        }
    }

    /// Queues these actions, and learns from the saves among them.
    fn pass_on(&mut self, actions: Vec<LeaderAction>) {
        for action in actions {
            match action {
                LeaderAction::Record(RunEvent::Saved { step, seconds, .. }) => {
                    self.stop.note_save(Duration::from_secs_f64(seconds));
                    self.lost_save.note_save(step);
                    if self.requeuer.note_save(step) {
                        self.bad_nodes.note_progress(step);
                    }
                }
                LeaderAction::Record(RunEvent::SaveFailed { step, .. }) => {
                    self.kept.not_saved(step, &mut self.actions)
                }
                LeaderAction::Began(_, total) => {
                    self.kept.began(total);
                    self.time_requests.pace.began(total);
                }
                LeaderAction::Log { ref values, .. } => self.kept.logged(values),
                LeaderAction::Broadcast(Order::Workers(_, WorkerOrder::Memory(reply))) => {
                    self.generation.saves().mark_in_memory(reply == MemoryReply::Kept)
                }
                _ => {}
            }
            self.actions.push(action);
        }
    }

    fn warn(&mut self, text: String) {
        self.actions.push(LeaderAction::Warn(text));
    }
}
