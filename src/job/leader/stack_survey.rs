//! Asking every rank where it is, for `ddpl stacks`.

use std::time::Instant;

use super::LeaderAction;
use super::diagnosis::Inspection;
use super::worker_set::PartContext;
use crate::job::protocol::WorkerSnapshot;

#[derive(Default)]
pub enum StackSurvey {
    #[default]
    Idle,
    Wanted,
    Asked(Inspection),
}

impl StackSurvey {
    /// One that is under way answers this request too.
    pub fn ask(&mut self) {
        if matches!(self, Self::Idle) {
            *self = Self::Wanted;
        }
    }

    pub fn add_snapshot(&mut self, rank: u32, snapshot: WorkerSnapshot) {
        if let Self::Asked(inspection) = self {
            inspection.add(rank, snapshot);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let Self::Asked(inspection) = self { Some(inspection.until) } else { None }
    }

    pub fn advance(&mut self, cx: &mut PartContext) {
        if matches!(self, Self::Wanted) {
            *self = Self::Asked(Inspection::begin(cx));
        }
        if let Self::Asked(inspection) = self
            && inspection.is_over(cx.now)
        {
            cx.out.push(LeaderAction::ShowStacks(inspection.list_all(cx.workers)));
            *self = Self::Idle;
        }
    }
}
