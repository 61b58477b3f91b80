//! Waiting for every agent, and starting their workers.

use std::time::{Duration, Instant};

use super::hangs::HangDetector;
use super::recovery::FailureKind;
use super::saves::SaveCoordinator;
use super::{Leader, LeaderAction, Phase};
use crate::duration::brief;
use crate::error::Error;

const REMINDER: Duration = Duration::from_secs(15);
/// How long agents have to join a job that has failed already, to be told so.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(20);

impl Leader {
    fn is_refused(&self) -> bool {
        self.cause.is_some() && self.remedy().is_none()
    }

    pub(super) fn joining_deadline(&self, since: Instant, has_reminded: bool) -> Instant {
        match (self.is_refused(), has_reminded) {
            (true, _) => since + REFUSAL_TIMEOUT,
            (_, true) => since + self.settings.options.join_timeout,
            _ => since + REMINDER.min(self.settings.options.join_timeout),
        }
    }

    pub(super) fn advance_joining(&mut self, now: Instant) {
        let Phase::Joining { since, has_reminded } = self.phase else { return };
        let is_due = now >= self.joining_deadline(since, has_reminded);
        if self.stop_state.is_urgent() || (self.is_refused() && is_due) {
            self.phase = Phase::Concluding;
        } else if self.membership.awaits_nobody() && self.cause.is_some() {
            self.phase = Phase::Recovering;
        } else if self.membership.awaits_nobody() {
            self.start(now);
        } else if now >= since + self.settings.options.join_timeout {
            self.stop_waiting(now);
        } else if is_due {
            self.phase = Phase::Joining { since, has_reminded: true };
            let hosts = self.membership.awaited_hosts();
            self.actions
                .push_back(LeaderAction::Say(format!("waiting for the tasks on {hosts} to join")));
        }
    }

    fn stop_waiting(&mut self, now: Instant) {
        let (waited, hosts) =
            (brief(self.settings.options.join_timeout), self.membership.awaited_hosts());
        let error = Error::failed(format_args!("waited {waited} for the tasks on {hosts} to join"))
            .help("see their output for errors; they must be able to reach this node over TCP");
        self.membership
            .awaited()
            .into_iter()
            .for_each(|agent| self.lose(now, agent, error.clone()));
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
        self.fail(now, error, FailureKind::Permanent);
    }

    pub(super) fn start(&mut self, now: Instant) {
        let layout = match self
            .membership
            .learn_nodes()
            .and_then(|()| self.membership.assign_ranks(self.settings.options.nproc))
        {
            Ok(layout) => layout,
            Err(error) => return self.give_up(now, error),
        };
        self.recovery.starts += 1;
        let generation = self.recovery.starts;
        if generation == 1 {
            self.actions.extend(layout.warnings.into_iter().map(LeaderAction::Warn));
        }
        let lost_nodes = self.membership.left_out();
        self.actions.push_back(LeaderAction::Start {
            assignments: layout.assignments,
            generation,
            lost_nodes,
        });
        self.evidence.is_resumable = false;
        (self.store, self.exit_barrier) = Default::default();
        self.hangs = HangDetector::new(now);
        self.phase = Phase::Running(SaveCoordinator::new(
            now,
            self.membership.awaited(),
            self.membership.ranks(),
        ));
    }
}
