//! One task's workers: answering their channel, telling them of a stop, and judging their exits.

mod requests;
mod saves;
mod stop;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use self::saves::SaveParticipant;
use self::stop::Suspect;
pub use self::stop::WorkerExit;
use super::failure::{Failure, WorkerStatus};
use super::liveness::{LEASE_TIMEOUT, Lease};
use super::protocol::{
    Order, ProcessState, Report, StartOrder, WorkerOrder, WorkerReport, WorkerSnapshot,
};
use super::signal::Signal;
use crate::channel::{Reply, Request};
use crate::duration::brief;
use crate::error::{Error, exit};
use crate::procfs::SignalSet;

/// Between TERM and KILL, and between a worker's exit and KILL for what it left behind.
const KILL_DELAY: Duration = Duration::from_secs(1);
/// How long killed processes may take to go. One that is stuck in a driver never does.
const KILL_TIMEOUT: Duration = Duration::from_secs(20);
/// Slurm signals a task and its children one by one, so either may be first by about this much.
const SIGNAL_SKEW: Duration = Duration::from_millis(250);
const PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// How long the leader may take to print its last words.
const EXIT_ORDER_TIMEOUT: Duration = Duration::from_secs(300);

pub enum AgentInput {
    Order(Order),
    Signal(Signal),
    /// Only a follower has these two.
    LeaderFound,
    LeaderLost,
    /// [`AgentAction::Spawn`] could not be carried out.
    NotSpawned(String),
    Worker(usize, WorkerEvent),
}

pub enum WorkerEvent {
    Request(Request),
    Unreadable(String),
    Observed(Observation),
    Exited {
        exit: WorkerExit,
        last_stderr: Vec<String>,
    },
    /// Its descendants have exited too.
    Gone,
}

/// What is learnt about a living worker from outside.
#[derive(Serialize, Deserialize)]
pub enum Observation {
    /// The answer to [`WorkerCommand::Probe`].
    Catches(SignalSet),
    /// The answer to [`WorkerCommand::Inspect`].
    Snapshot(ProcessState, Vec<String>),
    /// A signal that stops the job was sent to the worker, and not by its agent.
    SignalledDirectly {
        signal: Signal,
        is_caught: bool,
    },
    Paused(bool),
}

#[derive(Debug, PartialEq)]
pub enum AgentAction {
    Report(Report),
    Spawn(StartOrder),
    Worker(usize, WorkerCommand),
    Warn(String),
    Exit(u8, Option<Error>),
}

#[derive(Debug, PartialEq)]
pub enum WorkerCommand {
    Reply(Reply),
    /// Find out which signals it catches.
    Probe,
    /// Find out its posture and its stack.
    Inspect,
    Signal(Signal),
    SignalGroup(Signal),
    CloseChannel,
    /// Kill it and all its descendants.
    Kill,
}

#[derive(Default)]
struct Worker {
    rank: u32,
    has_exited: bool,
    is_gone: bool,
    uses_channel: bool,
    /// It has caught a signal that stops the job, so exit 0 means "saved" and not "finished".
    is_warned: bool,
    has_notice: bool,
    has_forwarded_signal: bool,
    message: Option<String>,
    is_message_final: bool,
    /// The last signal that came to it directly and that it did not catch, and when.
    uncaught: Option<(Instant, Signal)>,
    suspect: Option<Suspect>,
    /// When it was first seen to step on with a save still owed.
    overdue_since: Option<Instant>,
    kill_at: Option<Instant>,
    killed_at: Option<Instant>,
}

enum LeaderConnection {
    /// In the leader's process, or not connected yet.
    None,
    Leased(Lease),
    /// This agent has to end the run by itself, once its workers are gone.
    Cut(Error),
    Ended {
        code: u8,
        until: Instant,
    },
}

pub struct Agent {
    leader: LeaderConnection,
    generation: u32,
    notice: Signal,
    /// Known in advance for the trainer.
    expects_channel: bool,
    workers: Vec<Worker>,
    saves: SaveParticipant,
    is_stopping: bool,
    is_aborting: bool,
    next_probe: Option<Instant>,
    forward: Option<Signal>,
    first_interrupt: Option<Instant>,
    owes_done: bool,
    pub actions: VecDeque<AgentAction>,
}

impl Agent {
    pub fn new(notice: Signal, expects_channel: bool) -> Self {
        Self {
            leader: LeaderConnection::None,
            generation: 0,
            notice,
            expects_channel,
            workers: Vec::new(),
            saves: SaveParticipant::new(0),
            is_stopping: false,
            is_aborting: false,
            next_probe: None,
            forward: None,
            first_interrupt: None,
            owes_done: false,
            actions: VecDeque::new(),
        }
    }

