//! Saves through memory: which slot the workers may fill, and when a copy goes to the disk.
//!
//! A slot is never given out while it is being written, or while it alone has the newest state.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ddpl_shared::channel::memory::{MemoryReply, MemoryRequest, SLOTS};
use ddpl_shared::run_dir::events::RunEvent;
use ddpl_shared::text::byte_size;
use ddpl_shared::text::duration::{brief, seconds};

use super::LeaderAction::{self, Record, Warn};
use super::copy_round::{CopyRound, NodeNeed};
use super::disk_write::DiskWrite;
use super::saves::{report_failed_save, report_saved};
use super::timers::{SLOW_WRITE, STOP_PATIENCE};
use super::worker_set::PartContext;
use crate::job::options::JobOptions;
use crate::job::protocol::{WorkerOrder, WriteError, WriteResult};

#[derive(PartialEq)]
enum Route {
    Unknown,
    Memory,
    /// Workers write to the disk themselves for the rest of the run.
    Direct,
}

/// All ranks have finished their part of this copy.
#[derive(Clone, Copy)]
struct WholeCopy {
    slot: usize,
    step: u64,
    made: Instant,
    /// It counts from the request for the save.
    took: Duration,
    disk: DiskState,
}

#[derive(Clone, Copy, PartialEq)]
enum DiskState {
    NotDue,
    Due,
    Writing,
    Written,
    Failed,
}

pub struct MemorySaves {
    disk_period: Duration,
    copy_period: Option<Duration>,
    route: Route,
    round: CopyRound,
    /// The workers wait to hear that the newest copy is on the disk.
    is_awaited: bool,
    newest: Option<WholeCopy>,
    write: Option<(DiskWrite, WholeCopy)>,
    writes: u32,
    next_disk_save: Instant,
    /// The bytes in each node's slots.
    held: BTreeMap<usize, [u64; SLOTS]>,
    /// Whether the nodes have room for one more copy, which a load makes while the slots are held.
    has_room_to_load: bool,
    /// No event has counted these pauses yet.
    pauses: (u32, Duration),
    has_reported_slow_disk: bool,
    stopping_since: Option<Instant>,
    /// The copy of this step is a milestone or a best.
    kept_step: Option<u64>,
    /// The step of a copy that was not fit to be saved, and the tensor that showed it.
    divergence: Option<(u64, String)>,
}

impl MemorySaves {
    pub fn new(now: Instant, options: &JobOptions) -> Self {
        Self {
            disk_period: options.checkpoint_every,
            copy_period: options.copy_every.filter(|&period| period < options.checkpoint_every),
            route: Route::Unknown,
            round: CopyRound::default(),
            is_awaited: false,
            newest: None,
            write: None,
            writes: 0,
            next_disk_save: now + options.checkpoint_every,
            held: BTreeMap::new(),
            has_room_to_load: true,
            pauses: Default::default(),
            has_reported_slow_disk: false,
            stopping_since: None,
            kept_step: None,
            divergence: None,
        }
    }

    /// Returns the time between requests for a save, or nothing while the disk is behind.
    pub fn save_period(&self) -> Option<Duration> {
        match self.copy_period.filter(|_| self.is_in_use()) {
            Some(period) => self.free_slot().and(Some(period)),
            None => self.is_settled().then_some(self.disk_period),
        }
    }

    /// Returns whether nothing is on its way to the disk.
    pub fn is_settled(&self) -> bool {
        self.write.is_none()
    }

    pub fn keep(&mut self, step: u64) {
        self.kept_step = Some(step);
    }

    pub fn take_divergence(&mut self) -> Option<(u64, String)> {
        self.divergence.take()
    }

    pub fn step_being_written(&self) -> Option<u64> {
        self.write.as_ref().map(|(_, copy)| copy.step)
    }

    fn is_in_use(&self) -> bool {
        self.route == Route::Memory
    }

    /// Whether the slots are to be kept for the next workers. Otherwise those load from the disk.
    pub fn serves_a_restart(&self) -> bool {
        self.is_in_use() && self.has_room_to_load
    }

    /// Returns the slot that the new workers are to load. With none, the agents empty all slots.
    pub fn workers_start(&mut self, has_same_ranks: bool) -> Option<usize> {
        (self.round, self.is_awaited) = Default::default();
        self.newest = self.newest.filter(|_| has_same_ranks && self.serves_a_restart());
        if self.newest.is_none() {
            self.held.clear();
        }
        self.newest.map(|copy| copy.slot)
    }

