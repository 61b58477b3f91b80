//! Saves through memory: the scripted slots and disk, and what must hold of them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ddpl_shared::channel::Request;
use ddpl_shared::channel::memory::{MemoryReply, MemoryRequest};

use super::network::{Message, WorkerTimer};
use super::world::{Bug, MINUTE, ScriptedWorker, World};
use crate::job::agent::AgentInput;
use crate::job::failure::{Symptom, WorkerStatus};
use crate::job::protocol::{ProcessState, WriteError, WriteOrder, WriteStage};
use crate::job::signal::Signal;

const STATE_BYTES: u64 = 1 << 30;

#[derive(Default)]
pub struct ScriptedMemory {
    pub is_used: bool,
    pub is_short: bool,
    /// From this step on, the second agent's copies are not finite.
    pub diverges_at: Option<u64>,
    /// The step in each whole slot, by agent, worker's index and slot.
    slots: BTreeMap<(usize, usize, usize), u64>,
    /// Each agent's latest write of files, and when it ends.
    writing: BTreeMap<usize, (WriteOrder, Instant)>,
    /// What each write has put in the ranks' files. Nothing stands for a torn one.
    files: BTreeMap<u32, Vec<Option<u64>>>,
    pub published: Vec<u64>,
    /// The newest copy that was whole on all ranks.
    pub kept: u64,
}

impl World {
    /// The step that a new worker goes on from.
    pub fn load(&mut self, agent: usize, index: usize, copy: Option<usize>) -> u64 {
        let Some(slot) = copy else { return self.checkpoint };
        let step = self.memory.slots.get(&(agent, index, slot)).copied();
        self.check(step >= Some(self.memory.kept), "a torn or old copy was loaded");
        step.unwrap_or(0)
    }

    pub fn ask_for_slot(&mut self, worker: usize) {
        let room = if self.memory.is_short { 0 } else { 64 * STATE_BYTES };
        let step = self.workers[worker].step;
        self.ask(worker, Request::Memory(MemoryRequest::Copy { step, bytes: STATE_BYTES, room }));
    }

    pub fn hear_of_memory(&mut self, worker: usize, reply: MemoryReply) {
        let ScriptedWorker { agent, index, step, .. } = self.workers[worker];
        match reply {
            MemoryReply::CopyInto { slot } => {
                let slot = if self.bug == Some(Bug::HasOneSlot) { 0 } else { slot };
                self.overwrite(agent, index, slot);
                let takes = self.network.up_to(Duration::from_millis(300));
                self.network.after(takes, Message::Worker(worker, WorkerTimer::FillSlot { slot }));
            }
            MemoryReply::Kept => {
                self.memory.kept = self.memory.kept.max(step);
                self.ask(worker, Request::Saved { step, background: false, error: None })
            }
            MemoryReply::SaveDirectly => {
                (0..2).for_each(|slot| self.overwrite(agent, index, slot));
                let timer = WorkerTimer::FinishSave { step, background: false };
                self.network.after(self.save_time, Message::Worker(worker, timer));
            }
            MemoryReply::Opened { .. } => unreachable!(),
        }
    }

    fn overwrite(&mut self, agent: usize, index: usize, slot: usize) {
        self.memory.slots.remove(&(agent, index, slot));
        if let Some((order, until)) = self.memory.writing.get(&agent)
            && (order.slot == slot && self.network.now < *until)
        {
            self.memory.files.entry(order.number).or_default().push(None);
        }
    }

    pub fn finish_copy(&mut self, worker: usize, slot: usize) {
        let ScriptedWorker { agent, index, step, .. } = self.workers[worker];
        self.memory.slots.insert((agent, index, slot), step);
        self.ask(
            worker,
            Request::Memory(MemoryRequest::Copied { seconds: 0.1, waits: false, error: None }),
        );
    }

    pub fn write(&mut self, agent: usize, order: WriteOrder) {
        let (mut takes, mut result) = (Duration::from_millis(10), Ok(Vec::new()));
        let files = self.memory.files.entry(order.number).or_default();
        match &order.stage {
            WriteStage::Write if self.is_disk_full => {
                result = Err(WriteError::Failed("the disk is full".into()))
            }
            WriteStage::Write
                if agent == 1
                    && self.memory.diverges_at.is_some_and(|first| {
                        self.memory.slots.get(&(agent, 0, order.slot)) >= Some(&first)
                    }) =>
            {
                result = Err(WriteError::Diverged("weight".into()))
            }
            WriteStage::Write => {
                let own = || self.workers.iter().filter(|worker| worker.agent == agent);
                let attempt = own().map(|worker| worker.attempt).max();
                let own = Vec::from_iter(own().filter(|worker| Some(worker.attempt) == attempt));
                files.extend(own.iter().map(|worker| {
                    self.memory.slots.get(&(agent, worker.index, order.slot)).copied()
                }));
                (takes, result) =
                    (self.save_time, Ok(own.iter().map(|worker| (worker.rank, 0)).collect()));
                self.memory.writing.insert(agent, (order.clone(), self.network.now + takes));
            }
            WriteStage::Publish { step, checksums } => {
                let is_whole = *files == vec![Some(*step); checksums.len()];
                self.check(is_whole, "a torn copy was published");
                self.memory.published.push(*step);
            }
            WriteStage::Digest | WriteStage::Discard => {}
        }
        self.network.after(takes, Message::Agent(agent, AgentInput::Written(order.number, result)));
    }
}

