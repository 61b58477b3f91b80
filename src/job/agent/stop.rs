//! Signals to and about workers, and what a worker's exit means in their light.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::{Agent, AgentAction, KILL_DELAY, SIGNAL_SKEW, WorkerCommand};
use crate::error::exit;
use crate::job::failure::{Failure, WorkerStatus};
use crate::job::protocol::{ExitKind, Report, WorkerReport};
use crate::job::signal::Signal;
use crate::procfs::SignalSet;

#[derive(Serialize, Deserialize)]
pub struct WorkerExit {
    pub status: WorkerStatus,
    /// Its handlers at the end.
    pub caught: SignalSet,
    /// It was not yet dying when its agent set out to end it.
    pub was_provoked: bool,
    /// The lines of the error that it wrote to its error file.
    pub recorded: Option<Vec<String>>,
}

impl From<WorkerStatus> for WorkerExit {
    fn from(status: WorkerStatus) -> Self {
        Self { status, caught: SignalSet::default(), was_provoked: false, recorded: None }
    }
}

/// A death by a signal that Slurm may be about to send to the agent too.
pub struct Suspect {
    pub until: Instant,
    signal: Signal,
    can_save: bool,
    failure: Failure,
}

impl Agent {
    pub(super) fn signalled(&mut self, now: Instant, signal: Signal) {
        self.is_stopping = true;
        // One Ctrl-C can arrive twice: for the process, and for its group.
        let is_second =
            signal == Signal::INT && now > *self.first_interrupt.get_or_insert(now) + SIGNAL_SKEW;
        let report = if is_second { Report::ForceStop } else { Report::Signalled(signal) };
        self.actions.push_back(AgentAction::Report(report));
    }

    pub(super) fn signalled_directly(
        &mut self,
        now: Instant,
        index: usize,
        signal: Signal,
        is_caught: bool,
    ) {
        // The agent nearly always gets it too, but `pkill -f` may match only the worker.
        if !self.is_stopping {
            self.signalled(now, signal);
        }
        if is_caught {
            self.workers[index].has_notice |= signal == self.notice;
            self.warned(index);
        } else {
            self.workers[index].uncaught = Some((now, signal));
        }
    }

    fn warned(&mut self, index: usize) {
        self.workers[index].is_warned = true;
        self.report(WorkerReport::CanSave(self.workers[index].rank, true));
    }

    /// The notice would kill a worker that has no handler yet, so it waits for one.
    pub(super) fn notify(&mut self, now: Instant, index: usize, caught: SignalSet) {
        let worker = &mut self.workers[index];
        if caught.contains(self.notice.0) && !std::mem::replace(&mut worker.has_notice, true) {
            self.actions.push_back(AgentAction::Worker(index, WorkerCommand::Signal(self.notice)));
            self.warned(index);
        } else if let Some(signal) =
            self.forward.filter(|_| !worker.is_warned && !worker.has_forwarded_signal)
        {
            worker.has_forwarded_signal = true;
            // TERM comes to one process; the others come from a terminal, to a whole group.
            let command = if signal == Signal::TERM {
                WorkerCommand::Signal(signal)
            } else {
                WorkerCommand::SignalGroup(signal)
            };
            self.actions.push_back(AgentAction::Worker(index, command));
            if !caught.contains(signal.0) {
                worker.kill_at = Some(now + KILL_DELAY);
            }
        }
    }

    pub(super) fn judge(
        &mut self,
        now: Instant,
        index: usize,
        exit: WorkerExit,
        last_stderr: Vec<String>,
    ) {
        let worker = &mut self.workers[index];
        worker.has_exited = true;
        worker.kill_at.get_or_insert(now + KILL_DELAY);
        let was_told =
            if worker.uses_channel { self.saves.was_told_to_stop(index) } else { worker.is_warned };
        // A shell passes on the signal that killed its child as 128 + N, or races on to its end.
        let just_struck =
            worker.uncaught.filter(|&(at, _)| now < at + SIGNAL_SKEW && !worker.uses_channel);
        let killer =
            Signal::STOPS.into_iter().chain([self.notice]).find(|&signal| match exit.status {
                WorkerStatus::Signal(fatal) => fatal == signal,
                WorkerStatus::Code(0) => just_struck.is_some_and(|(_, struck)| struck == signal),
                WorkerStatus::Code(code) => code == i32::from(exit::by_signal(signal.0)),
                _ => false,
            });
        let failure = Failure {
            rank: worker.rank,
            status: exit.status,
            message: worker.message.take(),
            is_final: worker.is_message_final,
            is_recorded: exit.recorded.is_some(),
            last_lines: exit.recorded.unwrap_or(last_stderr),
        };
        let ending = match (&failure.status, killer) {
            // Its peers may have failed first, of having lost it.
            (status, _)
                if self.is_aborting
                    && (failure.is_final
                        || !exit.was_provoked && status.is_certainly_a_cause()) =>
            {
                return self.fail(now, failure);
            }
            _ if self.is_aborting || worker.has_forwarded_signal => ExitKind::Stopped,
            (&WorkerStatus::Code(code), _)
                if was_told && [0, exit::UNFINISHED.into()].contains(&code) =>
            {
                ExitKind::Stopped
            }
            (_, Some(signal)) => {
                // A shell with an EXIT trap catches the notice only to die of it.
                let can_save = exit.caught.contains(self.notice.0) && signal != self.notice;
                return worker.suspect =
                    Some(Suspect { until: now + SIGNAL_SKEW, signal, can_save, failure });
            }
            (WorkerStatus::Code(0), None) => ExitKind::Finished,
            _ => return self.fail(now, failure),
        };
        if let Some(step) = self.saves.unconfirmed_save(index).filter(|_| !self.is_aborting) {
            self.actions.push_back(AgentAction::Warn(format!(
                "rank {} never said that it saved step {step}",
                failure.rank
            )));
        }
        self.report(WorkerReport::Exited(failure.rank, ending));
    }

    pub(super) fn settle_suspect(&mut self, now: Instant, index: usize) {
        match self.workers[index]
            .suspect
            .take_if(|suspect| self.is_stopping || now >= suspect.until)
        {
            Some(Suspect { signal, can_save, failure: Failure { rank, .. }, .. })
                if self.is_stopping =>
            {
                self.report(WorkerReport::CanSave(rank, can_save));
                self.report(WorkerReport::Exited(rank, ExitKind::Killed(signal)));
            }
            Some(suspect) => self.fail(now, suspect.failure),
            None => {}
        }
    }
}