    pub fn hear(
        &mut self,
        rank: u32,
        node: usize,
        request: MemoryRequest,
        asked_at: Option<Instant>,
    ) {
        if self.route == Route::Unknown {
            self.route = Route::Memory;
        }
        self.round.asked_at = asked_at;
        self.round.hear(rank, node, request);
    }

    pub fn written(&mut self, agent: usize, host: &str, number: u32, result: WriteResult) {
        if let Some((write, _)) = &mut self.write {
            write.hear(agent, host, number, result);
        }
    }

    /// Its part of the copies has gone with it.
    pub fn lose(&mut self, agent: usize) {
        self.write.take_if(|(write, _)| write.needs(agent));
        (self.newest, self.round) = Default::default();
    }

    /// The slots may have been what was too much.
    pub fn ran_out_of_memory(&mut self, out: &mut Vec<LeaderAction>) {
        if self.is_in_use() && !self.held.is_empty() {
            self.refuse(out, "the OOM killer has struck");
        }
    }

    pub fn give_up(&mut self) {
        (self.newest, self.write, self.round) = Default::default();
    }

    fn slow_at(&self) -> Option<Instant> {
        let (write, _) = self.write.as_ref().filter(|_| !self.has_reported_slow_disk)?;
        Some(write.since + self.disk_period.max(SLOW_WRITE))
    }

    pub fn deadline(&self) -> Option<Instant> {
        let of_write = self.write.as_ref().map(|(write, _)| write.deadline());
        [of_write, self.slow_at(), self.stop_is_late_at()].into_iter().flatten().min()
    }

    fn free_slot(&self) -> Option<usize> {
        let only_copy =
            self.newest.filter(|copy| copy.disk != DiskState::Written).map(|copy| copy.slot);
        let taken = [only_copy, self.write.as_ref().map(|(write, _)| write.slot())];
        (0..SLOTS).find(|&slot| !taken.contains(&Some(slot)))
    }

    /// A stop's own copy should not have to wait for the write of an older one, unless it is late.
    fn stop_is_late_at(&self) -> Option<Instant> {
        let has_older = self.newest.is_some_and(|copy| copy.disk == DiskState::NotDue);
        self.stopping_since.filter(|_| has_older).map(|since| since + STOP_PATIENCE)
    }

    /// `are_workers_over` says that they will make no more copies.
    pub fn advance(&mut self, cx: &mut PartContext, is_stopping: bool, are_workers_over: bool) {
        self.stopping_since = self.stopping_since.or(is_stopping.then_some(cx.now));
        self.follow_write(cx);
        let ranks = cx.workers.agent_of.len();
        if let Some(slot) = self.round.slot.filter(|_| self.round.is_waiting_with(ranks)) {
            self.take_copy(cx, slot);
        }
        let is_asked = self.round.is_waiting_with(ranks);
        let slot = self.free_slot().filter(|_| is_asked && self.is_in_use());
        if let Some(why) = slot.and_then(|slot| self.lack_of_room(cx, slot, 0)) {
            self.refuse(cx.out, &why);
        } else if let Some(slot) = slot {
            self.grant(cx, slot);
        }
        let is_ending = are_workers_over || cx.is_due(self.stop_is_late_at());
        if is_ending || self.is_awaited || self.route == Route::Direct {
            self.send_to_disk(cx);
        }
        if let Some(copy) = self.newest.as_mut().filter(|copy| copy.disk == DiskState::Due)
            && self.write.is_none()
        {
            (copy.disk, self.writes) = (DiskState::Writing, self.writes + 1);
            self.write = Some((DiskWrite::begin(cx, self.writes, copy.slot), *copy));
        }
        if self.is_settled() {
            self.answer_those_that_wait(cx, is_asked);
        }
    }

    fn answer_those_that_wait(&mut self, cx: &mut PartContext, is_asked: bool) {
        let is_awaited = std::mem::take(&mut self.is_awaited);
        if is_awaited && self.newest.is_some_and(|copy| copy.disk == DiskState::Written) {
            cx.broadcast(WorkerOrder::Memory(MemoryReply::Kept));
        } else if is_awaited || (is_asked && self.route == Route::Direct) {
            (self.newest, self.round, self.held) = Default::default();
            cx.broadcast(WorkerOrder::Memory(MemoryReply::SaveDirectly));
        }
    }

