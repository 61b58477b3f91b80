//! The checkpoints of one directory: which are being written, and what its agents are to do next.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use ddpl_shared::channel::store::{StoreAction, StoreReply};

use super::gathering::{Gathering, RankProgress};
use crate::job::leader::LeaderAction;
use crate::job::leader::timers::NEWEST_PATIENCE;
use crate::job::leader::worker_set::PartContext;
use crate::job::protocol::{Order, StoreCall, StoreWork};

const ALONE_HELP: &str = "if one rank writes the whole directory, use write(step, alone=True)";
const ENOENT: i32 = 2;
/// How many checkpoints a slow rank may be behind with its parts.
const REMEMBERED: usize = 1000;

#[derive(Clone, Copy)]
pub struct Caller {
    pub rank: u32,
    pub agent: usize,
    pub ticket: u64,
}

impl Caller {
    pub fn answer(self, reply: StoreReply) -> LeaderAction {
        LeaderAction::Tell(self.agent, Order::StoreReply(self.ticket, reply))
    }
}

pub struct StoreTask {
    pub work: StoreWork,
    /// Its agent does the work.
    pub rank: u32,
    pub callers: Vec<Caller>,
}

#[derive(Default)]
pub struct SeriesState {
    /// Each is paired with the rank that has just left it.
    open: Vec<(Gathering, Option<Caller>)>,
    /// The ranks that took part in the last directory.
    usual: BTreeSet<u32>,
    /// It says which ranks took part in each step, and whether that was published.
    closed: BTreeMap<u64, (BTreeSet<u32>, bool)>,
    /// These want the newest checkpoint, and wait for an open one only until `answer_by`.
    askers: Vec<Caller>,
    answer_by: Option<Instant>,
    pub tasks: VecDeque<StoreTask>,
}

impl SeriesState {
    pub fn hear(&mut self, caller: Caller, call: StoreCall, out: &mut Vec<LeaderAction>) {
        let rank = caller.rank;
        match call.request.action {
            StoreAction::Newest => self.askers.push(caller),
            StoreAction::Enter { step } => {
                self.enter(rank, step, call.position);
                out.push(caller.answer(StoreReply::default()));
            }
            StoreAction::Leave { step, part, has_failed } => {
                let Some((gathering, last_to_leave)) = self.leave(rank, step) else {
                    return out.push(caller.answer(StoreReply::default()));
                };
                gathering.done.insert(rank);
                gathering.parts.extend(part.map(|name| (rank, name)));
                gathering.has_failed |= has_failed;
                *last_to_leave = Some(caller);
            }
            StoreAction::Publish { step, name } => {
                self.leave(rank, step);
                let work = StoreWork::Publish { step, parts: vec![name], is_unsure: false };
                self.tasks.push_back(StoreTask { work, rank, callers: vec![caller] });
            }
        }
    }

    fn enter(&mut self, rank: u32, step: u64, position: Option<u64>) {
        for (gathering, _) in self.open.iter_mut().filter(|(open, _)| open.step < step) {
            gathering.moved_on.insert(rank);
            // In a job that reports no steps, only the next save shows that this rank writes alone:
            // the others, which train in step with it, are past the last one.
            let is_its_own = gathering.done.iter().eq([&rank]);
            gathering.is_passed |= is_its_own && position.is_none() && self.usual.is_empty();
        }
        let is_meant = |open: &Gathering| open.step == step && !open.has_met(rank);
        let at = self.open.iter().position(|(open, _)| is_meant(open)).unwrap_or_else(|| {
            let is_late = self.closed.get(&step).is_some_and(|(ranks, _)| !ranks.contains(&rank));
            let gathering = Gathering { is_passed: is_late, ..Gathering::new(step, position) };
            self.open.push((gathering, None));
            self.open.len() - 1
        });
        self.open[at].0.writing.insert(rank);
    }

    fn leave(&mut self, rank: u32, step: u64) -> Option<&mut (Gathering, Option<Caller>)> {
        let is_meant = |open: &Gathering| open.step == step && open.writing.contains(&rank);
        let found = self.open.iter_mut().find(|(open, _)| is_meant(open))?;
        found.0.writing.remove(&rank);
        Some(found)
    }

    /// All ranks have answered a save that was due, so none is on its way to a part.
    pub fn all_ranks_meet(&mut self, has_one_failed: bool) {
        for (gathering, _) in self.open.iter_mut().filter(|(open, _)| open.writing.is_empty()) {
            gathering.is_passed = true;
            gathering.has_failed |= has_one_failed;
        }
    }

    /// Returns whether a checkpoint waits to see where the ranks are.
    pub fn needs_steps(&self) -> bool {
        self.open.iter().any(|(open, _)| open.writing.is_empty())
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.answer_by
    }

