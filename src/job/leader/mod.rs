//! The decisions that concern the whole job. A run ends in a fixed order: every save ends, every
//! worker is gone, the job is requeued at most once, and only then may any agent exit.

mod board;
mod clock;
mod diagnosis;
mod fate;
pub mod hangs;
mod joining;
mod recovery;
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
use self::hangs::Watch;
use self::recovery::{Cause, Kind, Recovery};
use self::requeue::{Conclusion, Evidence, Policy};
use self::roster::Roster;
use self::saves::Saves;
use self::stop::Stop;
use self::stragglers::Stragglers;
use super::layout::{Nproc, Seat};
use super::liveness::{SILENCE, Vigil};
use super::protocol::{Ending, Order, Report};
use super::signal::Signal;
use crate::channel::Metrics;
use crate::cluster::slurm::controller::{Requeue, Silence, Status, TimeLimit};
use crate::duration::brief;
use crate::error::Error;
use crate::record::events::{Event, History, Steps};

/// From an abort until every agent has said that its workers are gone.
const ABORT_PATIENCE: Duration = Duration::from_secs(30);

pub struct Settings {
    pub nodes: Vec<String>,
    /// The node of each agent.
    pub agent_nodes: Vec<usize>,
    pub nproc: Nproc,
    pub lead: Option<Duration>,
    pub checkpoint_every: Duration,
    pub join_timeout: Duration,
    pub exit_timeout: Duration,
    pub max_restarts: u32,
    /// How far the job may shrink.
    pub least_nodes: Option<usize>,
    pub hangs: hangs::Policy,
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
    /// The clock has left out some time, which Slurm may have counted.
    Woke,
    /// The run directory cannot be used.
    Refuse(Error),
    /// [`Action::Start`] could not be carried out.
    NotStarted(Error),
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Find the workers' address and port, and send each agent its seats.
    Start {
        seats: Vec<Vec<Seat>>,
        attempt: u32,
        lost_nodes: Vec<usize>,
    },
    HangUp(usize),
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
    /// Every worker is gone, and they may be started again.
    Recovering,
    Concluding,
    Ended,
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
    recovery: Recovery,
    vigil: Vigil,
    watch: Watch,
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
            recovery: Recovery::default(),
            vigil: Vigil::new(settings.agent_nodes.len()),
            watch: Watch::new(now),
            stragglers: Stragglers::default(),
            steps: None,
            actions: VecDeque::new(),
            settings,
        }
    }

    pub fn handle(&mut self, now: Instant, input: Input) {
        match input {
            _ if matches!(self.phase, Phase::Ended) => return,
            Input::Report(agent, _) | Input::Lost(agent) if !self.listens_to(agent) => {}
            Input::Report(agent, report) => self.hear(now, agent, report),
            Input::Lost(agent) => {
                let error = Error::failed(format_args!(
                    "the ddpl agent on {} is gone: it was killed, or its node failed",
                    self.roster.host(agent)
                ));
                self.lose(now, agent, error);
            }
            Input::Woke => self.fate.ask_again(now),
            Input::Status(answer) => self.hear_slurm(now, answer),
            Input::Requeued(result) => self.stop.requeued(result),
            Input::Refuse(error) => self.fail(now, error, Kind::Permanent),
            Input::NotStarted(error) => self.give_up(now, error),
        }
        self.advance(now);
    }

    pub fn agent_nodes(&self) -> &[usize] {
        self.roster.agent_nodes()
    }

    pub fn listens_to(&self, agent: usize) -> bool {
        !self.roster.is_lost(agent)
    }

    /// When [`Self::advance`] next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        let of_phase = match &self.phase {
            &Phase::Joining { since, has_reminded } => {
                Some(self.joining_deadline(since, has_reminded))
            }
            Phase::Running(saves) => {
                let own = [
                    saves.deadline(self.save_period()),
                    self.hang_deadline(),
                    self.straggler_deadline(),
                ];
                own.into_iter().flatten().chain(self.stop_deadlines()).min()
            }
            Phase::Aborting { since } => Some(*since + ABORT_PATIENCE),
            Phase::Recovering => self.recovery_deadline(),
            Phase::Concluding => None,
            Phase::Ended => return None,
        };
        [of_phase, self.fate.deadline(), self.last_call(), self.vigil.next_search]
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
        for agent in self.vigil.silent(now) {
            let (host, silence) = (self.roster.host(agent), brief(SILENCE));
            let error =
                format!("no word from {host} for {silence}: the node or its network has failed");
            self.lose(now, agent, Error::failed(error));
        }
        self.advance_joining(now);
        self.advance_stop(now);
        self.advance_saves(now);
        self.advance_stragglers(now);
        self.advance_hangs(now);
        match self.phase {
            Phase::Running(_) | Phase::Aborting { .. } if self.roster.awaits_nobody() => {
                self.phase = Phase::Recovering
            }
            Phase::Aborting { since } if now >= since + ABORT_PATIENCE => {
                let (waited, hosts) = (brief(ABORT_PATIENCE), self.roster.awaited_hosts());
                self.warn(format!("waited {waited} for the workers on {hosts} to go"));
                self.recovery.has_leftovers = true;
                self.phase = Phase::Recovering;
            }
            _ => {}
        }
        if matches!(self.phase, Phase::Recovering) {
            self.advance_recovery(now);
        }
        if matches!(self.phase, Phase::Concluding)
            && let Some(conclusion) = self.conclude()
        {
            self.phase = Phase::Ended;
            self.actions.push_back(Action::End(conclusion, self.steps));
        }
    }

    fn hear(&mut self, now: Instant, agent: usize, report: Report) {
        if agent > 0 {
            self.vigil.heard(now, agent);
        }
        let saves = if let Phase::Running(saves) = &mut self.phase { Some(saves) } else { None };
        match report {
            Report::Join { task, .. } => self.roster.join(agent, task),
            Report::Ping => self.actions.push_back(Action::Tell(agent, Order::Pong)),
            Report::Signalled(signal) => self.fate.signalled(now, signal),
            Report::Impatient => {
                self.warn("killing the workers, whether or not they have saved".into());
                self.abort(now);
            }
            Report::UsesChannel => self.evidence.uses_channel = true,
            Report::CanSave { rank, can_save } => self.can_save(rank, can_save),
            // An agent with no workers left can answer a hold so late that a restart has begun.
            Report::Held { attempt, .. } if attempt + 1 != self.recovery.starts => {}
            Report::Held { highest, .. } => {
                saves.into_iter().for_each(|saves| saves.held(agent, highest))
            }
            Report::Saved { rank, step, waits, error } => {
                if let Some(Err(failure)) =
                    saves.map(|saves| saves.saved(now, rank, step, waits, error))
                {
                    self.worker_failed(now, failure);
                }
            }
            Report::Began { step, total } => {
                self.watch.began(now, total);
                self.actions.push_back(Action::Began { step, total });
            }
            Report::Stepped { step } => {
                let steps = self.steps.get_or_insert(Steps { first: step, last: step, count: 0 });
                (steps.last, steps.count) = (step, steps.count + 1);
                self.stragglers.stepped(now);
                self.watch.stepped(now, step);
                self.actions.push_back(Action::Stepped(step));
            }
            Report::Log { step, values } => self.actions.push_back(Action::Log { step, values }),
            Report::Phase { rank, name, seconds } => {
                self.watch.phase(now, rank, name.clone(), seconds);
                self.actions.extend((rank == 0).then_some(Action::Record(Event::Phase { name })));
            }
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
                self.watch.continued(now, rank);
                match ending {
                    Ending::Finished => self.stragglers.finish(now, rank),
                    Ending::Killed(signal) => self.killed_unsaved(rank, signal),
                    Ending::Stopped => {}
                }
            }
            Report::Failed(failure) => self.worker_failed(now, failure),
            Report::Paused { rank, is_paused: true } => self.watch.paused(now, rank),
            Report::Paused { rank, .. } => self.watch.continued(now, rank),
            Report::Seen { rank, sighting } => self.watch.sighted(rank, sighting),
            Report::Leftovers => self.recovery.has_leftovers = true,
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

    fn save_period(&self) -> Option<Duration> {
        self.evidence.uses_channel.then_some(self.settings.checkpoint_every)
    }

    fn advance_saves(&mut self, now: Instant) {
        let period = self.save_period();
        let Phase::Running(saves) = &mut self.phase else { return };
        for outcome in saves.advance(now, period, self.fate.is_stopping()) {
            match outcome {
                saves::Outcome::Broadcast(order) => {
                    if matches!(order, Order::Release { .. }) {
                        self.watch.progressed(now);
                    }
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
                saves::Outcome::NotSaved { rank, step, why } => {
                    let rank = self.roster.name_ranks(&[rank]);
                    self.warn(format!(
                        "{rank} could not save step {step}: {why}\n  earlier checkpoints are unharmed"
                    ));
                    self.actions
                        .push_back(Action::Record(Event::SaveFailed { step, message: why }));
                }
                saves::Outcome::Overdue { step, ranks } => {
                    let ranks = self.roster.name_ranks(&ranks);
                    let error = format!("waited half an hour for {ranks} to save step {step}");
                    self.fail(now, Error::failed(error), Kind::Certain);
                }
            }
        }
    }
}
