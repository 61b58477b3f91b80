//! The decisions that concern the whole job. A run ends in a fixed order: every save ends, every
//! worker is gone, the job is requeued at most once, and only then may any agent exit.

mod board;
mod clock;
mod fate;
pub mod requeue;
mod roster;
mod saves;
mod stop;
mod stragglers;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use self::board::Board;
use self::clock::Clock;
use self::fate::Fate;
use self::requeue::{Conclusion, Evidence, Policy};
use self::roster::Roster;
use self::saves::Saves;
use self::stop::Stop;
use self::stragglers::Stragglers;
use super::failure::Failure;
use super::layout::{Nproc, Seat};
use super::protocol::{Ending, Order, Report};
use super::signal::Signal;
use crate::channel::Metrics;
use crate::cluster::slurm::controller::{Requeue, Silence, Status, TimeLimit};
use crate::duration::brief;
use crate::error::Error;
use crate::record::events::{Event, History, Steps};

pub const JOIN_PATIENCE: Duration = Duration::from_secs(300);
const JOIN_REMINDER: Duration = Duration::from_secs(15);
/// How long agents have to join a job that has failed already, to be told so.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(20);
/// From an abort until every agent has said that its workers are gone.
const ABORT_PATIENCE: Duration = Duration::from_secs(30);

pub struct Settings {
    pub nodes: Vec<String>,
    /// The node of each agent.
    pub agent_nodes: Vec<usize>,
    pub nproc: Nproc,
    pub lead: Option<Duration>,
    pub checkpoint_every: Duration,
    pub exit_timeout: Duration,
    pub policy: Policy,
    pub expects_channel: bool,
    pub notice: Signal,
    pub job: Option<Job>,
    pub history: History,
}

pub struct Job {
    pub id: String,
    pub requeues: u32,
    /// From the environment, until Slurm answers.
    pub time: Option<TimeLimit>,
}

pub enum Input {
    Report(usize, Report),
    Lost(usize),
    Status(Result<Status, Silence>),
    Requeued(Requeue),
    /// The run directory cannot be used.
    Refuse(Error),
    /// [`Action::Start`] could not be carried out.
    NotStarted(Error),
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Find the workers' address and port, and send each agent its seats.
    Start(Vec<Vec<Seat>>),
    Tell(usize, Order),
    Broadcast(Order),
    AskSlurm,
    /// With the count of requeues so far.
    Requeue(u32),
    Record(Event),
    Say(String),
    Warn(String),
    Began {
        step: u64,
        total: Option<u64>,
    },
    Stepped(u64),
    Log {
        step: u64,
        values: Metrics,
    },
    /// Tell every agent to exit. The last action.
    End(Conclusion, Option<Steps>),
}

enum Phase {
    Joining {
        since: Instant,
        has_reminded: bool,
    },
    Running(Saves),
    Aborting {
        since: Instant,
    },
    /// Every worker is gone.
    Concluding,
    Ended,
}

/// The failure to report.
struct Cause {
    error: Error,
    kind: Kind,
    /// It came when the job was stopping already.
    is_late: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Workers also exit when they lose a peer.
    PerhapsAnEcho,
    Certain,
    /// Running again would fail again.
    Permanent,
}

pub struct Leader {
    settings: Settings,
    phase: Phase,
    roster: Roster,
    fate: Fate,
    board: Board,
    evidence: Evidence,
    stop: Stop,
    cause: Option<Cause>,
    stragglers: Stragglers,
    steps: Option<Steps>,
    pub actions: VecDeque<Action>,
}

impl Leader {
    pub fn new(now: Instant, settings: Settings) -> Self {
        let mut clock = Clock::new(settings.lead, settings.history.slowest_save);
        clock.set(now, settings.job.as_ref().and_then(|job| job.time));
        Self {
            phase: Phase::Joining { since: now, has_reminded: false },
            roster: Roster::new(settings.nodes.clone(), settings.agent_nodes.clone()),
            fate: Fate::new(now, clock, settings.job.as_ref().map(|job| job.requeues)),
            board: Board::default(),
            evidence: Evidence {
                // Workers that an earlier run saw save may be killed before they can say so again.
                uses_channel: settings.expects_channel || settings.history.highest_saved.is_some(),
                is_resumable: true,
                idle_runs: settings.history.idle_runs + 1,
            },
            stop: Stop::default(),
            cause: None,
            stragglers: Stragglers::default(),
            steps: None,
            actions: VecDeque::new(),
            settings,
        }
    }

