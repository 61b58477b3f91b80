//! Ranks that go on after others have finished: at work, or waiting for a peer that left too early.

use std::time::{Duration, Instant};

use ddpl_shared::error::{Error, Result};
use ddpl_shared::text::duration::brief;

use super::timers::EXIT_REMINDER;
use super::worker_set::{PartContext, WorkerSet};

const HELP: &str = "if ranks are meant to end that far apart, raise --exit-timeout";

pub struct ExitBarrier {
    timeout: Duration,
    /// Rank 0's last step, or the last rank's finish.
    quiet_since: Instant,
    owes_reminder: bool,
}

impl ExitBarrier {
    pub fn new(now: Instant, timeout: Duration) -> Self {
        Self { timeout, quiet_since: now, owes_reminder: timeout > EXIT_REMINDER }
    }

    pub fn progressed(&mut self, now: Instant) {
        self.quiet_since = now;
    }

    pub fn deadline(&self, workers: &WorkerSet) -> Option<Instant> {
        let wait = if self.owes_reminder { EXIT_REMINDER } else { self.timeout };
        self.quiet_since
            .checked_add(wait)
            .filter(|_| !workers.finished.is_empty() && !workers.is_finished())
    }

    pub fn advance(&mut self, cx: &mut PartContext) -> Result<()> {
        if !cx.is_due(self.deadline(cx.workers)) {
            return Ok(());
        }
        let WorkerSet { agent_of, finished, .. } = cx.workers;
        let running = &(0..agent_of.len() as u32).collect() - finished;
        let [finished, running] = [finished, &running].map(|ranks| cx.workers.name_ranks(ranks));
        let timeout = brief(self.timeout);
        if !std::mem::take(&mut self.owes_reminder) {
            let error = format!("{running} had not exited {timeout} after {finished} had");
            return Err(Error::failed(error).help(HELP));
        }
        cx.warn(format!("{finished} finished, but not {running}; the job fails if that lasts for {timeout}\n  help: {HELP}"));
        Ok(())
    }
}
