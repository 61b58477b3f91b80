//! The decisions that concern the whole job. A run ends in a fixed order: every save ends, every
//! worker is gone, the job is requeued at most once, and only then may any agent exit.
//!
//! Each part keeps its fields to itself. This file and `generation` pass facts between them.

mod bad_nodes;
mod checkpoint_search;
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

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use ddpl_shared::channel::Request;
use ddpl_shared::channel::memory::MemoryReply;
use ddpl_shared::error::node_fault::NodeFault;
use ddpl_shared::error::{Error, exit};
use ddpl_shared::run_dir::events::RunEvent;
use ddpl_shared::text::duration::brief;

use self::bad_nodes::{BadNodes, Judgement};
use self::checkpoint_search::CheckpointSearch;
use self::generation::Generation;
use self::kept_saves::KeptSaves;
use self::lost_save::LostSave;
use self::membership::Membership;
use self::memory_saves::MemorySaves;
use self::recovery::{FailureKind, JobFailure, NodeLoss, Origin, Recovery, Remedy};
use self::requeue::Requeuer;
use self::slurm_notices::SlurmNotices;
use self::stop_state::StopState;
use self::store::Store;
use self::time_requests::{RunFacts, TimeRequests};
use self::timers::{REFUSAL_TIMEOUT, SAME_FAULT_TIMEOUT};
use self::worker_set::{PartContext, WorkerSet};
use super::Machine;
use super::failure::Failure;
use super::liveness::HeartbeatMonitor;
use super::options::RequeueMode;
use super::protocol::{Order, RankStart, Report, WorkerOrder, WorkerReport};
use super::signal::Signal;
use super::verdict::{Cause, Facts};
use crate::cluster::slurm::controller::NODE_DOWN_TIMEOUT;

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

    fn follow_time_requests(&mut self, now: Instant) {
        let uses_channel = self.generation.workers().uses_channel;
        let saves_unseen = !uses_channel && self.generation.is_resumable();
        let highest_saved = self.requeuer.highest_saved();
        let run = RunFacts {
            timer: self.stop.timer(),
            goes_on: self.cause() == Some(Cause::Stopped),
            is_requeued: self.requeuer.has_requeued() || self.stop.is_requeued(),
            can_save: highest_saved.is_some() || saves_unseen,
            highest_saved,
            is_idle: !saves_unseen && self.requeuer.idle_runs() > 0,
        };
        self.time_requests.advance(now, &run, &mut self.actions);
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

    fn fail(&mut self, now: Instant, failure: JobFailure) {
        self.recovery.fail(failure, None, self.stop.is_stopping());
        self.generation.abort(now, Duration::ZERO);
    }

    fn worker_failed(&mut self, now: Instant, agent: usize, failure: &Failure) {
        let node = self.membership.node(agent);
        if failure.symptom.is_out_of_memory {
            self.memory.ran_out_of_memory(&mut self.actions);
        }
        let step = self.generation.last_step();
        let is_in_doubt = self.bad_nodes.hear(node, failure, step, self.recovery.may_restart());
        let waits = is_in_doubt
            && self.membership.node_count() > 1
            && self.escape(&[node].into()).is_some();
        let origin = Origin { node, telling_line: failure.symptom.cause.clone() };
        let failure = JobFailure::of_worker(failure, self.membership.name(node));
        self.recovery.fail(failure, Some(origin), self.stop.is_stopping());
        self.generation.abort(now, if waits { SAME_FAULT_TIMEOUT } else { Duration::ZERO });
    }

    /// How the job could get away from these nodes.
    fn escape(&self, nodes: &BTreeSet<usize>) -> Option<Remedy> {
        if self.membership.may_shrink_without(nodes) {
            return Some(Remedy::Shrink);
        }
        let facts = Facts { is_resumable: true, ..self.facts(Cause::Stopped) };
        self.requeuer.would_requeue(&facts).then_some(Remedy::Requeue)
    }

    fn leave_bad_nodes(&mut self) {
        let Some(aftermath) = self.recovery.take_aftermath(self.membership.node_count()) else {
            return;
        };
        for &agent in self.generation.leftovers() {
            self.bad_nodes.suspect(self.membership.node(agent), NodeFault::Leftovers);
        }
        let has_failed_check = self.bad_nodes.has_failed_check();
        let Judgement { bad: mut faults, cleared } =
            self.bad_nodes.judge(aftermath, |node| self.membership.name(node).into());
        for (node, rank) in cleared {
            self.warn(format!(
                "the same error has followed rank {rank} to another node, so {node} was not to blame"
            ));
            self.actions.push(LeaderAction::Record(RunEvent::NodeCleared { node }));
        }
        // Crashes are weak evidence: too weak for a requeue that only the batch script could try.
        let may_shrink = self.membership.may_shrink_without(&faults.keys().copied().collect());
        faults.retain(|_, (fault, _)| {
            *fault != NodeFault::Crashes || may_shrink || self.stop.last_status().is_some()
        });
        let nodes = BTreeSet::from_iter(faults.keys().copied());
        let escape = self.escape(&nodes).filter(|_| !nodes.is_empty());
        if escape.is_some() || has_failed_check {
            self.recovery.escape(escape);
        }
        if escape.is_none() {
            return;
        }
        for (node, (fault, failure)) in faults {
            let (node, reason) = (self.membership.name(node).to_owned(), fault.to_string());
            self.warn(format!("{node} seems to be a bad node: {reason}"));
            self.bad_nodes.note_blame(&node, failure.clone());
            self.actions.push(LeaderAction::Record(RunEvent::BadNode { node, reason, failure }));
        }
        self.membership.give_up_nodes(nodes);
    }

    /// Fails while no worker is running.
    fn give_up(&mut self, now: Instant, error: Error) {
        self.phase = Phase::Concluding;
        self.fail(now, JobFailure(error, FailureKind::Permanent));
    }

    fn lose(&mut self, now: Instant, agent: usize, error: Error) {
        let (node, had_joined) = (self.membership.host(agent), self.membership.lose(agent));
        self.actions.push(LeaderAction::Record(RunEvent::AgentLost { node, had_joined }));
        self.generation.lose(agent);
        self.store.lose(agent);
        if self.generation.workers().agent_of.contains(&agent) {
            self.memory.lose(agent);
        }
        self.actions.push(LeaderAction::HangUp(agent));
        let fenced = self.heartbeats.forget(now, agent);
        let is_done = self.generation.workers().is_finished();
        if is_done || self.phase == Phase::Concluding || self.membership.is_left_out(agent) {
            return;
        }
        let is_silent = fenced.is_some_and(|at| at <= now);
        let may_shrink = self.membership.may_shrink();
        if is_silent && !may_shrink && !self.recovery.has_failed() && self.stop.can_ask() {
            let timeout = brief(NODE_DOWN_TIMEOUT);
            self.warn(format!("{}\n  waiting up to {timeout} for Slurm to notice", error.text()));
        }
        self.fail(now, JobFailure(error, FailureKind::Certain));
        let fenced = fenced.unwrap_or(now);
        self.recovery
            .lose(NodeLoss { noticed: now, fenced, may_shrink }, is_silent.then_some(agent));
    }

    fn remedy(&self) -> Option<Remedy> {
        let remedy = self.recovery.remedy()?;
        let is_in_the_way =
            self.generation.leftovers().iter().any(|&agent| !self.membership.is_given_up(agent));
        Some(if is_in_the_way { Remedy::Requeue } else { remedy })
    }

    fn recovery_deadline(&self) -> Option<Instant> {
        self.recovery.deadline(self.remedy()?, self.settings.job.is_some(), self.stop.can_ask())
    }

    /// A stop wins over any remedy, and finished work needs none.
    fn next_remedy(&self) -> Option<Remedy> {
        let is_over = self.stop.is_stopping() || self.generation.workers().is_finished();
        self.remedy().filter(|_| !is_over)
    }

    /// Only workers in the same places can go on from memory.
    fn waits_for_disk(&self) -> bool {
        let is_in_place = self.next_remedy() == Some(Remedy::Restart)
            && self.membership.is_unchanged()
            && self.memory.serves_a_restart();
        !self.store.is_settled() || (!is_in_place && !self.memory.is_settled())
    }

    fn recover(&mut self, now: Instant) {
        self.leave_bad_nodes();
        match self.next_remedy() {
            _ if self.waits_for_disk() => {}
            None => self.phase = Phase::Concluding,
            Some(_) if self.recovery_deadline().is_some_and(|at| now < at) => {}
            Some(Remedy::Requeue) => {
                self.stop.give_up_allocation();
                self.phase = Phase::Concluding;
            }
            Some(Remedy::Restart | Remedy::Shrink) => {
                if !self.has_searched(now) {
                    return;
                }
                let copy = self.memory.workers_start(self.membership.is_unchanged());
                self.recovery.go_on(self.membership.leave_out_lost_nodes(), &mut self.actions);
                self.start(now, copy);
            }
        }
    }

    fn stop_cause(&self) -> Option<Cause> {
        self.stop.cause(self.recovery.has_lost_a_node())
    }

    /// Why the run ends, once that is known.
    fn cause(&self) -> Option<Cause> {
        let workers = self.generation.workers();
        // Only where lack of progress can be seen, or the user insists: else it may go on for ever.
        let forgives_late =
            workers.uses_channel || self.settings.options.requeue == RequeueMode::Always;
        let is_unasked = self.phase == Phase::Concluding && !self.stop.is_stopping();
        if workers.is_finished() && !self.recovery.is_final(false) {
            Some(Cause::Finished)
        } else if is_unasked || self.recovery.is_final(forgives_late && !workers.is_finished()) {
            Some(Cause::Failed(self.recovery.error().map_or(exit::FAILED, |error| error.code())))
        } else {
            self.stop_cause()
        }
    }

    fn facts(&self, cause: Cause) -> Facts {
        let (requeues, idle_runs) = (self.stop.requeues(), self.requeuer.idle_runs());
        Facts {
            cause,
            requeue: self.settings.options.requeue,
            max_requeues: self.settings.options.max_requeues,
            is_batch_job: self.stop.is_batch_job(),
            is_chained: self.settings.options.is_chained,
            requeues,
            excused_requeues: self.time_requests.excused(requeues.saturating_add(1)),
            uses_channel: self.generation.workers().uses_channel,
            // Workers that may be restarted can be requeued, and after a node's failure Slurm would.
            // A gap may have ended before they could show that they save.
            is_resumable: self.generation.is_resumable()
                || self.remedy().is_some()
                || self.time_requests.is_in_gap(),
            idle_runs: idle_runs.saturating_sub(self.time_requests.excused_idle_runs(idle_runs)),
        }
    }

    fn conclude(&mut self) {
        let Some(cause) = self.cause() else { return };
        let (facts, slurm) = (self.facts(cause), self.stop.status_for_attempt());
        let Some(verdict) = self.requeuer.conclude(facts, slurm, &mut self.actions) else { return };
        if !self.time_requests.is_settled() {
            return;
        }
        self.time_requests.finish(self.stop.timer(), &mut self.actions);
        let error = match (cause, self.recovery.error()) {
            (Cause::Finished, _) => None,
            (Cause::Failed(_), None) => Some(Error::failed("the workers stopped unasked")),
            (_, error) => error,
        };
        self.actions.extend(verdict.warning.clone().map(LeaderAction::Warn));
        self.kept.finish(cause, &mut self.actions);
        let cause = error.as_ref().and(self.recovery.telling_line());
        self.actions
            .push(LeaderAction::End(Conclusion { cause, ..Conclusion::of(verdict, error) }));
        self.phase = Phase::Ended;
    }

    fn requeue_deadline(&self) -> Option<Instant> {
        let is_open = !self.is_past_requeue_deadline && self.phase != Phase::Concluding;
        let is_stopped = self.stop_cause() == Some(Cause::Stopped);
        self.stop.timer().requeue_deadline().filter(|_| is_open && is_stopped)
    }

    /// The workers go on saving until Slurm kills them.
    fn requeue_in_time(&mut self, now: Instant) {
        let is_due = self.requeue_deadline().is_some_and(|at| now >= at);
        self.is_past_requeue_deadline |= is_due;
        if !self.is_past_requeue_deadline || self.phase == Phase::Concluding {
            return;
        }
        let Some(facts) = self.cause().map(|cause| self.facts(cause)) else { return };
        if is_due && self.requeuer.would_requeue(&facts) {
            let wait =
                self.generation.still_saving().map(|ranks| format!(" for the save of {ranks}"));
            let step = self.memory.step_being_written();
            let write = step.map(|step| format!(" for step {step} to reach the disk"));
            let wait = wait.or(write).unwrap_or_default();
            self.warn(format!("time is almost up; requeueing without waiting any longer{wait}"));
        }
        self.requeuer.requeue_early(facts, self.stop.status_for_attempt(), &mut self.actions);
    }

    fn warn(&mut self, text: String) {
        self.actions.push(LeaderAction::Warn(text));
    }
}
