//! One task's side of the job: its connection to the leader, its signals, and its workers.

mod group;
mod saves;
mod worker;

use std::fmt::Display;
use std::io;
use std::time::{Duration, Instant};

use ddpl_shared::channel::store::{StoreReply, StoreRequest};
use ddpl_shared::channel::{Reply, Request};
use ddpl_shared::error::node_fault::NodeFault;
use ddpl_shared::error::{Error, ErrorKind, exit};
use ddpl_shared::system::procfs::SignalSet;
use ddpl_shared::text::duration::brief;
use serde::{Deserialize, Serialize};

use self::group::WorkerGroup;
use super::Machine;
use super::failure::{Symptom, WorkerStatus};
use super::liveness::Lease;
use super::options::JobOptions;
use super::protocol::{
    Order, ProcessState, Report, StartOrder, StoreOrder, WorkerOrder, WriteOrder, WriteResult,
};
use super::signal::Signal;

/// Slurm signals a task and its children one by one, so either may be first by about this much.
const SIGNAL_SKEW: Duration = Duration::from_millis(250);
/// How long a leader whose run has ended waits for a disk that does not answer.
pub const RECORD_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// How long it may then take to print its last words.
const EXIT_ORDER_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Serialize, Deserialize)]
pub enum AgentInput {
    Order(Order),
    Signal(Signal),
    /// Only a follower has these two.
    LeaderFound,
    LeaderLost,
    /// [`AgentAction::Spawn`] could not be carried out.
    NotSpawned(WorkerExit),
    Worker(usize, WorkerEvent),
    /// The end of an [`AgentAction::Write`] with this number.
    Written(u32, WriteResult),
    /// The number is a ticket for the answer.
    StoreRequest(u64, StoreRequest),
    /// The end of an [`AgentAction::Store`] with this number.
    Stored(u32, StoreReply),
}

#[derive(Serialize, Deserialize)]
pub enum WorkerEvent {
    Request(Request),
    Unreadable(String),
    Observed(Observation),
    Exited(WorkerExit),
    /// Its descendants have exited too.
    Gone,
}

#[derive(Default, Serialize, Deserialize)]
pub struct WorkerExit {
    pub status: WorkerStatus,
    /// Its handlers at the end.
    pub caught: SignalSet,
    /// It was not yet dying when its agent set out to end it.
    pub was_provoked: bool,
    /// The status is a shell's or the like, which may have outlived the program.
    pub is_wrapper: bool,
    /// The stop has ended its wrapper, which may have had more to do.
    pub is_survivor: bool,
    /// The lines of the error that it wrote to its error file.
    pub recorded: Option<Vec<String>>,
    pub last_stderr: Vec<String>,
    pub symptom: Symptom,
}

impl WorkerExit {
    pub fn not_started(what: impl Display, cause: &io::Error) -> Self {
        let why = format!("{what}: {cause}");
        let symptom =
            Symptom { node_fault: NodeFault::of(cause), gist: why.clone(), ..Symptom::default() };
        Self { symptom, ..WorkerStatus::NotStarted(why).into() }
    }
}

impl From<WorkerStatus> for WorkerExit {
    fn from(status: WorkerStatus) -> Self {
        Self { status, ..Self::default() }
    }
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

#[derive(Serialize)]
pub enum AgentAction {
    Report(Report),
    Spawn(StartOrder),
    Worker(usize, WorkerCommand),
    /// Give this worker its slots, and tell it which one to load.
    OpenSlots(usize, Option<usize>),
    Write(WriteOrder),
    Store(StoreOrder),
    StoreReply(u64, StoreReply),
    Warn(String),
    Exit(u8, Option<Error>),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum WorkerCommand {
    Reply(Reply),
    /// Find out which signals it catches.
    Probe,
    /// Find out its state and its stack.
    Inspect,
    Signal(Signal),
    SignalGroup(Signal),
    CloseChannel,
    /// Kill it and all its descendants.
    Kill,
}

enum LeaderConnection {
    /// The agent is in the leader's process, or has not connected yet.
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
    options: JobOptions,
    leader: LeaderConnection,
    is_stopping: bool,
    first_interrupt: Option<Instant>,
    workers: WorkerGroup,
    actions: Vec<AgentAction>,
}

impl Machine for Agent {
    type Settings = JobOptions;
    type Input = AgentInput;
    type Action = AgentAction;

    fn new(_: Instant, options: JobOptions) -> Self {
        Self {
            workers: WorkerGroup::new(0, Vec::new(), None, &options),
            options,
            leader: LeaderConnection::None,
            is_stopping: false,
            first_interrupt: None,
            actions: Vec::new(),
        }
    }