    /// A quarter of what is free stays so, for what the script has yet to do. `loads` counts the
    /// copies that are needed beside those in the slots.
    fn lack_of_room(&self, cx: &PartContext, slot: usize, loads: u64) -> Option<String> {
        self.round.needs.iter().find_map(|(&node, &NodeNeed { copy, room })| {
            let mut held = self.held.get(&node).copied().unwrap_or_default();
            let sum = |held: [u64; SLOTS]| held.into_iter().fold(0, u64::saturating_add);
            let spare = room.saturating_add(sum(held)) / 4 * 3;
            held[slot] = held[slot].max(copy);
            (sum(held).saturating_add(loads * copy) > spare).then(|| {
                let (host, needed) = (&cx.workers.hosts.names[node], byte_size(sum(held)));
                let spare = byte_size(spare);
                format!("its copies need {needed} on {host}, where {spare} can be spared")
            })
        })
    }

    fn refuse(&mut self, out: &mut Vec<LeaderAction>, why: &str) {
        self.route = Route::Direct;
        out.push(Warn(format!(
            "ddpl.resume will write its saves directly, and pause for the disk: {why}\n  help: ask for more memory, or pass --direct-saves"
        )));
    }

    fn grant(&mut self, cx: &mut PartContext, slot: usize) {
        self.has_room_to_load = self.lack_of_room(cx, slot, 1).is_none();
        for (&node, need) in &self.round.needs {
            let held = &mut self.held.entry(node).or_default()[slot];
            *held = need.copy.max(*held);
        }
        self.newest.take_if(|copy| copy.slot == slot);
        self.round.grant(slot);
        cx.broadcast(WorkerOrder::Memory(MemoryReply::CopyInto { slot }));
    }

    fn take_copy(&mut self, cx: &mut PartContext, slot: usize) {
        if let Some(why) = self.round.error.take() {
            // The ranks go on waiting, as if they had only asked.
            self.round.slot = None;
            return self.refuse(cx.out, &why);
        }
        let CopyRound { step, asked_at, pause, waits_for_disk, .. } =
            std::mem::take(&mut self.round);
        let took = asked_at.filter(|_| !waits_for_disk).map_or(pause, |at| cx.now - at);
        self.newest = Some(WholeCopy { slot, step, made: cx.now, took, disk: DiskState::NotDue });
        self.pauses = (self.pauses.0 + 1, self.pauses.1 + pause);
        self.is_awaited = waits_for_disk;
        if !waits_for_disk {
            cx.broadcast(WorkerOrder::Memory(MemoryReply::Kept));
        }
        if self.copy_period.is_none()
            || self.kept_step == Some(step)
            || self.stopping_since.is_some()
            || cx.now >= self.next_disk_save
        {
            self.send_to_disk(cx);
        }
    }

    fn send_to_disk(&mut self, cx: &mut PartContext) {
        let Some(copy) = self.newest.as_mut().filter(|copy| copy.disk == DiskState::NotDue) else {
            return;
        };
        (copy.disk, self.next_disk_save) = (DiskState::Due, cx.now + self.disk_period);
        let (count, paused) = std::mem::take(&mut self.pauses);
        cx.out.push(Record(RunEvent::Copied {
            step: copy.step,
            age: seconds(cx.now - copy.made),
            count,
            paused: seconds(paused),
            is_awaited: self.is_awaited,
        }));
    }

    fn follow_write(&mut self, cx: &mut PartContext) {
        let is_slow = cx.is_due(self.slow_at());
        let Some((write, WholeCopy { step, took, .. })) = &mut self.write else { return };
        let (step, writing) = (*step, cx.now - write.since);
        if is_slow {
            self.has_reported_slow_disk = true;
            cx.warn(format!(
                "the disk is slow: step {step} is still not written after {}. Training goes on, and further saves wait for it",
                brief(writing)
            ));
        }
        let disk = match write.advance(cx, step) {
            None => return,
            Some(Ok(())) => {
                report_saved(cx, step, *took + writing, Some(writing));
                DiskState::Written
            }
            Some(Err(WriteError::Diverged(tensor))) => {
                (self.divergence, self.is_awaited) = (Some((step, tensor)), false);
                return self.give_up();
            }
            Some(Err(WriteError::Failed(message))) => {
                report_failed_save(cx, None, step, message);
                DiskState::Failed
            }
        };
        self.write = None;
        if let Some(copy) = self.newest.as_mut().filter(|copy| copy.disk == DiskState::Writing) {
            copy.disk = disk;
        }
    }
}