    pub fn advance(&mut self, cx: &mut PartContext, progress: &RankProgress, are_gone: bool) {
        let is_asking = |rank: &u32| self.askers.iter().any(|asker| asker.rank == *rank);
        if !self.askers.is_empty() && !are_gone && self.needs_steps() {
            let has_exited = |rank| progress.finished.contains(&rank);
            if (0..progress.ranks).all(|rank| has_exited(rank) || is_asking(&rank)) {
                self.all_ranks_meet(false);
            }
        }
        for (gathering, caller) in std::mem::take(&mut self.open) {
            let is_whole = gathering.awaited(progress, &self.usual).next().is_none();
            if gathering.writing.is_empty() && gathering.done.is_empty() {
                // It has turned out to be a file.
            } else if is_whole || are_gone {
                if !is_whole && !gathering.has_failed && !gathering.parts.is_empty() {
                    let why = self.why_not_whole(cx, &gathering, progress);
                    cx.warn(format!("step {} is not kept, {why}", gathering.step));
                }
                let is_unsure = self.usual.is_empty() && !gathering.is_certain(progress);
                self.close(cx, gathering, is_whole.then_some(is_unsure), caller);
            } else {
                cx.out.extend(caller.map(|caller| caller.answer(StoreReply::default())));
                self.open.push((gathering, None));
            }
        }
        self.serve_askers(cx, progress);
    }

    fn why_not_whole(&self, cx: &PartContext, open: &Gathering, progress: &RankProgress) -> String {
        let ranks = cx.workers.name_ranks(&Vec::from_iter(open.awaited(progress, &self.usual)));
        format!("since {ranks} may have had a part to add\n  help: {ALONE_HELP}")
    }

    /// `is_unsure` is absent if the checkpoint is not whole.
    fn close(
        &mut self,
        cx: &mut PartContext,
        gathering: Gathering,
        is_unsure: Option<bool>,
        caller: Option<Caller>,
    ) {
        let Gathering { step, done, parts, has_failed, .. } = gathering;
        let is_unsure = is_unsure.filter(|_| !has_failed);
        let writer = parts.keys().next().copied();
        let parts = Vec::from_iter(parts.into_values());
        let mut reply = StoreReply::default();
        let work = match (self.closed.get_mut(&step), is_unsure) {
            // A thread may write after its rank has gone on. Its part must not replace the others.
            (Some((ranks, was_published)), _) if ranks.is_disjoint(&done) => {
                ranks.extend(&done);
                self.usual.extend(done);
                if *was_published && is_unsure.is_some() {
                    StoreWork::Add { step, parts }
                } else {
                    StoreWork::Discard { parts }
                }
            }
            (_, Some(_)) if parts.is_empty() => {
                let error = format!("nothing was written for step {step}");
                if caller.is_none() {
                    cx.warn(error.clone());
                }
                reply = StoreReply { errno: Some(ENOENT), ..StoreReply::failed(error) };
                StoreWork::Discard { parts }
            }
            (_, Some(is_unsure)) => {
                self.usual = done.clone();
                self.closed.insert(step, (done, true));
                StoreWork::Publish { step, parts, is_unsure }
            }
            (_, None) => {
                self.closed.insert(step, (done, false));
                StoreWork::Discard { parts }
            }
        };
        if self.closed.len() > REMEMBERED {
            self.closed.pop_first();
        }
        let callers = Vec::from_iter(caller);
        match writer {
            Some(rank) => self.tasks.push_back(StoreTask { work, rank, callers }),
            None => cx.out.extend(caller.map(|caller| caller.answer(reply))),
        }
    }

    /// A script expects to find what it has just written.
    fn serve_askers(&mut self, cx: &mut PartContext, progress: &RankProgress) {
        let Some(asker) = self.askers.first() else { return };
        let is_worth_a_wait = |open: &&Gathering| {
            !open.parts.is_empty() && !open.has_failed && !open.writing.contains(&asker.rank)
        };
        if let Some(open) = self.open.iter().map(|(open, _)| open).find(is_worth_a_wait) {
            let end = self.answer_by.unwrap_or(cx.now + NEWEST_PATIENCE);
            self.answer_by = open.writing.is_empty().then_some(end);
            if !cx.is_due(self.answer_by) {
                return;
            }
            let why = self.why_not_whole(cx, open, progress);
            cx.warn(format!("newest() passes over step {}, {why}", open.step));
        }
        self.answer_by = None;
        // One look serves all who ask while the last one takes its time.
        match self.tasks.back_mut() {
            Some(StoreTask { work: StoreWork::FindNewest, callers, .. }) => {
                callers.append(&mut self.askers)
            }
            _ => {
                let callers = std::mem::take(&mut self.askers);
                self.tasks.push_back(StoreTask { work: StoreWork::FindNewest, rank: 0, callers });
            }
        }
    }
}
