//! Asking every rank where it is, for `ddpl stacks`.

use std::time::Instant;

use super::LeaderAction;
use super::diagnosis::HangDiagnosis;
use super::timers::INSPECTION_TIMEOUT;
use super::worker_set::PartContext;
use crate::job::protocol::{WorkerOrder, WorkerSnapshot};

#[derive(Default)]
pub enum StackSurvey {
    #[default]
    Idle,
    Wanted,
    /// Answers are awaited until then.
    Asked(Instant, HangDiagnosis),
}

impl StackSurvey {
    /// One that is under way answers this request too.
    pub fn ask(&mut self) {
        if matches!(self, Self::Idle) {
            *self = Self::Wanted;
        }
    }

    pub fn add_snapshot(&mut self, rank: u32, snapshot: WorkerSnapshot) {
        if let Self::Asked(_, diagnosis) = self {
            diagnosis.add(rank, snapshot);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let Self::Asked(until, _) = self { Some(*until) } else { None }
    }

    pub fn advance(&mut self, cx: &mut PartContext) {
        if matches!(self, Self::Wanted) {
            let diagnosis = HangDiagnosis::awaiting(cx.workers.live.clone());
            *self = Self::Asked(cx.now + INSPECTION_TIMEOUT, diagnosis);
            cx.broadcast(WorkerOrder::Inspect);
        }
        if let Self::Asked(until, diagnosis) = self
            && (cx.now >= *until || diagnosis.is_whole())
        {
            cx.out.push(LeaderAction::ShowStacks(diagnosis.list_all(cx.workers)));
            *self = Self::Idle;
        }
    }
}
