//! Telling a generation's workers of a stop, and how long they may take.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use ddpl_shared::run_dir::events::RunEvent;

use super::LeaderAction::{self, Record, Say, Warn};
use super::stop_state::StopReason;
use super::timers::{HANDLER_TIMEOUT, STOP_TIMEOUT};
use super::worker_set::{PartContext, WorkerSet};
use crate::job::options::RequeueMode;
use crate::job::protocol::WorkerOrder;
use crate::job::signal::Signal;
use crate::job::verdict::Cause;

/// What began the stop, what that meant if it is known, and the lead.
pub type StopFacts = (StopReason, Option<Cause>, Duration);

#[derive(Default)]
pub struct WorkerStop {
    /// When the workers were told, and how long they have.
    told: Option<(Instant, Duration)>,
    /// The ranks that have a handler for the notice.
    savers: BTreeSet<u32>,
    has_forwarded: bool,
    has_missed_handlers: bool,
    has_told_of_kill: bool,
}

impl WorkerStop {
    pub fn can_save(&mut self, rank: u32, can_save: bool) {
        if can_save {
            self.savers.insert(rank);
        } else {
            self.savers.remove(&rank);
        }
    }

    pub fn has_savers(&self) -> bool {
        !self.savers.is_empty()
    }

    pub fn killed_unsaved(&mut self, rank: u32, signal: Signal) -> Option<LeaderAction> {
        (!std::mem::replace(&mut self.has_told_of_kill, true)).then_some(Warn(format!(
            "rank {rank} was killed by {signal} before it could save\n  \
             help: have it handle or ignore {signal}"
        )))
    }

    /// Call it whenever the job is stopping.
    pub fn tell(&mut self, cx: &mut PartContext, (reason, cause, lead): StopFacts) {
        if self.told.is_none() {
            let is_interrupt = reason == StopReason::Signal(Signal::INT);
            let hint = if is_interrupt { " (Ctrl-C again to kill)" } else { "" };
            cx.broadcast(WorkerOrder::Stop);
            cx.out.push(Record(RunEvent::Stopping { cause: reason.to_string() }));
            cx.out.push(Say(format!("stopping: {reason}{hint}")));
        }
        let (since, timeout) = self.told.get_or_insert((cx.now, STOP_TIMEOUT));
        *timeout = STOP_TIMEOUT.max(lead);
        let last_signal = match cause {
            Some(Cause::Cancelled(signal)) => signal,
            Some(Cause::RequeuedBySlurm | Cause::TimedOut) => Signal::TERM,
            _ => return,
        };
        if !std::mem::replace(&mut self.has_forwarded, true) {
            *since = cx.now;
            cx.broadcast(WorkerOrder::Forward(last_signal));
        }
    }

    /// Workers that take no notice of a mere warning are left to run.
    fn must_stop(&self, workers: &WorkerSet) -> bool {
        self.has_forwarded || workers.uses_channel || self.has_savers()
    }

    pub fn deadline(&self, workers: &WorkerSet) -> Option<Instant> {
        let (since, timeout) = self.told?;
        let reminder = (!self.has_missed_handlers).then_some(since + HANDLER_TIMEOUT);
        if self.must_stop(workers) { Some(since + timeout) } else { reminder }
    }

    /// Returns whether the workers' time is up.
    pub fn advance(&mut self, cx: &mut PartContext) -> bool {
        let is_due = cx.is_due(self.deadline(cx.workers));
        if is_due && !self.must_stop(cx.workers) {
            self.has_missed_handlers = true;
            let requeue =
                if cx.options.requeue == RequeueMode::Always { "" } else { " or requeued" };
            cx.warn(format!(
                "no worker handles {} so far: they go on running, and nothing is saved{requeue}",
                cx.options.notice
            ));
        }
        is_due && self.must_stop(cx.workers)
    }
}