fn with_copies(seed: u64, max_restarts: u32) -> World {
    let mut world = World::new(seed, |settings| {
        settings.options.copy_every = Some(Duration::from_secs(2));
        settings.options.checkpoint_every = MINUTE;
        settings.options.max_restarts = max_restarts;
    });
    (world.memory.is_used, world.save_time) = (true, Duration::from_secs(10));
    world
}

fn crash_at_some_time(world: &mut World) {
    let moment = MINUTE / 2 + world.network.up_to(2 * MINUTE);
    let victim = world.run(moment).of_rank(1);
    world.exit(victim, WorkerStatus::Signal(Signal::KILL));
}

#[test]
fn the_last_copy_of_a_job_that_crashes_reaches_the_disk() {
    for seed in 0..200 {
        let mut world = with_copies(seed, 0);
        crash_at_some_time(&mut world);
        assert_eq!(world.finish(), (1, 0));
        assert!(world.checkpoint >= world.memory.kept.max(1), "seed {seed}");
        assert!(world.memory.published.len() <= 4, "seed {seed}: copies went to the disk undue");
    }
}

#[test]
fn a_restart_goes_on_from_memory_without_waiting_for_the_disk() {
    let mut world = with_copies(1, 1);
    world.run(MINUTE / 2).save_time = 10 * MINUTE;
    let (victim, kept) = (world.of_rank(1), world.memory.kept);
    world.exit(victim, WorkerStatus::Signal(Signal::KILL));
    world.run(Duration::from_secs(10));
    let new = Vec::from_iter(world.workers.iter().filter(|worker| worker.attempt == 1));
    assert!(kept > 0 && !new.is_empty() && new.iter().all(|worker| worker.step > kept));
    assert_eq!((world.checkpoint, world.violations.len()), (0, 0));
}

#[test]
fn a_slow_disk_is_reported_once_and_a_stop_waits_for_it() {
    let mut world = with_copies(2, 0);
    world.save_time = 3 * MINUTE;
    world.run(10 * MINUTE).signal_all(Signal::USR1);
    assert_eq!(world.finish(), (75, 1));
    assert!(world.has_lost_no_step() && world.memory.published.len() <= 5);
    assert_eq!(
        world.warnings.iter().filter(|warning| warning.contains("the disk is slow")).count(),
        1
    );
}

#[test]
fn the_lead_follows_the_disk_and_not_the_pause() {
    let mut world = with_copies(3, 0);
    world.save_time = 4 * MINUTE;
    assert_eq!(world.finish(), (75, 1));
    assert!(world.has_lost_no_step() && world.requeues[0].0 < world.end - MINUTE);
}

#[test]
fn without_room_the_workers_save_directly_and_are_told_once() {
    let mut world = with_copies(4, 0);
    world.memory.is_short = true;
    world.run(5 * MINUTE).signal_all(Signal::USR1);
    assert_eq!(world.finish(), (75, 1));
    assert!(world.has_lost_no_step() && world.memory.published.is_empty());
    assert!(world.workers[0].asked.len() <= 7, "{:?}", world.workers[0].asked);
    assert_eq!(world.warnings.iter().filter(|warning| warning.contains("directly")).count(), 1);
}

#[test]
fn a_stop_writes_only_its_own_copy() {
    let mut world = with_copies(5, 0);
    world.run(MINUTE / 2).signal_all(Signal::USR1);
    assert_eq!((world.finish(), world.memory.published.len()), ((75, 1), 1));
    assert!(world.has_lost_no_step());
}

#[test]
fn a_stop_that_finds_no_next_step_still_writes_the_last_copy() {
    let mut world = with_copies(6, 0);
    let stuck = world.run(MINUTE / 2).of_rank(1);
    world.freeze(stuck, ProcessState::Ordinary);
    world.run(Duration::from_secs(3)).signal_all(Signal::USR1);
    world.run(MINUTE / 2);
    assert!(world.checkpoint >= world.memory.kept.max(1));
}

#[test]
fn after_the_oom_killer_the_workers_go_on_from_the_disk_and_save_directly() {
    let mut world = with_copies(7, 1);
    let victim = world.run(MINUTE / 2).of_rank(1);
    let kept = world.memory.kept;
    world.exit_with(
        victim,
        WorkerStatus::Signal(Signal::KILL),
        Symptom { is_out_of_memory: true, ..Symptom::default() },
    );
    world.run(3 * MINUTE).signal_all(Signal::USR1);
    assert_eq!((world.finish(), world.memory.published.len()), ((75, 1), 1));
    assert!(world.memory.published[0] >= kept && world.starts[1].0 > MINUTE / 2 + world.save_time);
}
