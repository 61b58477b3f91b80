//! The checkpoints that scripts write themselves. A rank writes under a hidden name. The leader
//! decides when that is a whole checkpoint, and has an agent publish it.

mod gathering;
mod series;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use ddpl_shared::channel::store::{SeriesName, StoreReply};
use ddpl_shared::run_dir::events::RunEvent;

use self::gathering::RankProgress;
use self::series::{Caller, SeriesState, StoreTask};
use super::LeaderAction::{self, Record};
use super::saves::SaveCoordinator;
use super::timers::SAVE_TIMEOUT;
use super::worker_set::PartContext;
use crate::job::protocol::{ExitKind, Order, StoreCall, StoreOrder, StoreWork, WorkerOrder};

#[derive(Default)]
pub struct Store {
    series: BTreeMap<SeriesName, SeriesState>,
    /// A series has at most one, so that its checkpoints appear in order.
    running: BTreeMap<SeriesName, RunningTask>,
    orders: u32,
    progress: RankProgress,
    lost_agents: BTreeSet<usize>,
    follows_steps: bool,
}

struct RunningTask {
    task: StoreTask,
    number: u32,
    agent: usize,
    until: Instant,
    reply: Option<StoreReply>,
}

impl Store {
    /// Nothing of the last workers' is left by then.
    pub fn workers_start(&mut self) {
        *self = Self { orders: self.orders, ..Self::default() };
    }

    pub fn hear(&mut self, agent: usize, call: StoreCall, out: &mut Vec<LeaderAction>) {
        let caller = Caller { rank: call.request.rank, agent, ticket: call.ticket };
        self.series.entry(call.request.series.clone()).or_default().hear(caller, call, out);
    }

    pub fn reached(&mut self, rank: u32, step: u64) {
        self.progress.reached.insert(rank, step);
    }

    /// Do not call it for a worker that ddpl has set out to end.
    pub fn exited(&mut self, rank: u32, kind: ExitKind) {
        match kind {
            ExitKind::Finished => _ = self.progress.finished.insert(rank),
            ExitKind::Stopped => _ = self.progress.stopped.insert(rank),
            ExitKind::Interrupted | ExitKind::Killed(_) => {}
        }
    }

    pub fn stored(&mut self, number: u32, reply: StoreReply) {
        if let Some(running) = self.running.values_mut().find(|running| running.number == number) {
            running.reply = Some(reply);
        }
    }

    pub fn lose(&mut self, agent: usize) {
        self.lost_agents.insert(agent);
    }

    pub fn give_up(&mut self) {
        (self.series, self.running) = Default::default();
    }

    /// Returns whether no agent is at work on the disk.
    pub fn is_settled(&self) -> bool {
        self.running.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        let of_tasks = self.running.values().map(|running| running.until);
        of_tasks.chain(self.series.values().filter_map(SeriesState::deadline)).min()
    }

    /// A save that was due ends only when its checkpoint is published.
    pub fn advance(&mut self, cx: &mut PartContext, saves: &mut SaveCoordinator, are_gone: bool) {
        self.progress.ranks = cx.workers.agent_of.len() as u32;
        for series in self.series.values_mut() {
            if saves.have_all_answered() {
                series.all_ranks_meet(saves.has_failed());
            }
            series.advance(cx, &self.progress, are_gone);
        }
        self.give_orders(cx);
        while self.collect(cx, saves) {
            self.give_orders(cx);
        }
        saves.set_publishing(!self.is_settled());

        let needs_steps = self.series.values().any(SeriesState::needs_steps);
        if std::mem::replace(&mut self.follows_steps, needs_steps) != needs_steps {
            cx.broadcast(WorkerOrder::ReportSteps(needs_steps));
        }
    }

    fn give_orders(&mut self, cx: &mut PartContext) {
        for (name, series) in &mut self.series {
            if !self.running.contains_key(name)
                && let Some(task) = series.tasks.pop_front()
            {
                self.orders += 1;
                let (number, agent) = (self.orders, cx.workers.agent_of[task.rank as usize]);
                let order = StoreOrder { number, series: name.clone(), work: task.work.clone() };
                cx.out.push(LeaderAction::Tell(agent, Order::Store(order)));
                let until = cx.now + SAVE_TIMEOUT;
                self.running
                    .insert(name.clone(), RunningTask { task, number, agent, until, reply: None });
            }
        }
    }

    /// Returns whether any task has ended.
    fn collect(&mut self, cx: &mut PartContext, saves: &mut SaveCoordinator) -> bool {
        let before = self.running.len();
        self.running.retain(|_, RunningTask { task, agent, until, reply, .. }| {
            let host = || cx.workers.hosts.of_agents([&*agent]);
            let reply = match reply.take() {
                Some(reply) => reply,
                None if self.lost_agents.contains(agent) => {
                    StoreReply::failed(format!("{} was lost", host()))
                }
                None if cx.now >= *until => {
                    StoreReply::failed(format!("waited half an hour for the disk on {}", host()))
                }
                None => return true,
            };
            cx.out.extend(task.callers.iter().map(|caller| caller.answer(reply.clone())));
            // Otherwise the script hears of it, and reports it.
            if let (StoreWork::Publish { step, .. } | StoreWork::Add { step, .. }, Some(message)) =
                (&task.work, reply.error.filter(|_| task.callers.is_empty()))
            {
                if saves.have_all_answered() {
                    saves.not_written(task.rank, message);
                } else {
                    cx.warn(format!("could not publish step {step}: {message}"));
                    cx.out.push(Record(RunEvent::SaveFailed { step: *step, message }));
                }
            }
            false
        });
        self.running.len() < before
    }
}
