//! The time that the job's next run asks for. Slurm lets the owner raise a limit only while the job
//! waits, so that is done right after the requeue, whoever has made it.

use std::time::{Duration, Instant};

use ddpl_shared::run_dir::events::RunEvent;
use ddpl_shared::run_dir::time_request::{TimeHistory, TimeRequest, WholeRequest};

use super::LeaderAction::{self, Record, Say, Warn};
use super::LeaderSettings;
use super::pace::Pace;
use super::time_limit::StopTimer;
use super::timers::{LOOK_UP_DELAY, REQUEST_TIMEOUT, SLURM_CHECK_INTERVAL};
use crate::cluster::slurm::controller::{JobState, JobStatus, SlurmError, seems_down};
use crate::cluster::slurm::submitted::Submitted;
use crate::job::next_request::{self, Outlook, describe};

const UNANSWERED: &str =
    "Slurm has not answered in time, so the next run may have this one's limit";

pub struct TimeRequests {
    history: TimeHistory,
    /// What Slurm last showed. It stays absent for a job that ddpl will not requeue.
    current: Option<TimeRequest>,
    is_wanted: bool,
    look_up: LookUp,
    update: Update,
    pub pace: Pace,
}

/// The question of what the job was submitted with.
#[derive(Clone, Copy, PartialEq)]
enum LookUp {
    At(Instant),
    Asked,
    /// It is asked once more at the stop.
    Failed,
    Over,
}

#[derive(Clone, Copy, PartialEq)]
enum Update {
    NotDue,
    /// The run's end waits for it until then.
    Due(Instant),
    Asked(Instant, TimeRequest),
    Over,
}

/// What the leader's other parts know of the run.
pub struct RunFacts<'a> {
    pub timer: &'a StopTimer,
    /// It is stopping, and the job is to run again.
    pub goes_on: bool,
    pub is_requeued: bool,
    pub can_save: bool,
    pub highest_saved: Option<u64>,
    /// It has saved no new step, or its workers have not even got as far as a way to save.
    pub is_idle: bool,
}

impl TimeRequests {
    pub fn new(now: Instant, settings: &LeaderSettings, spread: Duration) -> Self {
        let history = settings.history.time.clone();
        let is_jobs_work = settings.job.as_ref().is_some_and(|job| !job.is_login);
        Self {
            look_up: match history.whole {
                Some(_) => LookUp::Over,
                None => LookUp::At(now + LOOK_UP_DELAY + spread),
            },
            history,
            current: None,
            is_wanted: is_jobs_work && !settings.options.forbids_requeue(),
            update: Update::NotDue,
            pace: Pace::default(),
        }
    }

    pub fn hear(&mut self, now: Instant, status: &JobStatus, out: &mut Vec<LeaderAction>) {
        if let Some(time) = status.time.filter(|_| status.phase == JobState::Running) {
            self.pace.job_has_run(now, time.whole.saturating_sub(time.left));
        }
        // Slurm takes no update of a preempted job until its last process is gone.
        if status.preempted && self.update == Update::NotDue {
            self.update = Update::Over;
        }
        if self.is_wanted && status.is_batch && status.may_requeue && !self.has_asked() {
            self.current = status.request;
            if let Some((whole, current)) = self.history.whole.zip(self.current) {
                self.set_whole(next_request::following(whole, current), out);
            }
        }
    }

    /// Slurm's answers then show the next run's time.
    fn has_asked(&self) -> bool {
        self.current.is_some() && self.update != Update::NotDue
    }

    fn set_whole(&mut self, whole: WholeRequest, out: &mut Vec<LeaderAction>) {
        if self.history.whole.replace(whole) != Some(whole) {
            out.push(Record(RunEvent::WholeRequest(whole)));
        }
    }

    pub fn looked_up(
        &mut self,
        answer: Result<Submitted, SlurmError>,
        out: &mut Vec<LeaderAction>,
    ) {
        let is_last_try = matches!(self.update, Update::Due(_));
        self.look_up = if answer.is_ok() || is_last_try { LookUp::Over } else { LookUp::Failed };
        match (answer, self.current) {
            (Ok(submitted), Some(current)) => {
                if let Some(whole) = next_request::whole_request(submitted, current) {
                    self.set_whole(whole, out);
                }
            }
            (Err(error), Some(TimeRequest { time_min: Some(_), .. })) if is_last_try => {
                let why = error.text();
                let text = format!(
                    "the job keeps this run's time limit, since Slurm does not tell what it was submitted with: {why}"
                );
                self.warn_once(text, out);
            }
            _ => {}
        }
    }

    pub fn updated(&mut self, answer: Result<(), SlurmError>, out: &mut Vec<LeaderAction>) {
        let Update::Asked(_, request) = self.update else { return };
        self.update = Update::Over;
        match answer {
            Ok(()) => out.extend([
                Say(format!("the next run asks for {}", describe(request))),
                Record(RunEvent::TimeRequested(request)),
            ]),
            Err(error) if seems_down(error.text()) => out.push(Warn(UNANSWERED.into())),
            Err(error) => self.warn_once(next_request::refusal_warning(request, error.text()), out),
        }
    }

    fn warn_once(&mut self, message: String, out: &mut Vec<LeaderAction>) {
        if !std::mem::replace(&mut self.history.was_refused, true) {
            out.extend([Warn(message.clone()), Record(RunEvent::TimeRefused { message })]);
        }
    }

