//! When a job counts as hung, and asking its ranks where they are.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use ddpl_shared::error::Result;
use ddpl_shared::text::duration::brief;

use super::diagnosis::Inspection;
use super::saves::SaveCoordinator;
use super::timers::{PAUSE_REMINDER, PHASE_ALLOWANCE, SAVE_ALLOWANCE, START_UP_ALLOWANCE};
use super::worker_set::{PartContext, WorkerSet};
use crate::job::protocol::WorkerSnapshot;

pub struct HangDetector {
    timeout: Duration,
    /// The start, rank 0's last step, or the end of a save or a phase.
    last_sign: Instant,
    step: Option<u64>,
    total: Option<u64>,
    is_reported: bool,
    /// It names the phase of each rank that is in one.
    phases: BTreeMap<u32, String>,
    phases_end: Instant,
    pause: Option<Pause>,
    inspection: Option<Inspection>,
}

/// Some ranks have been stopped by a signal.
struct Pause {
    ranks: BTreeSet<u32>,
    since: Instant,
    is_mentioned: bool,
    is_reported: bool,
}

impl HangDetector {
    pub fn new(now: Instant, timeout: Duration) -> Self {
        Self {
            timeout,

            last_sign: now,
            step: None,
            total: None,
            is_reported: false,
            phases: BTreeMap::new(),
            phases_end: now,
            pause: None,
            inspection: None,
        }
    }

    pub fn progressed(&mut self, now: Instant) {
        (self.last_sign, self.is_reported) = (now, false);
    }

    /// The first step after this may be slow, as when it compiles the model.
    pub fn began(&mut self, now: Instant, total: Option<u64>) {
        (self.step, self.total) = (None, total);
        self.progressed(now);
    }

    pub fn step(&self) -> Option<u64> {
        self.step
    }

    pub fn stepped(&mut self, now: Instant, step: u64) {
        self.step = Some(step);
        self.progressed(now);
    }

    pub fn phase(&mut self, now: Instant, rank: u32, name: Option<String>, seconds: Option<u32>) {
        if let Some(name) = name {
            self.phases.insert(rank, name);
            let allowance =
                seconds.map_or(PHASE_ALLOWANCE, |count| Duration::from_secs(count.into()));
            self.phases_end = self.phases_end.max(now + allowance);
        } else if self.phases.remove(&rank).is_some() && self.phases.is_empty() {
            self.phases_end = now;
        }
        self.progressed(now);
    }

    pub fn paused(&mut self, now: Instant, rank: u32) {
        let new =
            || Pause { ranks: [].into(), since: now, is_mentioned: false, is_reported: false };
        self.pause.get_or_insert_with(new).ranks.insert(rank);
    }

    pub fn continued(&mut self, now: Instant, rank: u32) {
        if self.pause.take_if(|pause| pause.ranks.remove(&rank) && pause.ranks.is_empty()).is_some()
        {
            self.progressed(now);
        }
    }

    pub fn add_snapshot(&mut self, rank: u32, snapshot: WorkerSnapshot) {
        if let Some(inspection) = &mut self.inspection {
            inspection.add(rank, snapshot);
        }
    }

    /// What follows the last step is a save too.
    fn is_saving(&self, saves: &SaveCoordinator) -> bool {
        saves.have_all_begun() || self.total.is_some_and(|total| self.step >= Some(total))
    }

    /// When the job counts as stalled. Once a rank has finished, the exit barrier has the deadline.
    fn stalled_at(&self, workers: &WorkerSet, saves: &SaveCoordinator) -> Option<Instant> {
        let allowance = match self.step {
            None => START_UP_ALLOWANCE,
            Some(_) if self.is_saving(saves) => SAVE_ALLOWANCE,
            Some(_) => Duration::ZERO,
        };
        let expected = (self.last_sign + allowance).max(self.phases_end);
        (workers.uses_channel && workers.finished.is_empty()).then_some(expected + self.timeout)
    }

    fn paused_for_too_long_at(&self) -> Option<Instant> {
        self.pause.as_ref().map(|pause| pause.since + self.timeout.max(PAUSE_REMINDER / 2))
    }

    /// When to look into a stall, to look into a pause, and to mention a pause.
    fn alarms(&self, workers: &WorkerSet, saves: &SaveCoordinator) -> [Option<Instant>; 3] {
        let pause = self.pause.as_ref().filter(|pause| !pause.is_reported);
        [
            self.stalled_at(workers, saves).filter(|_| !self.is_reported),
            pause.and(self.paused_for_too_long_at()),
            pause.filter(|pause| !pause.is_mentioned).map(|pause| pause.since + PAUSE_REMINDER),
        ]
    }

    pub fn deadline(&self, workers: &WorkerSet, saves: &SaveCoordinator) -> Option<Instant> {
        let inspection = self.inspection.as_ref().map(|inspection| inspection.until);
        inspection.or_else(|| self.alarms(workers, saves).into_iter().flatten().min())
    }

    pub fn advance(&mut self, cx: &mut PartContext, saves: &SaveCoordinator) -> Result<()> {
        if self.inspection.take_if(|inspection| inspection.has_rank_in_debugger()).is_some() {
            self.progressed(cx.now);
            if let Some(pause) = &mut self.pause {
                pause.since = cx.now;
            }
        }
        if let Some(ended) = self.inspection.take_if(|inspection| inspection.is_over(cx.now))
            && let Some(symptom) = self.take_symptom(cx, saves)
        {
            let report = ended.report(&symptom, cx.workers);
            if cx.options.is_hang_fatal {
                return Err(report);
            }
            let report = report.help("with --hang-timeout, ddpl ends the workers of a hung job");
            cx.warn(report.text());
        }
        let [stall, pause, reminder] =
            self.alarms(cx.workers, saves).map(|at| cx.is_due(at) && self.inspection.is_none());
        if stall || pause {
            self.inspection = Some(Inspection::begin(cx));
        } else if let Some(pause) = self.pause.as_mut().filter(|_| reminder) {
            pause.is_mentioned = true;
            let ranks = cx.workers.name_ranks(&pause.ranks);
            let text = format!("a signal has stopped {ranks}\n  help: SIGCONT lets it go on");
            cx.warn(text);
        }
        Ok(())
    }

    /// What is still wrong after an inspection, which then counts as reported.
    fn take_symptom(&mut self, cx: &PartContext, saves: &SaveCoordinator) -> Option<String> {
        let alarms = [self.stalled_at(cx.workers, saves), self.paused_for_too_long_at()];
        let [is_stalled, is_paused] = alarms.map(|at| cx.is_due(at));
        self.is_reported |= is_stalled;
        if let Some(pause) = &mut self.pause {
            pause.is_reported |= is_stalled || is_paused;
        }
        if !is_stalled {
            let pause = self.pause.as_ref().filter(|_| is_paused)?;
            return Some(format!("the job is held up for {}", brief(cx.now - pause.since)));
        }
        let when = match (self.phases.values().next(), self.step) {
            (Some(name), _) => format!("in the phase `{name:.100}`"),
            (_, None) => "since the start".into(),
            (_, Some(step)) if self.is_saving(saves) => format!("in the save of step {step}"),
            (_, Some(step)) => format!("after step {step}"),
        };
        Some(format!("no progress for {} {when}", brief(cx.now - self.last_sign)))
    }
}
