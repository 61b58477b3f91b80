//! The decisions that concern the whole job. A run ends in a fixed order: every save ends, every
//! worker is gone, the job is requeued at most once, and only then may any agent exit.

mod diagnosis;
mod exit_barrier;
mod hangs;
mod joining;
mod kv_store;
mod membership;
mod recovery;
pub mod requeue;
mod saves;
mod stop;
mod stop_state;
mod stop_timer;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use self::exit_barrier::ExitBarrier;
use self::hangs::HangDetector;
use self::kv_store::KvStore;
use self::membership::Membership;
use self::recovery::{FailureKind, Recovery, RootCause};
use self::requeue::{Conclusion, ResumeEvidence};
use self::saves::SaveCoordinator;
use self::stop::Stop;
use self::stop_state::StopState;
use self::stop_timer::StopTimer;
use super::layout::RankAssignment;
use super::liveness::{HEARTBEAT_TIMEOUT, HeartbeatMonitor};
use super::options::JobOptions;
use super::protocol::{ExitKind, Order, Report, WorkerOrder, WorkerReport};
use crate::channel::{Metrics, Request};
use crate::cluster::slurm::controller::{JobStatus, RequeueResult, SlurmError, TimeLimit};
use crate::duration::brief;
use crate::error::Error;
use crate::record::events::{History, RunEvent, Steps};

/// From an abort until every agent has said that its workers are gone.
const ABORT_TIMEOUT: Duration = Duration::from_secs(30);

pub struct LeaderSettings {
    pub nodes: Vec<String>,
    /// The node of each agent.
    pub agent_nodes: Vec<usize>,
    pub options: JobOptions,
    pub job: Option<JobInfo>,
    pub history: History,
}

pub struct JobInfo {
    pub id: String,
    pub requeues: u32,
    /// From the environment, until Slurm answers.
    pub time: Option<TimeLimit>,
}

pub enum LeaderInput {
    Report(usize, Report),
    Lost(usize),
    Status(Result<JobStatus, SlurmError>),
    Requeued(RequeueResult),
    /// The clock has left out some time, which Slurm may have counted.
    Woke,
    /// The run directory cannot be used.
    Refuse(Error),
    /// [`LeaderAction::Start`] could not be carried out.
    NotStarted(Error),
}

#[derive(Debug, PartialEq)]
pub enum LeaderAction {
    /// Find the workers' address and port, and send each agent its seats.
    Start {
        assignments: Vec<Vec<RankAssignment>>,
        generation: u32,
        lost_nodes: Vec<usize>,
    },
    HangUp(usize),
    Tell(usize, Order),
    Broadcast(Order),
    AskSlurm,
    /// With the count of requeues so far.
    Requeue(u32),
    Record(RunEvent),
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
    Running(SaveCoordinator),
    Aborting {
        since: Instant,
    },
    /// Every worker is gone, and they may be started again.
    Recovering,
    Concluding,
    Ended,
}

pub struct Leader {
    settings: LeaderSettings,
    phase: Phase,
    membership: Membership,
    stop_state: StopState,
    store: KvStore,
    evidence: ResumeEvidence,
    stop: Stop,
    cause: Option<RootCause>,
    recovery: Recovery,
    heartbeats: HeartbeatMonitor,
    hangs: HangDetector,
    exit_barrier: ExitBarrier,
    steps: Option<Steps>,
    pub actions: VecDeque<LeaderAction>,
}

impl Leader {
    pub fn new(now: Instant, settings: LeaderSettings) -> Self {
        let mut timer = StopTimer::new(settings.options.lead, settings.history.slowest_save);
        timer.set(now, settings.job.as_ref().and_then(|job| job.time));
        Self {
            phase: Phase::Joining { since: now, has_reminded: false },
            membership: Membership::new(settings.nodes.clone(), settings.agent_nodes.clone()),
            stop_state: StopState::new(now, timer, settings.job.as_ref().map(|job| job.requeues)),
            store: KvStore::default(),
            evidence: ResumeEvidence {
                // Workers that an earlier run saw save may be killed before they can say so again.
                uses_channel: settings.options.expects_channel
                    || settings.history.highest_saved.is_some(),
                is_resumable: true,
                idle_runs: settings.history.idle_runs + 1,
            },
            stop: Stop::default(),
            cause: None,
            recovery: Recovery::default(),
            heartbeats: HeartbeatMonitor::new(settings.agent_nodes.len()),
            hangs: HangDetector::new(now),
            exit_barrier: ExitBarrier::default(),
            steps: None,
            actions: VecDeque::new(),
            settings,
        }
    }