    pub fn handle(&mut self, now: Instant, input: Input) {
        match input {
            _ if matches!(self.phase, Phase::Ended) => return,
            Input::Report(agent, report) => self.hear(now, agent, report),
            Input::Lost(agent) => {
                let error = Error::failed(format_args!(
                    "the ddpl agent on {} is gone: it was killed, or its node failed",
                    self.roster.host(agent)
                ));
                self.roster.leave(agent);
                if !matches!(self.phase, Phase::Concluding) {
                    self.fail(now, error, Kind::Certain);
                }
            }
            Input::Status(answer) => self.hear_slurm(now, answer),
            Input::Requeued(result) => self.stop.requeued(result),
            Input::Refuse(error) => self.fail(now, error, Kind::Permanent),
            Input::NotStarted(error) => self.give_up(now, error),
        }
        self.advance(now);
    }

    /// When [`Self::advance`] next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        let of_phase = match &self.phase {
            Phase::Joining { since, .. } if self.cause.is_some() => Some(*since + REFUSAL_PATIENCE),
            Phase::Joining { since, has_reminded } => {
                Some(*since + if *has_reminded { JOIN_PATIENCE } else { JOIN_REMINDER })
            }
            Phase::Running(saves) => {
                saves.deadline(self.save_period()).into_iter().chain(self.stop_deadlines()).min()
            }
            Phase::Aborting { since } => Some(*since + ABORT_PATIENCE),
            Phase::Concluding => None,
            Phase::Ended => return None,
        };
        [of_phase, self.fate.deadline(), self.last_call(), self.straggler_deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn advance(&mut self, now: Instant) {
        if matches!(self.phase, Phase::Ended) {
            return;
        }
        if self.fate.advance(now) {
            self.actions.push_back(Action::AskSlurm);
        }
        self.advance_joining(now);
        self.advance_stop(now);
        self.advance_saves(now);
        self.advance_stragglers(now);
        match self.phase {
            Phase::Running(_) | Phase::Aborting { .. } if self.roster.awaits_nobody() => {
                self.phase = Phase::Concluding
            }
            Phase::Aborting { since } if now >= since + ABORT_PATIENCE => {
                self.warn(format!(
                    "no word from {} in {}",
                    self.roster.awaited_hosts(),
                    brief(ABORT_PATIENCE)
                ));
                self.phase = Phase::Concluding;
            }
            _ => {}
        }
        if matches!(self.phase, Phase::Concluding)
            && let Some(conclusion) = self.conclude()
        {
            self.phase = Phase::Ended;
            self.actions.push_back(Action::End(conclusion, self.steps));
        }
    }

    fn hear(&mut self, now: Instant, agent: usize, report: Report) {
        let saves = if let Phase::Running(saves) = &mut self.phase { Some(saves) } else { None };
        match report {
            Report::Join { task, .. } => self.roster.join(agent, task),
            Report::Signalled(signal) => self.fate.signalled(now, signal),
            Report::Impatient => {
                self.warn("killing the workers, whether or not they have saved".into());
                self.abort(now);
            }
            Report::UsesChannel => self.evidence.uses_channel = true,
            Report::CanSave { rank, can_save } => self.can_save(rank, can_save),
            Report::Held { highest } => {
                saves.into_iter().for_each(|saves| saves.held(agent, highest))
            }
            Report::Saved { rank, step, waits } => {
                if let Some(Err(failure)) = saves.map(|saves| saves.saved(now, rank, step, waits)) {
                    self.worker_failed(now, failure);
                }
            }
            Report::Began { step, total } => self.actions.push_back(Action::Began { step, total }),
            Report::Stepped { step } => {
                let steps = self.steps.get_or_insert(Steps { first: step, last: step, count: 0 });
                (steps.last, steps.count) = (step, steps.count + 1);
                self.stragglers.stepped(now);
                self.actions.push_back(Action::Stepped(step));
            }
            Report::Log { step, values } => self.actions.push_back(Action::Log { step, values }),
            Report::Phase { name } => self.actions.push_back(Action::Record(Event::Phase { name })),
            Report::Put { key, value } => match self.board.put(key, value.clone()) {
                Some(waiting) => {
                    waiting.into_iter().for_each(|rank| self.send_value(rank, value.clone()))
                }
                None => self.fail(
                    now,
                    Error::failed("the workers put more than the limit of 16 MiB on the channel"),
                    Kind::Permanent,
                ),
            },
            Report::Get { rank, key } => {
                self.board.get(rank, key).into_iter().for_each(|value| self.send_value(rank, value))
            }
            Report::Exited { rank, ending } => {
                saves.into_iter().for_each(|saves| saves.exited(rank));
                match ending {
                    Ending::Finished => self.stragglers.finish(now, rank),
                    Ending::Killed(signal) => self.killed_unsaved(rank, signal),
                    Ending::Stopped => {}
                }
            }
            Report::Failed(failure) => self.worker_failed(now, failure),
            Report::Done => self.roster.leave(agent),
        }
    }

    fn warn(&mut self, text: String) {
        self.actions.push_back(Action::Warn(text));
    }

    fn send_value(&mut self, rank: u32, value: String) {
        self.actions
            .push_back(Action::Tell(self.roster.agent_of(rank), Order::Value { rank, value }));
    }

    fn worker_failed(&mut self, now: Instant, failure: Failure) {
        let error = failure.report(self.roster.host(self.roster.agent_of(failure.rank)));
        let kind = if failure.is_permanent() {
            Kind::Permanent
        } else if failure.status.is_certainly_a_cause() {
            Kind::Certain
        } else {
            Kind::PerhapsAnEcho
        };
        self.fail(now, error, kind);
    }

    /// The first failure stands, unless it may be the echo of a later one.
    fn fail(&mut self, now: Instant, error: Error, kind: Kind) {
        match &mut self.cause {
            None => self.cause = Some(Cause { error, kind, is_late: self.fate.is_stopping() }),
            Some(first) if first.kind == Kind::PerhapsAnEcho && kind != first.kind => {
                (first.error, first.kind) = (error, kind)
            }
            Some(_) => {}
        }
        self.abort(now);
    }

    /// Fails before any worker has started.
    fn give_up(&mut self, now: Instant, error: Error) {
        self.phase = Phase::Concluding;
        self.fail(now, error, Kind::Permanent);
    }

    fn abort(&mut self, now: Instant) {
        if matches!(self.phase, Phase::Running(_)) {
            self.phase = Phase::Aborting { since: now };
            self.actions.push_back(Action::Broadcast(Order::Abort));
        }
    }

    fn advance_joining(&mut self, now: Instant) {
        let Phase::Joining { since, ref mut has_reminded } = self.phase else { return };
        let is_refused = self.cause.is_some();
        if self.fate.is_urgent()
            || (is_refused && (self.roster.awaits_nobody() || now >= since + REFUSAL_PATIENCE))
        {
            self.phase = Phase::Concluding;
        } else if self.roster.awaits_nobody() {
            self.start(now);
        } else if now >= since + JOIN_PATIENCE {
            let error = Error::failed(format_args!(
                "waited {} for the tasks on {} to join",
                brief(JOIN_PATIENCE),
                self.roster.awaited_hosts()
            ));
            self.give_up(
                now,
                error.help(
                    "see their output for errors; they must be able to reach this node over TCP",
                ),
            );
        } else if now >= since + JOIN_REMINDER && !std::mem::replace(has_reminded, true) {
            self.actions.push_back(Action::Say(format!(
                "waiting for the tasks on {} to join",
                self.roster.awaited_hosts()
            )));
        }
    }

    fn start(&mut self, now: Instant) {
        match self.roster.deal(self.settings.nproc) {
            Ok(layout) => {
                self.actions.extend(
                    layout
                        .warnings
                        .into_iter()
                        .map(Action::Warn)
                        .chain([Action::Start(layout.seats)]),
                );
                self.evidence.is_resumable = false;
                self.phase =
                    Phase::Running(Saves::new(now, self.roster.agents(), self.roster.ranks()));
            }
            Err(error) => self.give_up(now, error),
        }
    }

    fn save_period(&self) -> Option<Duration> {
        self.evidence.uses_channel.then_some(self.settings.checkpoint_every)
    }

    fn advance_saves(&mut self, now: Instant) {
        let period = self.save_period();
        let Phase::Running(saves) = &mut self.phase else { return };
        for outcome in saves.advance(now, period, self.fate.is_stopping()) {
            match outcome {
                saves::Outcome::Broadcast(order) => {
                    self.actions.push_back(Action::Broadcast(order))
                }
                saves::Outcome::Saved { step, took } => {
                    self.fate.clock.note_save(took);
                    if Some(step) > self.settings.history.highest_saved {
                        self.evidence.idle_runs = 0;
                    }
                    let event = Event::Saved { step, seconds: took.as_millis() as f64 / 1e3 };
                    self.actions.extend([
                        Action::Record(event),
                        Action::Say(format!("saved step {step} in {}", brief(took))),
                    ]);
                }
                saves::Outcome::AgentIsSilent(agent) => {
                    self.fail(
                        now,
                        Error::failed(format_args!(
                            "the ddpl agent on {} did not answer for 2 minutes",
                            self.roster.host(agent)
                        )),
                        Kind::Certain,
                    );
                }
                saves::Outcome::Failed(failure) => self.worker_failed(now, failure),
            }
        }
    }
}
