//! One worker's life: the signals that it has had, and what its exit means in their light.

use std::time::{Duration, Instant};

use ddpl_shared::error::exit;

use super::{SIGNAL_SKEW, WorkerCommand, WorkerExit};
use crate::job::failure::{Failure, WorkerStatus};
use crate::job::protocol::ExitKind;
use crate::job::signal::Signal;

/// KILL comes this long after TERM, or after a worker's exit for what it left behind.
const KILL_DELAY: Duration = Duration::from_secs(1);
/// How long killed processes may take to go. One that is stuck in a driver never does.
const KILL_TIMEOUT: Duration = Duration::from_secs(20);

pub enum Worker {
    Running(RunningWorker),
    /// It has been told to end, and will soon be made to.
    Terminating(RunningWorker, Kill),
    /// Its descendants may be left.
    Exited(Kill),
    /// Its descendants are gone too, or have been given up on.
    Gone,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kill {
    DueAt(Instant),
    SentAt(Instant),
}

#[derive(Default)]
pub struct RunningWorker {
    caught: CaughtSignal,
    has_forwarded_signal: bool,
    /// The last signal that came to it directly and that it did not catch, and when.
    uncaught: Option<(Instant, Signal)>,
    /// Why it is about to fail, and whether running again would not help.
    explanation: Option<(String, bool)>,
}

/// Once it has caught a signal that stops the job, exit 0 means "saved" and not "finished".
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum CaughtSignal {
    #[default]
    None,
    Other,
    Notice,
}

pub struct ExitContext {
    pub rank: u32,
    pub notice: Signal,
    pub is_aborting: bool,
    /// It is absent if it does not use the channel.
    pub was_told_to_stop: Option<bool>,
    pub is_stopping: bool,
    /// It is absent unless the worker has said how many steps there are.
    pub has_steps_left: Option<bool>,
}

pub enum ExitVerdict {
    Clean(ExitKind),
    Failed(Failure),
    /// It died of a signal that Slurm may be about to send to the agent too.
    Signalled(SignalDeath),
}

pub struct SignalDeath {
    /// When it counts as a failure, if the job is still not stopping.
    pub until: Instant,
    pub signal: Signal,
    pub can_save: bool,
    pub failure: Failure,
}

impl Worker {
    pub fn running(&mut self) -> Option<&mut RunningWorker> {
        match self {
            Self::Running(running) | Self::Terminating(running, _) => Some(running),
            Self::Exited(_) | Self::Gone => None,
        }
    }

    pub fn kill_soon(&mut self, now: Instant) {
        if let Self::Running(running) = self {
            *self = Self::Terminating(std::mem::take(running), Kill::DueAt(now + KILL_DELAY));
        }
    }

    /// Returns what was known of it while it ran.
    pub fn exit(&mut self, now: Instant) -> Option<RunningWorker> {
        self.kill_soon(now);
        let Self::Terminating(running, kill) = self else { return None };
        let running = std::mem::take(running);
        *self = Self::Exited(*kill);
        Some(running)
    }

    pub fn deadline(&self) -> Option<Instant> {
        let (Self::Terminating(_, kill) | Self::Exited(kill)) = self else { return None };
        Some(match *kill {
            Kill::DueAt(at) => at,
            Kill::SentAt(at) => at + KILL_TIMEOUT,
        })
    }

    /// Call it at the deadline. Returns whether to kill it now; otherwise it is given up on.
    pub fn escalate(&mut self, now: Instant) -> bool {
        match self {
            Self::Terminating(_, kill @ Kill::DueAt(_)) | Self::Exited(kill @ Kill::DueAt(_)) => {
                *kill = Kill::SentAt(now)
            }
            _ => *self = Self::Gone,
        }
        !matches!(self, Self::Gone)
    }
}

impl RunningWorker {
    pub fn has_notice(&self) -> bool {
        self.caught == CaughtSignal::Notice
    }

    pub fn explain(&mut self, message: String, is_final: bool) {
        self.explanation = Some((message, is_final));
    }

