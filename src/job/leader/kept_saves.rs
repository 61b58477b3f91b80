//! The saves that `--keep-every` and `--keep-best` ask for. All ranks wait at such a step, a gate,
//! while its marks are made and its save is ordered, so the checkpoint is of that very step.

use std::time::Instant;

use ddpl_shared::channel::Metrics;
use ddpl_shared::run_dir::kept::{BestScore, KeepRules, ScoreRule};

use super::saves::SaveCoordinator;
use super::timers::GATE_TIMEOUT;
use super::worker_set::PartContext;
use super::{LeaderAction, MarkChange};
use crate::job::protocol::WorkerOrder;
use crate::job::verdict::Cause;

pub struct KeptSaves {
    rule: Option<ScoreRule>,
    has_milestones: bool,
    /// Each is better and later than the one before.
    bests: Vec<BestScore>,
    is_score_known: bool,
    workers: WorkersProgress,
}

/// A restart clears it.
#[derive(Default)]
struct WorkersProgress {
    total: Option<u64>,
    last_gate: Option<u64>,
    /// These two wait for the next gate.
    score: Option<f64>,
    owes_milestone: bool,
    gate: Option<Gate>,
    are_gates_open: bool,
}

#[derive(Clone, Copy)]
struct Gate {
    step: u64,
    stage: GateStage,
    until: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum GateStage {
    Reached,
    /// A kill after the save must not leave it without its marks.
    Marking,
    Marked,
}

impl KeptSaves {
    pub fn new(rules: &KeepRules, marked: &[BestScore]) -> Self {
        let is_comparable = |best: &&BestScore| Some(&best.rule) == rules.best.as_ref();
        let bests = Vec::from_iter(marked.iter().filter(is_comparable).cloned());
        Self {
            rule: rules.best.clone(),
            has_milestones: rules.every.is_some(),
            is_score_known: !bests.is_empty(),
            bests,
            workers: WorkersProgress::default(),
        }
    }

    pub fn workers_start(&mut self) {
        self.workers = WorkersProgress::default();
    }

    pub fn began(&mut self, total: Option<u64>) {
        self.workers.total = total;
    }

    pub fn logged(&mut self, values: &Metrics) {
        if let Some(value) = self.rule.as_ref().and_then(|rule| values.get(&rule.name)) {
            self.is_score_known |= value.is_number();
            self.workers.score = value.as_f64();
        }
    }

    /// The score is not for the next gate, but for a save that has been made, or for none.
    pub fn scored(&mut self, saved: Option<u64>, out: &mut Vec<LeaderAction>) {
        let is_past = |step: &u64| self.bests.last().is_some_and(|best| best.step > *step);
        if let Some(step) = saved.filter(|step| !is_past(step))
            && let Some(best) = self.improvement_at(u64::MAX)
        {
            let best = BestScore { step, ..best };
            self.bests.retain(|earlier| earlier.step < step);
            self.bests.push(best.clone());
            let change = MarkChange::Keep { is_milestone: false, best: Some(best) };
            out.push(LeaderAction::ChangeMarks(step, change));
        }
        self.workers.score = None;
    }

    pub fn reached(&mut self, now: Instant, step: u64, is_milestone: bool) {
        self.workers.owes_milestone |= is_milestone;
        self.workers.gate =
            Some(Gate { step, stage: GateStage::Reached, until: now + GATE_TIMEOUT });
    }

    pub fn marked(&mut self, step: u64) {
        if let Some(gate) = self.workers.gate.as_mut().filter(|gate| gate.step == step)
            && gate.stage == GateStage::Marking
        {
            gate.stage = GateStage::Marked;
        }
    }

    /// The best before it stands again.
    pub fn not_saved(&mut self, step: u64, out: &mut Vec<LeaderAction>) {
        if self.bests.iter().any(|best| best.step == step) {
            self.bests.retain(|best| best.step != step);
            out.push(LeaderAction::ChangeMarks(step, MarkChange::NotBest));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.workers.gate.map(|gate| gate.until)
    }

    fn improvement_at(&self, step: u64) -> Option<BestScore> {
        let (rule, value) = (self.rule.as_ref()?, self.workers.score?);
        let before = self.bests.iter().rfind(|best| best.step < step);
        let is_better = before.is_none_or(|best| rule.cost(value) < rule.cost(best.value));
        is_better.then(|| BestScore { rule: rule.clone(), value, step })
    }

    /// Returns a step whose save has been ordered, and must reach the disk.
    pub fn advance(
        &mut self,
        cx: &mut PartContext,
        saves: &mut SaveCoordinator,
        are_workers_over: bool,
    ) -> Option<u64> {
        self.workers.gate.take_if(|_| are_workers_over);
        // Without rank 0, nobody would tell of the gates at which the others wait.
        let has_gates = self.has_milestones || self.rule.is_some();
        let is_unled = has_gates && !are_workers_over && !cx.workers.live.contains(&0);
        if is_unled && !std::mem::replace(&mut self.workers.are_gates_open, true) {
            self.workers.gate = None;
            cx.broadcast(WorkerOrder::Pass(u64::MAX));
        }
        let Gate { step, stage, until } = self.workers.gate?;
        let mut kept = None;
        if stage == GateStage::Reached {
            self.forget_bests_of_lost_work(step, cx.out);
            let best = self.improvement_at(step);
            if best.is_none() && !self.workers.owes_milestone {
                self.workers.score = None;
            } else if saves.is_ready_for_next_step() {
                self.mark(cx, step, best);
                return None;
            } else if cx.now < until {
                // A worker that saves in the background may say so only after its next step.
                return None;
            }
        } else if stage == GateStage::Marking && cx.now < until {
            return None;
        } else if self.workers.total.is_none_or(|total| step < total) {
            // At its last step a program saves unasked.
            saves.begin(cx);
            kept = Some(step);
        }
        self.workers.gate = None;
        cx.broadcast(WorkerOrder::Pass(step));
        kept
    }

    /// A step that is taken again need not score as it did.
    fn forget_bests_of_lost_work(&mut self, step: u64, out: &mut Vec<LeaderAction>) {
        let before = self.workers.last_gate.replace(step).unwrap_or(step.saturating_sub(1));
        let lost = self.bests.extract_if(.., |best| before < best.step && best.step <= step);
        out.extend(lost.map(|best| LeaderAction::ChangeMarks(best.step, MarkChange::NotBest)));
    }

    fn mark(&mut self, cx: &mut PartContext, step: u64, best: Option<BestScore>) {
        if let Some(best) = &best {
            self.bests.retain(|earlier| earlier.step < step);
            self.bests.push(best.clone());
        }
        let is_milestone = std::mem::take(&mut self.workers.owes_milestone);
        cx.out.push(LeaderAction::ChangeMarks(step, MarkChange::Keep { is_milestone, best }));
        let gate = Gate { step, stage: GateStage::Marking, until: cx.now + GATE_TIMEOUT };
        (self.workers.gate, self.workers.score) = (Some(gate), None);
    }

    pub fn finish(&self, cause: Cause, out: &mut Vec<LeaderAction>) {
        let has_worked = self.workers.last_gate.is_some();
        if let Some(ScoreRule { name, .. }) = self.rule.as_ref().filter(|_| !self.is_score_known)
            && (has_worked || cause == Cause::Finished)
        {
            out.push(LeaderAction::Warn(format!(
                "--keep-best has kept nothing, since no number has been logged as `{name}`\n  help: ddpl status --json shows the names that ddpl.log was given"
            )));
        }
    }
}