    pub fn handle(&mut self, now: Instant, input: LeaderInput) {
        match input {
            _ if matches!(self.phase, Phase::Ended) => return,
            LeaderInput::Report(agent, _) | LeaderInput::Lost(agent) if !self.listens_to(agent) => {
            }
            LeaderInput::Report(agent, report) => self.hear(now, agent, report),
            LeaderInput::Lost(agent) => {
                let error = Error::failed(format_args!(
                    "the ddpl agent on {} is gone: it was killed, or its node failed",
                    self.membership.host(agent)
                ));
                self.lose(now, agent, error);
            }
            LeaderInput::Woke => self.stop_state.ask_again(now),
            LeaderInput::Status(answer) => self.hear_slurm(now, answer),
            LeaderInput::Requeued(result) => self.stop.requeued(result),
            LeaderInput::Refuse(error) => self.fail(now, error, FailureKind::Permanent),
            LeaderInput::NotStarted(error) => self.give_up(now, error),
        }
        self.advance(now);
    }

    pub fn agent_nodes(&self) -> &[usize] {
        self.membership.agent_nodes()
    }

    pub fn listens_to(&self, agent: usize) -> bool {
        !self.membership.is_lost(agent)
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
            Phase::Aborting { since } => Some(*since + ABORT_TIMEOUT),
            Phase::Recovering => self.recovery_deadline(),
            Phase::Concluding => None,
            Phase::Ended => return None,
        };
        [of_phase, self.stop_state.deadline(), self.requeue_deadline(), self.heartbeats.next_search]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn advance(&mut self, now: Instant) {
        if matches!(self.phase, Phase::Ended) {
            return;
        }
        if self.stop_state.advance(now) {
            self.actions.push_back(LeaderAction::AskSlurm);
        }
        for agent in self.heartbeats.silent(now) {
            let (host, silence) = (self.membership.host(agent), brief(HEARTBEAT_TIMEOUT));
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
            Phase::Running(_) | Phase::Aborting { .. } if self.membership.awaits_nobody() => {
                self.phase = Phase::Recovering
            }
            Phase::Aborting { since } if now >= since + ABORT_TIMEOUT => {
                let (waited, hosts) = (brief(ABORT_TIMEOUT), self.membership.awaited_hosts());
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
            self.actions.push_back(LeaderAction::End(conclusion, self.steps));
        }
    }

    fn hear(&mut self, now: Instant, agent: usize, report: Report) {
        if agent > 0 {
            self.heartbeats.heard(now, agent);
        }
        match report {
            Report::Join { task, .. } => self.membership.join(agent, task),
            Report::Ping => self.actions.push_back(LeaderAction::Tell(agent, Order::Pong)),
            Report::Signalled(signal) => self.stop_state.signalled(now, signal),
            Report::ForceStop => {
                self.warn("killing the workers, whether or not they have saved".into());
                self.abort(now);
            }
            // An agent with no workers left can answer a hold so late that a restart has begun.
            Report::Workers(generation, _) if generation != self.recovery.starts => {}
            Report::Workers(_, report) => self.hear_of_workers(now, agent, report),
        }
    }

    fn broadcast(&mut self, order: WorkerOrder) {
        self.actions
            .push_back(LeaderAction::Broadcast(Order::Workers(self.recovery.starts, order)));
    }

    fn hear_of_workers(&mut self, now: Instant, agent: usize, report: WorkerReport) {
        let saves = if let Phase::Running(saves) = &mut self.phase { Some(saves) } else { None };
        match report {
            WorkerReport::UsesChannel => self.evidence.uses_channel = true,
            WorkerReport::CanSave(rank, can_save) => self.can_save(rank, can_save),
            WorkerReport::Held(highest) => {
                saves.into_iter().for_each(|saves| saves.held(agent, highest))
            }
            WorkerReport::Request(rank, Request::Saved { step, background, error }) => {
                if let Some(Err(failure)) =
                    saves.map(|saves| saves.saved(now, rank, step, !background, error))
                {
                    self.worker_failed(now, failure);
                }
            }
            WorkerReport::Request(_, Request::Begin { step, total }) => {
                self.hangs.began(now, total);
                self.actions.push_back(LeaderAction::Began { step, total });
            }
            WorkerReport::Request(_, Request::Step { step }) => {
                let steps = self.steps.get_or_insert(Steps { first: step, last: step, count: 0 });
                (steps.last, steps.count) = (step, steps.count + 1);
                self.exit_barrier.stepped(now);
                self.hangs.stepped(now, step);
                self.actions.push_back(LeaderAction::Stepped(step));
            }
            WorkerReport::Request(_, Request::Log { step, values }) => {
                self.actions.push_back(LeaderAction::Log { step, values })
            }
            WorkerReport::Request(rank, Request::Phase { name, seconds }) => {
                self.hangs.phase(now, rank, name.clone(), seconds);
                self.actions
                    .extend((rank == 0).then_some(LeaderAction::Record(RunEvent::Phase { name })));
            }
            WorkerReport::Request(_, Request::Put { key, value }) => match self
                .store
                .put(key, value.clone())
            {
                Some(waiting) => {
                    waiting.into_iter().for_each(|rank| self.send_value(rank, value.clone()))
                }
                None => self.fail(
                    now,
                    Error::failed("the workers put more than the limit of 16 MiB on the channel"),
                    FailureKind::Permanent,
                ),
            },
            WorkerReport::Request(_, Request::Hello { .. } | Request::Fail { .. }) => {}
            WorkerReport::Request(rank, Request::Get { key }) => {
                self.store.get(rank, key).into_iter().for_each(|value| self.send_value(rank, value))
            }
            WorkerReport::Exited(rank, ending) => {
                saves.into_iter().for_each(|saves| saves.exited(rank));
                self.hangs.continued(now, rank);
                match ending {
                    ExitKind::Finished => self.exit_barrier.finish(now, rank),
                    ExitKind::Killed(signal) => self.killed_unsaved(rank, signal),
                    ExitKind::Stopped => {}
                }
            }
            WorkerReport::Failed(failure) => self.worker_failed(now, failure),
            WorkerReport::Paused(rank, true) => self.hangs.paused(now, rank),
            WorkerReport::Paused(rank, false) => self.hangs.continued(now, rank),
            WorkerReport::Snapshot(rank, snapshot) => self.hangs.add_snapshot(rank, snapshot),
            WorkerReport::Leftovers => self.recovery.has_leftovers = true,
            WorkerReport::Done => self.membership.leave(agent),
        }
    }

    fn warn(&mut self, text: String) {
        self.actions.push_back(LeaderAction::Warn(text));
    }

    fn send_value(&mut self, rank: u32, value: String) {
        self.actions.push_back(LeaderAction::Tell(
            self.membership.agent_of(rank),
            Order::Workers(self.recovery.starts, WorkerOrder::Value(rank, value)),
        ));
    }

    fn save_period(&self) -> Option<Duration> {
        self.evidence.uses_channel.then_some(self.settings.options.checkpoint_every)
    }

    fn advance_saves(&mut self, now: Instant) {
        let period = self.save_period();
        let Phase::Running(saves) = &mut self.phase else { return };
        for outcome in saves.advance(now, period, self.stop_state.is_stopping()) {
            match outcome {
                saves::SaveOutcome::Broadcast(order) => {
                    if matches!(order, WorkerOrder::Release { .. }) {
                        self.hangs.progressed(now);
                    }
                    self.broadcast(order)
                }
                saves::SaveOutcome::Saved { step, took } => {
                    self.stop_state.timer.note_save(took);
                    if Some(step) > self.settings.history.highest_saved {
                        self.evidence.idle_runs = 0;
                    }
                    let event = RunEvent::Saved { step, seconds: took.as_millis() as f64 / 1e3 };
                    self.actions.extend([
                        LeaderAction::Record(event),
                        LeaderAction::Say(format!("saved step {step} in {}", brief(took))),
                    ]);
                }
                saves::SaveOutcome::NotSaved { rank, step, why } => {
                    let rank = self.membership.name_ranks(&[rank]);
                    self.warn(format!(
                        "{rank} could not save step {step}: {why}\n  earlier checkpoints are unharmed"
                    ));
                    self.actions.push_back(LeaderAction::Record(RunEvent::SaveFailed {
                        step,
                        message: why,
                    }));
                }
                saves::SaveOutcome::Overdue { step, ranks } => {
                    let ranks = self.membership.name_ranks(&ranks);
                    let error = format!("waited half an hour for {ranks} to save step {step}");
                    self.fail(now, Error::failed(error), FailureKind::Certain);
                }
            }
        }
    }
}
