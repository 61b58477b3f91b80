//! One task's workers: answering their channel, telling them of a stop, and judging their exits.

mod gate;
mod stop;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use self::gate::Gate;
pub use self::stop::Exit;
use self::stop::Suspect;
use super::failure::{Failure, Status};
use super::protocol::{Order, Report, Start};
use super::signal::Signal;
use crate::channel::{self, Reply, Request};
use crate::error::{Error, exit};
use crate::procfs::SignalSet;

/// Between TERM and KILL, and between a worker's exit and KILL for what it left behind.
const GRACE: Duration = Duration::from_secs(1);
/// How long killed processes may take to go. One that is stuck in a driver never does.
const KILL_PATIENCE: Duration = Duration::from_secs(20);
/// Slurm signals a task and its children one by one, so either may be first by about this much.
const SIGNAL_SKEW: Duration = Duration::from_millis(250);
const SAVE_REMINDER: Duration = Duration::from_secs(300);
const PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// Longer than the leader waits for a hold, so that it ends one first if it can.
const HOLD_PATIENCE: Duration = Duration::from_secs(180);

pub enum Input {
    Order(Order),
    Signal(Signal),
    LeaderLost,
    /// [`Action::Spawn`] could not be carried out.
    NotSpawned(String),
    Worker(usize, WorkerEvent),
}

pub enum WorkerEvent {
    Request(Request),
    Unreadable(String),
    /// The answer to [`Deed::Probe`].
    Catches(SignalSet),
    /// A signal that stops the job was sent to the worker, and not by its agent.
    SignalledDirectly {
        signal: Signal,
        is_caught: bool,
    },
    Exited {
        exit: Exit,
        last_stderr: Vec<String>,
    },
    /// Its descendants have exited too.
    Gone,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Report(Report),
    Spawn(Start),
    Worker(usize, Deed),
    Warn(String),
    Exit(u8, Option<Error>),
}

#[derive(Debug, PartialEq)]
pub enum Deed {
    Reply(Reply),
    /// Find out which signals it catches.
    Probe,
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
    /// The last signal that came to it directly and that it did not catch, and when.
    uncaught: Option<(Instant, Signal)>,
    suspect: Option<Suspect>,
    /// When it was first seen to step on with a save still owed.
    overdue_since: Option<Instant>,
    kill_at: Option<Instant>,
    killed_at: Option<Instant>,
}

pub struct Agent {
    notice: Signal,
    /// Known in advance for the trainer.
    expects_channel: bool,
    workers: Vec<Worker>,
    gate: Gate,
    held_since: Option<Instant>,
    is_stopping: bool,
    is_aborting: bool,
    next_probe: Option<Instant>,
    forward: Option<Signal>,
    first_interrupt: Option<Instant>,
    owes_done: bool,
    /// Why this agent has to end the run by itself.
    orphaned: Option<Error>,
    pub actions: VecDeque<Action>,
}

impl Agent {
    pub fn new(notice: Signal, expects_channel: bool) -> Self {
        Self {
            notice,
            expects_channel,
            workers: Vec::new(),
            gate: Gate::new(0),
            held_since: None,
            is_stopping: false,
            is_aborting: false,
            next_probe: None,
            forward: None,
            first_interrupt: None,
            owes_done: false,
            orphaned: None,
            actions: VecDeque::new(),
        }
    }

    /// Whether workers are on their way out, so that nothing may hold them up.
    pub fn is_ending(&self) -> bool {
        self.is_stopping || self.is_aborting
    }

    pub fn handle(&mut self, now: Instant, input: Input) {
        match input {
            Input::Order(order) => self.obey(now, order),
            Input::Signal(signal) => self.signalled(now, signal),
            Input::LeaderLost => self.orphan(now, "the connection to the leader was lost"),
            Input::NotSpawned(why) => {
                let rank =
                    std::mem::take(&mut self.workers).first().map_or(0, |worker| worker.rank);
                self.gate = Gate::new(0);
                self.fail(
                    now,
                    Failure {
                        rank,
                        status: Status::NotStarted(why),
                        message: None,
                        last_lines: Vec::new(),
                        is_recorded: false,
                    },
                );
            }
            Input::Worker(worker, event) => self.observe(now, worker, event),
        }
        self.advance(now);
    }