    pub fn advance(&mut self, now: Instant, facts: &RunFacts, out: &mut Vec<LeaderAction>) {
        let Some(current) = self.current else { return };
        if facts.is_requeued && self.update == Update::NotDue {
            self.update = Update::Due(now + REQUEST_TIMEOUT);
        }
        let is_due = matches!(self.update, Update::Due(_));
        let looks_up = match self.look_up {
            LookUp::At(at) => now >= at || facts.goes_on || is_due,
            LookUp::Failed => is_due,
            LookUp::Asked | LookUp::Over => false,
        };
        if looks_up {
            self.look_up = LookUp::Asked;
            out.push(LeaderAction::LookUpSubmission { time_min: current.time_min });
        }
        match self.update {
            Update::Due(until) | Update::Asked(until, _) if now >= until => {
                if matches!(self.update, Update::Asked(..)) || current.time_min.is_some() {
                    out.push(Warn(UNANSWERED.into()));
                }
                self.update = Update::Over;
            }
            Update::Due(until) if self.look_up == LookUp::Over => {
                let request = self.choose(now, current, facts, out);
                let request = request.filter(|&request| request != current);
                self.update = request.map_or(Update::Over, |request| Update::Asked(until, request));
                out.extend(request.map(LeaderAction::RequestTime));
            }
            _ => {}
        }
    }

    fn choose(
        &mut self,
        now: Instant,
        current: TimeRequest,
        facts: &RunFacts,
        out: &mut Vec<LeaderAction>,
    ) -> Option<TimeRequest> {
        let mut whole = self.history.whole?;
        let lead = self.lead(facts.timer);
        let is_out_of_time = facts.timer.is_within(now, lead + SLURM_CHECK_INTERVAL);
        // A site that refuses one update may also refuse to undo a trim.
        let was_forecast_short =
            is_out_of_time && whole.trimmed_to.is_some_and(|limit| current.limit >= limit);
        whole.may_trim &= !was_forecast_short && !self.history.was_refused;
        if self.is_in_gap() && is_out_of_time && facts.is_idle {
            out.push(Say("this gap was too short to save a step in".into()));
            whole.time_min = whole.time_min.max(Some(current.limit.saturating_mul(2)));
        }
        let work = facts.highest_saved.and_then(|saved| self.pace.seconds_left(saved));
        let outlook = Outlook {
            can_save: facts.can_save,
            shortest_gap: self.shortest_gap(facts.timer).or(self.history.shortest_gap),
            enough: (work.zip(self.pace.start_up()))
                .and_then(|(work, start_up)| next_request::enough_for(work, start_up, lead)),
        };
        let request = next_request::next_request(&whole, current, outlook);
        // It is recorded first, since the job may be killed before Slurm's answer.
        if request.limit < whole.limit {
            whole.trimmed_to = Some(request.limit);
        }
        self.set_whole(whole, out);
        Some(request)
    }

    /// How long before a limit that is not too short the stop begins.
    fn lead(&self, timer: &StopTimer) -> Duration {
        let ahead = self.history.whole.map_or(0, |whole| whole.signal_ahead);
        timer.wanted_lead().max(Duration::from_secs(ahead.into()) + SLURM_CHECK_INTERVAL)
    }

    fn shortest_gap(&self, timer: &StopTimer) -> Option<u32> {
        let (start_up, save) = (self.pace.start_up()?, timer.slowest_save()?);
        Some(next_request::shortest_gap(start_up, save, self.lead(timer)))
    }

    /// Records what a later job of this run directory can go by.
    pub fn finish(&self, timer: &StopTimer, out: &mut Vec<LeaderAction>) {
        let gap = self.shortest_gap(timer).filter(|&gap| Some(gap) != self.history.shortest_gap);
        out.extend(gap.map(|minutes| Record(RunEvent::ShortestGap { minutes })));
    }

    /// How many of the job's latest `runs`, this one included, do not count since they were short.
    pub fn excused(&self, runs: u32) -> u32 {
        let (Some(whole), Some(earlier)) = (&self.history.whole, runs.checked_sub(1)) else {
            return 0;
        };
        let limits = self.history.limits.iter().rev().take(earlier as usize).copied();
        let own = self.current.map(|current| Duration::from_secs(60) * current.limit);
        next_request::excused_runs(limits.chain([own]).flatten(), whole)
    }

    /// Returns whether a run without progress is followed by a longer one.
    pub fn is_in_gap(&self) -> bool {
        let is_cut = |(whole, current): (WholeRequest, TimeRequest)| {
            current.time_min.is_some() && current.limit < whole.limit
        };
        !self.history.was_refused && self.history.whole.zip(self.current).is_some_and(is_cut)
    }

    /// A job that the site keeps to one gap's limit has had its chance in that.
    pub fn excused_idle_runs(&self, runs: u32) -> u32 {
        if self.history.was_refused { 0 } else { self.excused(runs) }
    }

    pub fn is_settled(&self) -> bool {
        matches!(self.update, Update::NotDue | Update::Over)
    }

    pub fn deadline(&self) -> Option<Instant> {
        match (self.update, self.look_up) {
            (Update::Due(until) | Update::Asked(until, _), _) => Some(until),
            (_, LookUp::At(at)) => self.current.map(|_| at),
            _ => None,
        }
    }
}
