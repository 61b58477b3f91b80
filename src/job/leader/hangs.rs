//! When a job counts as hung, and asking its ranks where they are.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::diagnosis::HangDiagnosis;
use super::recovery::FailureKind;
use super::{Leader, Phase};
use crate::duration::brief;
use crate::job::protocol::{WorkerOrder, WorkerSnapshot};

/// Each allowance is on top of the timeout.
const START_UP_ALLOWANCE: Duration = Duration::from_secs(30 * 60);
const SAVE_ALLOWANCE: Duration = Duration::from_secs(30 * 60);
const PHASE_ALLOWANCE: Duration = Duration::from_secs(60 * 60);
/// Slurm stops the workers of a job that it suspends 2 s before it stops their agents.
const PAUSE_REMINDER: Duration = Duration::from_secs(10);
const INSPECTION_TIMEOUT: Duration = Duration::from_secs(5);

pub struct HangDetector {
    /// The start, rank 0's last step, or the end of a save or a phase.
    last_sign: Instant,
    step: Option<u64>,
    total: Option<u64>,
    is_reported: bool,
    /// For each rank that is in one.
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

struct Inspection {
    until: Instant,
    diagnosis: HangDiagnosis,
}

impl HangDetector {
    pub fn new(now: Instant) -> Self {
        Self {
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
            inspection.diagnosis.add(rank, snapshot);
        }
    }
}

impl Leader {
    fn is_saving(&self) -> bool {
        let HangDetector { step, total, .. } = self.hangs;
        // What follows the last step is a save too.
        step.zip(total).is_some_and(|(step, total)| step >= total)
            || matches!(&self.phase, Phase::Running(saves) if saves.has_begun_by(step))
    }

    /// Once a rank has finished, the others are stragglers.
    fn stalled_at(&self) -> Option<Instant> {
        let allowance = match self.hangs.step {
            None => START_UP_ALLOWANCE,
            Some(_) if self.is_saving() => SAVE_ALLOWANCE,
            Some(_) => Duration::ZERO,
        };
        let expected = (self.hangs.last_sign + allowance).max(self.hangs.phases_end);
        (self.evidence.uses_channel && self.exit_barrier.finished.is_empty())
            .then_some(expected + self.settings.options.hang_timeout)
    }

    fn paused_for_too_long_at(&self) -> Option<Instant> {
        let timeout = self.settings.options.hang_timeout.max(PAUSE_REMINDER / 2);
        self.hangs.pause.as_ref().map(|pause| pause.since + timeout)
    }

    /// When to look into a stall, to look into a pause, and to mention a pause.
    fn alarms(&self) -> [Option<Instant>; 3] {
        let pause = self.hangs.pause.as_ref().filter(|pause| !pause.is_reported);
        [
            self.stalled_at().filter(|_| !self.hangs.is_reported),
            pause.and(self.paused_for_too_long_at()),
            pause.filter(|pause| !pause.is_mentioned).map(|pause| pause.since + PAUSE_REMINDER),
        ]
    }

    pub(super) fn hang_deadline(&self) -> Option<Instant> {
        let inspection = self.hangs.inspection.as_ref().map(|inspection| inspection.until);
        inspection.or_else(|| self.alarms().into_iter().flatten().min())
    }

    pub(super) fn advance_hangs(&mut self, now: Instant) {
        let Phase::Running(saves) = &self.phase else { return };
        let is_due = |at: Option<Instant>| at.is_some_and(|at| now >= at);
        let is_over = |inspection: &mut Inspection| {
            now >= inspection.until || inspection.diagnosis.is_whole()
        };
        let closed = self.hangs.inspection.take_if(is_over);
        if let Some(inspection) = closed {
            self.close_inquest(now, inspection.diagnosis);
            return self.advance_hangs(now);
        }
        let [stall, pause, reminder] =
            self.alarms().map(|at| is_due(at) && self.hangs.inspection.is_none());
        if stall || pause {
            let diagnosis = HangDiagnosis::awaiting(saves.live.clone());
            self.hangs.inspection = Some(Inspection { until: now + INSPECTION_TIMEOUT, diagnosis });
            self.broadcast(WorkerOrder::Inspect);
        } else if let Some(pause) = self.hangs.pause.as_mut().filter(|_| reminder) {
            pause.is_mentioned = true;
            let ranks = self.membership.name_ranks(&Vec::from_iter(pause.ranks.clone()));
            self.warn(format!("a signal has stopped {ranks}\n  help: SIGCONT lets it go on"));
        }
    }

    fn close_inquest(&mut self, now: Instant, diagnosis: HangDiagnosis) {
        let is_due = |at: Option<Instant>| at.is_some_and(|at| now >= at);
        let (is_stalled, is_paused) =
            (is_due(self.stalled_at()), is_due(self.paused_for_too_long_at()));
        let symptom = match &self.hangs.pause {
            _ if is_stalled => self.describe_stall(now),
            Some(pause) if is_paused => {
                format!("the job is held up for {}", brief(now - pause.since))
            }
            _ => return,
        };
        self.hangs.is_reported |= is_stalled;
        self.hangs.pause.iter_mut().for_each(|pause| pause.is_reported |= is_stalled || is_paused);
        let report = diagnosis.report(&symptom, &self.membership);
        if self.settings.options.is_hang_fatal {
            self.fail(now, report, FailureKind::Certain);
        } else {
            self.warn(report.help("with --hang-timeout, ddpl ends the workers of a hung job").text);
        }
    }

    fn describe_stall(&self, now: Instant) -> String {
        let when = match (self.hangs.phases.values().next(), self.hangs.step) {
            (Some(name), _) => format!("in the phase `{name:.100}`"),
            (_, None) => "since the start".into(),
            (_, Some(step)) if self.is_saving() => format!("in the save of step {step}"),
            (_, Some(step)) => format!("after step {step}"),
        };
        format!("no progress for {} {when}", brief(now - self.hangs.last_sign))
    }
}