    /// When [`Self::advance`] next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        let of_worker = |worker: &Worker| {
            let give_up = worker.killed_at.map(|at| at + KILL_PATIENCE);
            [
                worker.suspect.as_ref().map(|suspect| suspect.until),
                worker.kill_at.or(give_up).filter(|_| !worker.is_gone),
            ]
        };
        let own = [self.next_probe, self.held_since.map(|since| since + HOLD_PATIENCE)];
        self.workers.iter().flat_map(of_worker).chain(own).flatten().min()
    }

    pub fn advance(&mut self, now: Instant) {
        if self.held_since.take_if(|since| now >= *since + HOLD_PATIENCE).is_some() {
            self.orphan(now, "the leader did not name the step of a save within 3 minutes");
        }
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
                self.actions.push_back(Action::Worker(index, Deed::Probe));
                self.next_probe = Some(now + PROBE_INTERVAL);
            }
            if !worker.is_gone && worker.kill_at.take_if(|at| now >= *at).is_some() {
                worker.killed_at = Some(now);
                self.actions.push_back(Action::Worker(index, Deed::Kill));
            }
            if !worker.is_gone && worker.killed_at.is_some_and(|at| now >= at + KILL_PATIENCE) {
                worker.is_gone = true;
                self.actions.push_back(Action::Warn(format!(
                    "processes of rank {} are still there 20 s after SIGKILL",
                    worker.rank
                )));
            }
        }
        if self.workers.iter().all(|worker| worker.is_gone && worker.suspect.is_none()) {
            if let Some(error) = self.orphaned.take() {
                self.actions.push_back(Action::Exit(error.code, Some(error)));
            } else if std::mem::take(&mut self.owes_done) {
                self.report(Report::Done);
            }
        }
    }

    fn report(&mut self, report: Report) {
        self.actions.push_back(Action::Report(report));
    }

    fn reply_to_all(&mut self, answers: Vec<(usize, Reply)>) {
        self.actions.extend(
            answers.into_iter().map(|(worker, reply)| Action::Worker(worker, Deed::Reply(reply))),
        );
    }

    fn obey(&mut self, now: Instant, order: Order) {
        match order {
            Order::Start(start) => {
                let worker =
                    |rank| Worker { rank, uses_channel: self.expects_channel, ..Worker::default() };
                self.workers = start.seats.iter().map(|seat| worker(seat.rank)).collect();
                self.gate = Gate::new(self.workers.len());
                self.owes_done = true;
                self.actions.push_back(Action::Spawn(start));
            }
            Order::Stop => {
                self.is_stopping = true;
                // Time enough to learn whether Slurm has given the workers the notice itself.
                self.next_probe = Some(now + SIGNAL_SKEW);
            }
            Order::Forward(signal) => self.forward = Some(signal),
            Order::Hold => {
                self.held_since = Some(now);
                let highest = self.gate.hold();
                self.report(Report::Held { highest });
            }
            Order::Save { after, stop } => {
                self.held_since = None;
                let answers = self.gate.schedule(after, stop);
                self.reply_to_all(answers);
            }
            Order::Release { stop } => {
                let answers = self.gate.release(stop);
                self.reply_to_all(answers);
            }
            Order::Value { rank, value } => {
                let asker = self.workers.iter().position(|worker| worker.rank == rank);
                self.actions.extend(
                    asker.map(|worker| Action::Worker(worker, Deed::Reply(Reply::Value { value }))),
                );
            }
            Order::Abort => self.abort(now),
            Order::Exit { code } => self.actions.push_back(Action::Exit(code, None)),
        }
    }

    fn orphan(&mut self, now: Instant, why: &str) {
        self.orphaned = Some(Error { code: exit::UNFINISHED, text: why.into() });
        self.abort(now);
    }

    fn abort(&mut self, now: Instant) {
        self.held_since = None;
        if std::mem::replace(&mut self.is_aborting, true) {
            return;
        }
        for (index, worker) in
            self.workers.iter_mut().enumerate().filter(|(_, worker)| !worker.is_gone)
        {
            // A client of the channel ignores TERM, and leaves when the channel closes.
            let term = [Signal::TERM, Signal::CONT]
                .map(|signal| Action::Worker(index, Deed::SignalGroup(signal)));
            self.actions
                .extend(term.into_iter().chain([Action::Worker(index, Deed::CloseChannel)]));
            worker.kill_at.get_or_insert(now + GRACE);
        }
    }

    fn fail(&mut self, now: Instant, failure: Failure) {
        self.report(Report::Failed(failure));
        self.abort(now);
    }

    fn observe(&mut self, now: Instant, index: usize, event: WorkerEvent) {
        let worker = &mut self.workers[index];
        let broken_rule = match event {
            WorkerEvent::Request(request) => self.serve(now, index, request).err(),
            WorkerEvent::Unreadable(why) => {
                Some(format!("sent an invalid message on the channel: {why}"))
            }
            WorkerEvent::Catches(caught) => return self.notify(now, index, caught),
            WorkerEvent::SignalledDirectly { signal, is_caught } => {
                return self.signalled_directly(now, index, signal, is_caught);
            }
            WorkerEvent::Exited { exit, last_stderr } => {
                return self.judge(now, index, exit, last_stderr);
            }
            WorkerEvent::Gone => return worker.is_gone = true,
        };
        if let Some(how) = broken_rule.filter(|_| !self.is_aborting) {
            self.fail(now, Failure::misbehaved(self.workers[index].rank, how));
        }
    }

    /// Without its "saved" there is no further save, and so no stop.
    fn remind_of_save(&mut self, now: Instant, index: usize) {
        let Worker { rank, overdue_since, .. } = &mut self.workers[index];
        let Some(step) = self.gate.unconfirmed_save(index) else { return *overdue_since = None };
        if now >= *overdue_since.get_or_insert(now) + SAVE_REMINDER {
            *overdue_since = Some(now);
            self.actions.push_back(Action::Warn(format!("rank {rank} has still not said that it saved step {step}, and until it does nothing more is saved")));
        }
    }

    fn serve(&mut self, now: Instant, index: usize, request: Request) -> Result<(), String> {
        let worker = &mut self.workers[index];
        let rank = worker.rank;
        if matches!(request, Request::Begin { .. } | Request::Step { .. })
            && !std::mem::replace(&mut worker.uses_channel, true)
        {
            self.report(Report::UsesChannel);
        }
        match request {
            Request::Hello { .. } => self.actions.push_back(Action::Worker(
                index,
                Deed::Reply(Reply::Welcome { version: channel::VERSION }),
            )),
            Request::Begin { step, total } => {
                self.gate.set_total(index, total);
                self.actions
                    .extend((rank == 0).then_some(Action::Report(Report::Began { step, total })));
            }
            Request::Step { step } => {
                self.remind_of_save(now, index);
                self.actions.extend(
                    self.gate
                        .step(index, step)?
                        .map(|reply| Action::Worker(index, Deed::Reply(reply))),
                );
                self.actions
                    .extend((rank == 0).then_some(Action::Report(Report::Stepped { step })));
            }
            Request::Saved { step, background } => {
                self.gate.saved(index, step, !background)?;
                self.report(Report::Saved { rank, step, waits: !background });
            }
            Request::Log { step, values } => self.report(Report::Log { step, values }),
            Request::Phase { name } => {
                self.actions.extend((rank == 0).then_some(Action::Report(Report::Phase { name })))
            }
            Request::Put { key, value } => self.report(Report::Put { key, value }),
            Request::Get { key } => self.report(Report::Get { rank, key }),
            Request::Fail { message } => self.workers[index].message = Some(message),
        }
        Ok(())
    }
}