    fn handle(&mut self, now: Instant, input: AgentInput) {
        match input {
            AgentInput::Order(order) => self.obey(now, order),
            AgentInput::Signal(signal) => self.signalled(now, signal),
            AgentInput::LeaderFound => {
                self.leader = LeaderConnection::Leased(Lease::new(now, self.options.node_timeout))
            }
            AgentInput::LeaderLost => self.cut_off(now, "the connection to the leader was lost"),
            AgentInput::NotSpawned(exit) => self.workers.not_spawned(now, exit),
            AgentInput::Written(number, result) => {
                self.actions.push(AgentAction::Report(Report::Written(number, result)))
            }
            AgentInput::StoreRequest(ticket, request) => self.workers.ask_store(ticket, request),
            AgentInput::Stored(number, reply) => {
                self.actions.push(AgentAction::Report(Report::Stored(number, reply)))
            }
            AgentInput::Worker(index, event) => {
                // The agent nearly always gets it too, but `pkill -f` may match only the worker.
                if let WorkerEvent::Observed(Observation::SignalledDirectly { signal, .. }) = event
                    && !self.is_stopping
                {
                    self.signalled(now, signal);
                }
                self.workers.handle(now, index, event);
            }
        }
    }

    fn advance(&mut self, now: Instant) -> Vec<AgentAction> {
        match &mut self.leader {
            LeaderConnection::Leased(lease) if lease.is_over(now) => {
                let silence = brief(self.options.node_timeout);
                self.cut_off(now, &format!("no word from the leader for {silence}"))
            }
            LeaderConnection::Leased(lease) => {
                self.actions.extend(lease.ping(now).then_some(AgentAction::Report(Report::Ping)))
            }
            LeaderConnection::Ended { until, .. } if now >= *until => self.leave(),
            _ => {}
        }
        self.workers.advance(now, self.is_stopping);
        self.actions.append(&mut self.workers.actions);
        if let LeaderConnection::Cut(error) = &self.leader
            && self.workers.is_gone()
        {
            self.actions.push(AgentAction::Exit(error.code(), Some(error.clone())));
        }
        std::mem::take(&mut self.actions)
    }

    fn deadline(&self) -> Option<Instant> {
        let of_leader = match &self.leader {
            LeaderConnection::Leased(lease) => Some(lease.deadline()),
            LeaderConnection::Ended { until, .. } => Some(*until),
            LeaderConnection::None | LeaderConnection::Cut(_) => None,
        };
        self.workers.deadline().into_iter().chain(of_leader).min()
    }

    fn assert_invariants(&self) {
        self.workers.assert_invariants(self.is_cut_off());
    }
}

impl Agent {
    /// Returns whether workers are on their way out, so that nothing may hold them up.
    pub fn is_ending(&self) -> bool {
        self.is_stopping || self.workers.is_aborting
    }

    pub fn is_cut_off(&self) -> bool {
        matches!(self.leader, LeaderConnection::Cut(_))
    }

    fn obey(&mut self, now: Instant, order: Order) {
        match (order, &mut self.leader) {
            (_, LeaderConnection::Cut(_)) => {}
            (Order::Pong, LeaderConnection::Leased(lease)) => lease.answered(),
            (Order::Pong, _) => {}
            (Order::Start(start), _) => {
                let ranks = start.assignments.iter().map(|assignment| assignment.rank).collect();
                self.workers = WorkerGroup::new(start.generation, ranks, start.copy, &self.options);
                self.actions.push(AgentAction::Spawn(start));
            }
            (Order::Workers(generation, _), _) if generation != self.workers.generation => {}
            (Order::Workers(_, order), _) => {
                self.is_stopping |= order == WorkerOrder::Stop;
                self.workers.obey(now, order);
            }
            (Order::Write(order), _) => self.actions.push(AgentAction::Write(order)),
            (Order::Store(order), _) => self.actions.push(AgentAction::Store(order)),
            (Order::StoreReply(ticket, reply), _) => {
                self.actions.push(AgentAction::StoreReply(ticket, reply))
            }
            (Order::Ended(code), leader) => {
                *leader = LeaderConnection::Ended {
                    code,
                    until: now + RECORD_TIMEOUT + EXIT_ORDER_TIMEOUT,
                }
            }
            (Order::Exit, _) => self.leave(),
        }
    }

    fn signalled(&mut self, now: Instant, signal: Signal) {
        self.is_stopping = true;
        // One Ctrl-C can arrive twice: for the process, and for its group.
        let is_second =
            signal == Signal::INT && now > *self.first_interrupt.get_or_insert(now) + SIGNAL_SKEW;
        let report = if is_second { Report::ForceStop } else { Report::Signalled(signal) };
        self.actions.push(AgentAction::Report(report));
    }

    fn cut_off(&mut self, now: Instant, why: &str) {
        match self.leader {
            LeaderConnection::Ended { .. } => self.leave(),
            LeaderConnection::Cut(_) => {}
            _ => {
                self.leader =
                    LeaderConnection::Cut(Error::new(ErrorKind::Exit(exit::UNFINISHED), why))
            }
        }
        self.workers.abort(now);
    }

    fn leave(&mut self) {
        if let LeaderConnection::Ended { code, .. } = self.leader {
            self.actions.push(AgentAction::Exit(code, None));
        }
    }
}
