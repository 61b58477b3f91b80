//! Waiting for every agent, and starting their workers.

use std::time::{Duration, Instant};

use super::hangs::Watch;
use super::recovery::Kind;
use super::saves::Saves;
use super::{Action, Leader, Phase};
use crate::duration::brief;
use crate::error::Error;

const REMINDER: Duration = Duration::from_secs(15);
/// How long agents have to join a job that has failed already, to be told so.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(20);

impl Leader {
    fn is_refused(&self) -> bool {
        self.cause.is_some() && self.remedy().is_none()
    }

    pub(super) fn joining_deadline(&self, since: Instant, has_reminded: bool) -> Instant {
        match (self.is_refused(), has_reminded) {
            (true, _) => since + REFUSAL_PATIENCE,
            (_, true) => since + self.settings.join_timeout,
            _ => since + REMINDER.min(self.settings.join_timeout),
        }
    }

    pub(super) fn advance_joining(&mut self, now: Instant) {
        let Phase::Joining { since, has_reminded } = self.phase else { return };
        let is_due = now >= self.joining_deadline(since, has_reminded);
        if self.fate.is_urgent() || (self.is_refused() && is_due) {
            self.phase = Phase::Concluding;
        } else if self.roster.awaits_nobody() && self.cause.is_some() {
            self.phase = Phase::Recovering;
        } else if self.roster.awaits_nobody() {
            self.start(now);
        } else if now >= since + self.settings.join_timeout {
            self.stop_waiting(now);
        } else if is_due {
            self.phase = Phase::Joining { since, has_reminded: true };
            let hosts = self.roster.awaited_hosts();
            self.actions
                .push_back(Action::Say(format!("waiting for the tasks on {hosts} to join")));
        }
    }

    fn stop_waiting(&mut self, now: Instant) {
        let (waited, hosts) = (brief(self.settings.join_timeout), self.roster.awaited_hosts());
        let error = Error::failed(format_args!("waited {waited} for the tasks on {hosts} to join"))
            .help("see their output for errors; they must be able to reach this node over TCP");
        self.roster.awaited().into_iter().for_each(|agent| self.lose(now, agent, error.clone()));
        if self.may_shrink() {
            self.phase = Phase::Recovering;
        } else {
            // What keeps a task from joining is nearly always the same in the next run.
            self.cause = None;
            self.give_up(now, error);
        }
    }

    /// Fails before any worker has started.
    pub(super) fn give_up(&mut self, now: Instant, error: Error) {
        self.phase = Phase::Concluding;
        self.fail(now, error, Kind::Permanent);
    }

    pub(super) fn start(&mut self, now: Instant) {
        let layout =
            match self.roster.learn_nodes().and_then(|()| self.roster.deal(self.settings.nproc)) {
                Ok(layout) => layout,
                Err(error) => return self.give_up(now, error),
            };
        let attempt = self.recovery.starts;
        self.recovery.starts += 1;
        if attempt == 0 {
            self.actions.extend(layout.warnings.into_iter().map(Action::Warn));
        }
        let lost_nodes = self.roster.left_out();
        self.actions.push_back(Action::Start { seats: layout.seats, attempt, lost_nodes });
        self.evidence.is_resumable = false;
        (self.board, self.stragglers) = Default::default();
        self.watch = Watch::new(now);
        self.phase = Phase::Running(Saves::new(now, self.roster.awaited(), self.roster.ranks()));
    }
}