    pub fn catch(&mut self, is_notice: bool) {
        self.caught =
            self.caught.max(if is_notice { CaughtSignal::Notice } else { CaughtSignal::Other });
    }

    pub fn fail_to_catch(&mut self, now: Instant, signal: Signal) {
        self.uncaught = Some((now, signal));
    }

    /// Returns nothing if it is saving, or has had the signal.
    pub fn forward(&mut self, signal: Signal) -> Option<WorkerCommand> {
        let is_due = self.caught == CaughtSignal::None
            && !std::mem::replace(&mut self.has_forwarded_signal, true);
        // TERM comes to one process; the others come from a terminal, to a whole group.
        let send =
            if signal == Signal::TERM { WorkerCommand::Signal } else { WorkerCommand::SignalGroup };
        is_due.then(|| send(signal))
    }

    pub fn judge(self, now: Instant, exit: WorkerExit, context: &ExitContext) -> ExitVerdict {
        let &ExitContext { rank, notice, is_aborting, was_told_to_stop, .. } = context;
        let was_signalled = self.uncaught.is_some() || self.caught != CaughtSignal::None;
        let may_hide_work = exit.is_wrapper && context.has_steps_left.unwrap_or(was_signalled);
        let is_cut_short = context.is_stopping && (may_hide_work || exit.is_survivor);
        // A shell passes on the signal that killed its child as 128 + N, or races on to its end.
        let just_struck =
            self.uncaught.filter(|&(at, _)| now < at + SIGNAL_SKEW && was_told_to_stop.is_none());
        let killer = Signal::stops(notice).find(|&signal| match exit.status {
            WorkerStatus::Signal(fatal) => fatal == signal,
            WorkerStatus::Code(0) => just_struck.is_some_and(|(_, struck)| struck == signal),
            WorkerStatus::Code(code) => code == i32::from(exit::by_signal(signal.0)),
            _ => false,
        });
        let was_told = was_told_to_stop.unwrap_or(self.caught != CaughtSignal::None);
        let failure = Failure {
            rank,
            status: exit.status,
            is_final: matches!(self.explanation, Some((_, true))),
            message: self.explanation.map(|(message, _)| message),
            is_recorded: exit.recorded.is_some(),
            last_lines: exit.recorded.unwrap_or(exit.last_stderr),
            symptom: exit.symptom,
        };
        let is_own_fault = failure.is_final
            || failure.symptom.node_fault.is_some()
            || !exit.was_provoked && failure.status.is_certainly_a_cause();
        let is_chosen =
            [0, exit::UNFINISHED.into()].map(WorkerStatus::Code).contains(&failure.status);
        let is_forced = is_aborting || self.has_forwarded_signal;
        match (&failure.status, killer) {
            // Its peers may have failed first, of having lost it.
            _ if is_aborting && is_own_fault => ExitVerdict::Failed(failure),
            _ if is_chosen && (is_forced || was_told) => ExitVerdict::Clean(ExitKind::Stopped),
            _ if is_forced => ExitVerdict::Clean(ExitKind::Interrupted),
            // A pipeline has the status of its last program, such as a `tee` that TERM has killed.
            (WorkerStatus::Code(_), Some(Signal::TERM)) if was_told && exit.is_wrapper => {
                ExitVerdict::Clean(ExitKind::Stopped)
            }
            (_, Some(signal)) => {
                // A shell with an EXIT trap catches the notice only to die of it.
                let (until, can_save) =
                    (now + SIGNAL_SKEW, exit.caught.contains(notice.0) && signal != notice);
                ExitVerdict::Signalled(SignalDeath { until, signal, can_save, failure })
            }
            (WorkerStatus::Code(0), None) if is_cut_short => ExitVerdict::Clean(ExitKind::Stopped),
            (WorkerStatus::Code(0), None) => ExitVerdict::Clean(ExitKind::Finished),
            _ => ExitVerdict::Failed(failure),
        }
    }
}
