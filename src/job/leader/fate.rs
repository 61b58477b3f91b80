//! Are we stopping, and should the job run again? The first is settled at once by any cause; the
//! second may need Slurm's word, and never holds up the save.

use std::fmt;
use std::time::{Duration, Instant};

use super::clock::Clock;
use crate::cluster::slurm::controller::{Phase, Silence, Status};
use crate::job::signal::Signal;

/// How long after a TERM to keep asking Slurm what it meant.
const ANSWER_PATIENCE: Duration = Duration::from_secs(20);
const SOONEST_RETRY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    TimeLimit,
    Signal(Signal),
    BadNode,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TimeLimit => f.write_str("the time limit is near"),
            Self::BadNode => f.write_str("a node has failed"),
            Self::Signal(signal) => write!(f, "got {signal}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    RunAgain,
    RequeuedBySlurm,
    Cancelled(Signal),
    /// Slurm is ending the job for its time limit, and will no longer requeue it.
    TimedOut,
}

pub struct Fate {
    pub clock: Clock,
    /// Before this run.
    pub requeues: u32,
    pub first_cause: Option<Cause>,
    /// Explains a TERM too: `srun --kill-on-bad-exit` sends one when a task dies.
    pub has_lost_a_node: bool,
    /// The timer, a warning signal, or a bad node.
    has_notice: bool,
    interrupt: Option<Signal>,
    /// When the first TERM came.
    term: Option<Instant>,
    /// The latest answer to a question asked after a TERM.
    after_term: Option<Status>,
    /// While a TERM is unexplained: when to stop asking.
    doubt_until: Option<Instant>,
    question: Question,
    failures: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Question {
    /// There is no Slurm, or no way to ask it.
    Never,
    At(Instant),
    /// `is_stale` if a signal came after it was asked.
    Asked {
        is_stale: bool,
    },
}

impl Fate {
    pub fn new(now: Instant, clock: Clock, requeues: Option<u32>) -> Self {
        Self {
            clock,
            requeues: requeues.unwrap_or(0),
            first_cause: None,
            has_lost_a_node: false,
            has_notice: false,
            interrupt: None,
            term: None,
            after_term: None,
            doubt_until: None,
            question: if requeues.is_some() { Question::At(now) } else { Question::Never },
            failures: 0,
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.first_cause.is_some()
    }

    pub fn can_ask(&self) -> bool {
        self.question != Question::Never
    }

    /// Whether the stop is more than a warning, so that workers are not worth starting.
    pub fn is_urgent(&self) -> bool {
        self.term.is_some() || self.interrupt.is_some()
    }

    pub fn signalled(&mut self, now: Instant, signal: Signal) {
        self.first_cause.get_or_insert(Cause::Signal(signal));
        match signal {
            // Asking again shows the new end time, if this is a preemption.
            Signal::USR1 | Signal::USR2 if std::mem::replace(&mut self.has_notice, true) => return,
            Signal::USR1 | Signal::USR2 => {}
            Signal::TERM => {
                self.term.get_or_insert(now);
                if self.question != Question::Never {
                    self.doubt_until.get_or_insert(now + ANSWER_PATIENCE);
                }
            }
            _ => return self.interrupt = self.interrupt.or(Some(signal)),
        }
        self.ask_again(now);
    }

    pub fn give_up_allocation(&mut self) {
        (self.first_cause, self.has_notice) = (Some(Cause::BadNode), true);
    }

    pub fn ask_again(&mut self, now: Instant) {
        self.failures = 0;
        match &mut self.question {
            Question::Never => {}
            Question::At(at) => *at = now,
            Question::Asked { is_stale } => *is_stale = true,
        }
    }

    pub fn answered(&mut self, now: Instant, answer: &Result<Status, Silence>) {
        let is_stale = self.question == Question::Asked { is_stale: true };
        self.question = match *answer {
            Err(Silence::Unavailable(_)) => {
                self.doubt_until = None;
                Question::Never
            }
            Err(Silence::Failed(_)) => {
                let longest = if self.doubt_until.is_some() {
                    SOONEST_RETRY
                } else {
                    self.clock.poll_interval()
                };
                self.failures = (self.failures + 1).min(16);
                Question::At(now + (SOONEST_RETRY * (1 << self.failures)).min(longest))
            }
            Ok(status) => {
                self.failures = 0;
                // A job that a requeued one submits inherits its SLURM_RESTART_COUNT.
                self.requeues = self.requeues.min(status.requeues);
                if status.phase == Phase::Running && status.requeues == self.requeues {
                    self.clock.set(now, status.time);
                }
                if self.term.is_some() && !is_stale {
                    (self.after_term, self.doubt_until) = (Some(status), None);
                }
                Question::At(if is_stale { now } else { now + self.clock.poll_interval() })
            }
        };
    }

    /// Runs the timers, and returns whether to ask Slurm now.
    pub fn advance(&mut self, now: Instant) -> bool {
        if !self.is_stopping() && self.clock.stop_at().is_some_and(|at| now >= at) {
            (self.first_cause, self.has_notice) = (Some(Cause::TimeLimit), true);
        }
        if self.give_up_at().is_some_and(|at| now >= at) {
            self.doubt_until = None;
        }
        let asks = matches!(self.question, Question::At(at) if now >= at);
        if asks {
            self.question = Question::Asked { is_stale: false };
        }
        asks
    }

    /// A known cause does not wait for Slurm past the moment when a requeue is still possible.
    fn give_up_at(&self) -> Option<Instant> {
        let last_call =
            self.clock.last_call().filter(|&at| self.term.is_some_and(|term| term < at));
        self.doubt_until.map(|until| last_call.map_or(until, |at| until.min(at)))
    }

    pub fn deadline(&self) -> Option<Instant> {
        let question = if let Question::At(at) = self.question { Some(at) } else { None };
        [question, self.give_up_at(), self.clock.stop_at().filter(|_| !self.is_stopping())]
            .into_iter()
            .flatten()
            .min()
    }

    /// Nothing while the job is not stopping, or Slurm has yet to explain a TERM.
    pub fn verdict(&self) -> Option<Verdict> {
        if let Some(signal) = self.interrupt {
            return Some(Verdict::Cancelled(signal));
        }
        let Some(term) = self.term else { return self.has_notice.then_some(Verdict::RunAgain) };
        if self.doubt_until.is_some() {
            return None;
        }
        let is_explained = self.clock.is_near_end(term) || self.has_lost_a_node;
        Some(match self.after_term {
            Some(status) if status.requeues > self.requeues => Verdict::RequeuedBySlurm,
            Some(status)
                if status.phase == Phase::Running && (status.preempted || is_explained) =>
            {
                Verdict::RunAgain
            }
            Some(status) if status.hit_time_limit => Verdict::TimedOut,
            None if self.has_notice || is_explained => Verdict::RunAgain,
            _ => Verdict::Cancelled(Signal::TERM),
        })
    }
}
