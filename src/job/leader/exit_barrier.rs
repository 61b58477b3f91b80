//! Ranks that go on after others have finished: at work, or waiting for a peer that left too early.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::{FailureKind, Leader, Phase};
use crate::duration::brief;
use crate::error::Error;

const REMINDER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct ExitBarrier {
    /// The ranks that exited with 0 unasked.
    pub finished: BTreeSet<u32>,
    /// The last sign of progress, once a rank has finished.
    quiet_since: Option<Instant>,
    has_reminded: bool,
}

impl ExitBarrier {
    pub fn finish(&mut self, now: Instant, rank: u32) {
        self.finished.insert(rank);
        self.quiet_since = Some(now);
    }

    pub fn stepped(&mut self, now: Instant) {
        self.quiet_since = self.quiet_since.and(Some(now));
    }
}

impl Leader {
    /// A stop has deadlines of its own.
    pub(super) fn straggler_deadline(&self) -> Option<Instant> {
        let is_open = matches!(self.phase, Phase::Running(_))
            && !self.stop_state.is_stopping()
            && !self.is_finished();
        let timeout = self.settings.options.exit_timeout;
        let wait = if self.exit_barrier.has_reminded { timeout } else { timeout.min(REMINDER) };
        self.exit_barrier.quiet_since.filter(|_| is_open)?.checked_add(wait)
    }

    pub(super) fn advance_stragglers(&mut self, now: Instant) {
        if self.straggler_deadline().is_none_or(|at| now < at) {
            return;
        }
        let (finished, running): (Vec<_>, Vec<_>) = (0..self.membership.ranks())
            .partition(|rank| self.exit_barrier.finished.contains(rank));
        let (finished, running) =
            (self.membership.name_ranks(&finished), self.membership.name_ranks(&running));
        let (timeout, help) = (
            self.settings.options.exit_timeout,
            "if ranks are meant to end that far apart, raise --exit-timeout",
        );
        let shown = brief(timeout);
        if timeout > REMINDER && !std::mem::replace(&mut self.exit_barrier.has_reminded, true) {
            self.warn(format!("{finished} finished, but not {running}; the job fails if that lasts for {shown}\n  help: {help}"));
        } else {
            let error = Error::failed(format_args!(
                "{running} had not exited {shown} after {finished} had"
            ));
            self.fail(now, error.help(help), FailureKind::Certain);
        }
    }
}
