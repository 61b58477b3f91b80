//! Are we stopping, and why? The first is settled at once; the second may need Slurm's word, and
//! never holds up the save.

use std::fmt;
use std::time::{Duration, Instant};

use super::LeaderSettings;
use super::time_limit::StopTimer;
use super::timers::{ANSWER_TIMEOUT, SOONEST_RETRY};
use crate::cluster::slurm::controller::{JobState, JobStatus, SlurmError};
use crate::job::attempt::LastStatus;
use crate::job::signal::Signal;
use crate::job::verdict::Cause;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopReason {
    TimeLimit,
    Signal(Signal),
    BadNode,
    Cancel,
}

impl fmt::Display for StopReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TimeLimit => f.write_str("the time limit is near"),
            Self::BadNode => f.write_str("a node has failed"),
            Self::Cancel => f.write_str("ddpl cancel was run"),
            Self::Signal(signal) => write!(f, "got {signal}"),
        }
    }
}

pub struct StopState {
    timer: StopTimer,
    notice: Signal,
    /// It counts those before this run.
    requeues: u32,
    is_batch_job: bool,
    is_login: bool,
    reason: Option<StopReason>,
    /// The timer, a warning signal, or a bad node.
    has_notice: bool,
    was_signalled: bool,
    interrupt: Option<Signal>,
    /// When the first TERM came.
    term: Option<Instant>,
    last_status: Option<JobStatus>,
    /// The latest answer to a question asked after a TERM.
    after_term: Option<JobStatus>,
    /// Slurm is asked until then about a TERM that is unexplained.
    doubt_until: Option<Instant>,
    query: SlurmQuery,
    failures: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum SlurmQuery {
    /// There is no Slurm, or no way to ask it.
    Never,
    At(Instant),
    /// `is_stale` if a signal came after it was asked.
    Asked {
        is_stale: bool,
    },
}

impl StopState {
    pub fn new(now: Instant, settings: &LeaderSettings) -> Self {
        let job = settings.job.as_ref();
        let place = job.and_then(|job| job.place_in_array);
        let mut timer =
            StopTimer::new(settings.options.lead, place, &settings.history.recent_saves);
        timer.set(now, job.and_then(|job| job.time));
        Self {
            timer,
            notice: settings.options.notice,
            requeues: job.map_or(0, |job| job.requeues),
            is_batch_job: job.is_some_and(|job| !job.is_login),
            is_login: job.is_some_and(|job| job.is_login),
            reason: None,
            has_notice: false,
            was_signalled: false,
            interrupt: None,
            term: None,
            last_status: None,
            after_term: None,
            doubt_until: None,
            query: if job.is_some() { SlurmQuery::At(now) } else { SlurmQuery::Never },
            failures: 0,
        }
    }

    pub fn timer(&self) -> &StopTimer {
        &self.timer
    }

    pub fn note_save(&mut self, took: Duration) {
        self.timer.note_save(took);
    }

    pub fn note_step(&mut self, now: Instant, generation: u32) {
        self.timer.note_step(now, generation);
    }

    pub fn requeues(&self) -> u32 {
        self.requeues
    }

    pub fn is_batch_job(&self) -> bool {
        self.is_batch_job
    }

    pub fn last_status(&self) -> Option<JobStatus> {
        self.last_status
    }

    pub fn status_for_attempt(&self) -> LastStatus {
        let is_current = self.reason == Some(StopReason::TimeLimit)
            && !self.was_signalled
            && self.last_status.is_some_and(|status| !status.preempted);
        LastStatus { status: self.last_status, is_current }
    }

    pub fn is_requeued(&self) -> bool {
        self.last_status.is_some_and(|status| status.requeues > self.requeues)
    }

    pub fn reason(&self) -> Option<StopReason> {
        self.reason
    }

    pub fn is_stopping(&self) -> bool {
        self.reason.is_some()
    }

    pub fn can_ask(&self) -> bool {
        self.query != SlurmQuery::Never
    }

    /// Returns whether the stop is more than a warning, so that workers are not worth starting.
    pub fn is_urgent(&self) -> bool {
        self.term.is_some() || self.interrupt.is_some()
    }

    pub fn signalled(&mut self, now: Instant, signal: Signal) {
        self.reason.get_or_insert(StopReason::Signal(signal));
        self.was_signalled = true;
        let is_warning = signal.is_warning(self.notice, self.is_batch_job);
        match signal {
            // Asking again shows the new end time, if this is a preemption.
            _ if is_warning && std::mem::replace(&mut self.has_notice, true) => return,
            _ if is_warning => {}
            Signal::TERM => {
                self.term.get_or_insert(now);
                if self.query != SlurmQuery::Never {
                    self.doubt_until.get_or_insert(now + ANSWER_TIMEOUT);
                }
            }
            _ => return self.interrupt = self.interrupt.or(Some(signal)),
        }
        self.ask_again(now);
    }