    /// Whether workers are on their way out, so that nothing may hold them up.
    pub fn is_ending(&self) -> bool {
        self.is_stopping || self.is_aborting
    }

    pub fn handle(&mut self, now: Instant, input: AgentInput) {
        match input {
            AgentInput::Order(_) if matches!(self.leader, LeaderConnection::Cut(_)) => {}
            AgentInput::Order(order) => self.obey(now, order),
            AgentInput::LeaderFound => self.leader = LeaderConnection::Leased(Lease::new(now)),
            AgentInput::Signal(signal) => self.signalled(now, signal),
            AgentInput::LeaderLost => {
                self.cut_off(now, "the connection to the leader was lost".into())
            }
            AgentInput::NotSpawned(why) => {
                let rank =
                    std::mem::take(&mut self.workers).first().map_or(0, |worker| worker.rank);
                self.saves = SaveParticipant::new(0);
                self.fail(now, Failure::new(rank, WorkerStatus::NotStarted(why)));
            }
            AgentInput::Worker(worker, event) => self.observe(now, worker, event),
        }
        self.advance(now);
    }

    /// When [`Self::advance`] next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        let of_worker = |worker: &Worker| {
            let give_up = worker.killed_at.map(|at| at + KILL_TIMEOUT);
            [
                worker.suspect.as_ref().map(|suspect| suspect.until),
                worker.kill_at.or(give_up).filter(|_| !worker.is_gone),
            ]
        };
        let of_leader = match &self.leader {
            LeaderConnection::Leased(lease) => Some(lease.deadline()),
            LeaderConnection::Ended { until, .. } => Some(*until),
            LeaderConnection::None | LeaderConnection::Cut(_) => None,
        };
        let own = [self.next_probe, of_leader];
        self.workers.iter().flat_map(of_worker).chain(own).flatten().min()
    }

    pub fn advance(&mut self, now: Instant) {
        self.advance_connection(now);
        let is_probe_due = self.next_probe.take_if(|at| now >= *at).is_some();
        for index in 0..self.workers.len() {
            self.settle_suspect(now, index);
            let worker = &mut self.workers[index];
            if is_probe_due
                && !(worker.has_exited
                    || worker.uses_channel
                    || worker.has_notice
                    || self.is_aborting)
            {
                self.actions.push_back(AgentAction::Worker(index, WorkerCommand::Probe));
                self.next_probe = Some(now + PROBE_INTERVAL);
            }
            if !worker.is_gone && worker.kill_at.take_if(|at| now >= *at).is_some() {
                worker.killed_at = Some(now);
                self.actions.push_back(AgentAction::Worker(index, WorkerCommand::Kill));
            }
            if !worker.is_gone && worker.killed_at.is_some_and(|at| now >= at + KILL_TIMEOUT) {
                worker.is_gone = true;
                self.actions.push_back(AgentAction::Report(Report::Workers(
                    self.generation,
                    WorkerReport::Leftovers,
                )));
                self.actions.push_back(AgentAction::Warn(format!(
                    "processes of rank {} are still there 20 s after SIGKILL",
                    worker.rank
                )));
            }
        }
        if self.workers.iter().all(|worker| worker.is_gone && worker.suspect.is_none()) {
            if let LeaderConnection::Cut(error) = &self.leader {
                self.actions.push_back(AgentAction::Exit(error.code, Some(error.clone())));
            } else if std::mem::take(&mut self.owes_done) {
                self.report(WorkerReport::Done);
            }
        }
    }

    fn advance_connection(&mut self, now: Instant) {
        match &mut self.leader {
            LeaderConnection::Leased(lease) if lease.is_over(now) => {
                self.cut_off(now, format!("no word from the leader for {}", brief(LEASE_TIMEOUT)))
            }
            LeaderConnection::Leased(lease) => {
                self.actions.extend(lease.ping(now).then_some(AgentAction::Report(Report::Ping)))
            }
            LeaderConnection::Ended { until, .. } if now >= *until => self.leave(),
            _ => {}
        }
    }

    fn leave(&mut self) {
        if let LeaderConnection::Ended { code, .. } = self.leader {
            self.actions.push_back(AgentAction::Exit(code, None));
        }
    }

    fn report(&mut self, report: WorkerReport) {
        self.actions.push_back(AgentAction::Report(Report::Workers(self.generation, report)));
    }

    fn reply_to_all(&mut self, answers: Vec<(usize, Reply)>) {
        self.actions.extend(
            answers
                .into_iter()
                .map(|(worker, reply)| AgentAction::Worker(worker, WorkerCommand::Reply(reply))),
        );
    }

    fn obey(&mut self, now: Instant, order: Order) {
        match order {
            Order::Pong => {
                if let LeaderConnection::Leased(lease) = &mut self.leader {
                    lease.answered();
                }
            }
            Order::Start(start) => {
                (self.generation, self.is_aborting) = (start.generation, false);
                let worker =
                    |rank| Worker { rank, uses_channel: self.expects_channel, ..Worker::default() };
                self.workers =
                    start.assignments.iter().map(|assignment| worker(assignment.rank)).collect();
                self.saves = SaveParticipant::new(self.workers.len());
                self.owes_done = true;
                self.actions.push_back(AgentAction::Spawn(start));
            }
            Order::Workers(generation, _) if generation != self.generation => {}
            Order::Workers(_, order) => self.command_workers(now, order),
            Order::Ended(code) => {
                self.leader = LeaderConnection::Ended { code, until: now + EXIT_ORDER_TIMEOUT }
            }
            Order::Exit => self.leave(),
        }
    }

    fn command_workers(&mut self, now: Instant, order: WorkerOrder) {
        match order {
            WorkerOrder::Stop => {
                self.is_stopping = true;
                // Time enough to learn whether Slurm has given the workers the notice itself.
                self.next_probe = Some(now + SIGNAL_SKEW);
            }
            WorkerOrder::Forward(signal) => self.forward = Some(signal),
            WorkerOrder::Hold => {
                let highest = self.saves.hold();
                self.report(WorkerReport::Held(highest));
            }
            WorkerOrder::Save { after, stop } => {
                let answers = self.saves.schedule(after, stop);
                self.reply_to_all(answers);
            }
            WorkerOrder::Release { stop } => {
                let answers = self.saves.release(stop);
                self.reply_to_all(answers);
            }
            WorkerOrder::Value(rank, value) => {
                let asker = self.workers.iter().position(|worker| worker.rank == rank);
                self.actions.extend(asker.map(|worker| {
                    AgentAction::Worker(worker, WorkerCommand::Reply(Reply::Value { value }))
                }));
            }
            WorkerOrder::Abort => self.abort(now),
            WorkerOrder::Inspect => {
                let live = (0..self.workers.len()).filter(|&index| !self.workers[index].has_exited);
                self.actions
                    .extend(live.map(|index| AgentAction::Worker(index, WorkerCommand::Inspect)));
            }
        }
    }

    fn cut_off(&mut self, now: Instant, text: String) {
        match self.leader {
            LeaderConnection::Ended { .. } => self.leave(),
            LeaderConnection::Cut(_) => {}
            _ => self.leader = LeaderConnection::Cut(Error { code: exit::UNFINISHED, text }),
        }
        self.abort(now);
    }

    fn abort(&mut self, now: Instant) {
        if std::mem::replace(&mut self.is_aborting, true) {
            return;
        }
        for (index, worker) in
            self.workers.iter_mut().enumerate().filter(|(_, worker)| !worker.is_gone)
        {
            // A client of the channel ignores TERM, and leaves when the channel closes.
            let term = [Signal::TERM, Signal::CONT]
                .map(|signal| AgentAction::Worker(index, WorkerCommand::SignalGroup(signal)));
            self.actions.extend(
                term.into_iter().chain([AgentAction::Worker(index, WorkerCommand::CloseChannel)]),
            );
            worker.kill_at.get_or_insert(now + KILL_DELAY);
        }
    }

    fn fail(&mut self, now: Instant, failure: Failure) {
        self.report(WorkerReport::Failed(failure));
        self.abort(now);
    }

    fn observe(&mut self, now: Instant, index: usize, event: WorkerEvent) {
        let worker = &mut self.workers[index];
        let broken_rule = match event {
            WorkerEvent::Request(request) => self.serve(now, index, request).err(),
            WorkerEvent::Unreadable(why) => {
                Some(format!("sent an invalid message on the channel: {why}"))
            }
            WorkerEvent::Observed(Observation::Catches(caught)) => {
                return self.notify(now, index, caught);
            }
            WorkerEvent::Observed(Observation::SignalledDirectly { signal, is_caught }) => {
                return self.signalled_directly(now, index, signal, is_caught);
            }
            WorkerEvent::Exited { exit, last_stderr } => {
                return self.judge(now, index, exit, last_stderr);
            }
            WorkerEvent::Observed(Observation::Paused(is_paused)) => {
                let rank = worker.rank;
                return self.report(WorkerReport::Paused(rank, is_paused));
            }
            WorkerEvent::Observed(Observation::Snapshot(state, stack)) => {
                let (rank, step) = (worker.rank, self.saves.last_step(index));
                return self
                    .report(WorkerReport::Snapshot(rank, WorkerSnapshot { step, state, stack }));
            }
            WorkerEvent::Gone => return worker.is_gone = true,
        };
        if let Some(how) = broken_rule.filter(|_| !self.is_aborting) {
            self.fail(now, Failure::new(self.workers[index].rank, WorkerStatus::Misbehaved(how)));
        }
    }
}