    pub fn cancel(&mut self) {
        self.reason.get_or_insert(StopReason::Cancel);
        self.interrupt.get_or_insert(Signal::TERM);
    }

    pub fn give_up_allocation(&mut self) {
        (self.reason, self.has_notice) = (Some(StopReason::BadNode), true);
    }

    pub fn ask_again(&mut self, now: Instant) {
        self.failures = 0;
        match &mut self.query {
            SlurmQuery::Never => {}
            SlurmQuery::At(at) => *at = now,
            SlurmQuery::Asked { is_stale } => *is_stale = true,
        }
    }

    pub fn answered(&mut self, now: Instant, answer: &Result<JobStatus, SlurmError>) {
        let is_stale = self.query == SlurmQuery::Asked { is_stale: true };
        self.query = match *answer {
            Err(SlurmError::Unavailable(_)) => {
                self.doubt_until = None;
                SlurmQuery::Never
            }
            Err(SlurmError::Failed(_)) => {
                let longest = if self.doubt_until.is_some() {
                    SOONEST_RETRY
                } else {
                    self.timer.poll_interval()
                };
                self.failures = (self.failures + 1).min(16);
                SlurmQuery::At(now + (SOONEST_RETRY * (1 << self.failures)).min(longest))
            }
            Ok(status) => {
                let is_first = self.last_status.is_none();
                (self.failures, self.is_batch_job, self.last_status) =
                    (0, status.is_batch && !self.is_login, Some(status));
                // A job that a requeued one submits inherits its SLURM_RESTART_COUNT.
                self.requeues = self.requeues.min(status.requeues);
                // And a login is not told it.
                if self.is_login && self.term.is_none() {
                    self.requeues = status.requeues;
                }
                if status.phase == JobState::Running && status.requeues == self.requeues {
                    self.timer.set(now, status.time);
                }
                if self.term.is_some() && !is_stale {
                    (self.after_term, self.doubt_until) = (Some(status), None);
                }
                // Elements of an array that have started together ask in turn from now on.
                let turn = if is_first { self.timer.spread() } else { Duration::ZERO };
                SlurmQuery::At(if is_stale { now } else { now + self.timer.poll_interval() + turn })
            }
        };
    }

    /// Runs the timers, and returns whether to ask Slurm now.
    pub fn advance(&mut self, now: Instant) -> bool {
        if !self.is_stopping() && self.timer.stop_at().is_some_and(|at| now >= at) {
            (self.reason, self.has_notice) = (Some(StopReason::TimeLimit), true);
        }
        if self.give_up_at().is_some_and(|at| now >= at) {
            self.doubt_until = None;
        }
        let asks = matches!(self.query, SlurmQuery::At(at) if now >= at);
        if asks {
            self.query = SlurmQuery::Asked { is_stale: false };
        }
        asks
    }

    /// A known cause does not wait for Slurm past the moment when a requeue is still possible.
    fn give_up_at(&self) -> Option<Instant> {
        let requeue_deadline =
            self.timer.requeue_deadline().filter(|&at| self.term.is_some_and(|term| term < at));
        self.doubt_until.map(|until| requeue_deadline.map_or(until, |at| until.min(at)))
    }

    pub fn deadline(&self) -> Option<Instant> {
        let query = if let SlurmQuery::At(at) = self.query { Some(at) } else { None };
        let stop = self.timer.stop_at().filter(|_| !self.is_stopping());
        [query, self.give_up_at(), stop].into_iter().flatten().min()
    }

    /// There is none unless the job is stopping and any TERM is explained. A lost node explains
    /// one too: `srun --kill-on-bad-exit` sends it when a task dies.
    pub fn cause(&self, has_lost_a_node: bool) -> Option<Cause> {
        if let Some(signal) = self.interrupt {
            return Some(Cause::Cancelled(signal));
        }
        let Some(term) = self.term else { return self.has_notice.then_some(Cause::Stopped) };
        if self.doubt_until.is_some() {
            return None;
        }
        let is_explained = self.timer.is_near_end(term) || has_lost_a_node;
        let is_warning = is_explained || self.notice == Signal::TERM;
        Some(match self.after_term {
            Some(status) if status.requeues > self.requeues => Cause::RequeuedBySlurm,
            Some(status)
                if status.phase == JobState::Running && (status.preempted || is_warning) =>
            {
                Cause::Stopped
            }
            Some(status) if status.hit_time_limit => Cause::TimedOut,
            None if self.has_notice || is_explained => Cause::Stopped,
            _ => Cause::Cancelled(Signal::TERM),
        })
    }
}
