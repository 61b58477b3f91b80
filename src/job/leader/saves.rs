//! The leader's half of agreeing on a save: hold, name the step, wait for every rank, release.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use ddpl_shared::error::{Error, Result};
use ddpl_shared::run_dir::events::RunEvent;
use ddpl_shared::text::duration::{brief, seconds};

use super::LeaderAction::{Record, Say};
use super::timers::SAVE_TIMEOUT;
use super::worker_set::{PartContext, WorkerSet};

use crate::job::protocol::WorkerOrder;

pub struct SaveCoordinator {
    /// While it is absent, only a stop begins a save.
    period: Option<Duration>,
    state: SaveState,
    /// An agent is publishing what the workers have written.
    is_publishing: bool,
}

enum SaveState {
    Idle {
        since: Instant,
    },
    /// An agent that never answers is lost, which ends this wait.
    Holding {
        since: Instant,
        silent: BTreeSet<usize>,
        highest: Option<u64>,
    },
    Saving(PendingSave),
    /// The workers have been told to stop.
    Over,
}

struct PendingSave {
    since: Instant,
    stop: bool,
    owing: BTreeSet<u32>,
    begun: BTreeSet<u32>,
    first: Option<FirstSaver>,
    all_wait: bool,
    is_whole: bool,
    /// It is recorded when it has reached the disk, which is not known here.
    is_in_memory: bool,
    /// It comes from the first rank that could not write.
    error: Option<(u32, String)>,
}

#[derive(Clone, Copy)]
struct FirstSaver {
    rank: u32,
    step: u64,
    at: Instant,
}

/// `writing` is the part of `took` in which ddpl wrote a copy from memory.
pub fn report_saved(cx: &mut PartContext, step: u64, took: Duration, writing: Option<Duration>) {
    let writing = writing.map(seconds);
    cx.out.push(Record(RunEvent::Saved { step, seconds: seconds(took), writing }));
    cx.out.push(Say(format!("saved step {step} in {}", brief(took))));
}

/// `rank` is absent if it was ddpl that could not write.
pub fn report_failed_save(cx: &mut PartContext, rank: Option<u32>, step: u64, message: String) {
    let who = rank.map(|rank| cx.workers.name_ranks([&rank]) + " ").unwrap_or_default();
    cx.warn(format!(
        "{who}could not save step {step}: {message}\n  earlier checkpoints are unharmed"
    ));
    cx.out.push(Record(RunEvent::SaveFailed { step, message }));
}

impl SaveCoordinator {
    pub fn new(now: Instant, period: Duration) -> Self {
        Self { period: Some(period), state: SaveState::Idle { since: now }, is_publishing: false }
    }

    pub fn set_period(&mut self, period: Option<Duration>) {
        self.period = period;
    }

    pub fn set_publishing(&mut self, is_publishing: bool) {
        self.is_publishing = is_publishing;
    }

    pub fn have_all_answered(&self) -> bool {
        matches!(&self.state, SaveState::Saving(save) if save.owing.is_empty() && save.is_whole)
    }

    pub fn has_failed(&self) -> bool {
        matches!(&self.state, SaveState::Saving(save) if save.error.is_some())
    }

    pub fn mark_in_memory(&mut self, is_in_memory: bool) {
        if let SaveState::Saving(save) = &mut self.state {
            save.is_in_memory = is_in_memory;
        }
    }

    /// Returns when the save that is under way was asked for.
    pub fn asked_at(&self) -> Option<Instant> {
        if let SaveState::Saving(save) = &self.state { Some(save.since) } else { None }
    }

    /// Returns whether a save could fall on the step for which rank 0 awaits its answer.
    pub fn is_ready_for_next_step(&self) -> bool {
        match &self.state {
            SaveState::Idle { .. } | SaveState::Holding { .. } => true,
            SaveState::Saving(save) => !save.begun.contains(&0),
            SaveState::Over => false,
        }
    }

    /// It does nothing if a save has begun.
    pub fn begin(&mut self, cx: &mut PartContext) {
        if matches!(self.state, SaveState::Idle { .. }) {
            cx.broadcast(WorkerOrder::Hold);
            let silent = cx.workers.agents.clone();
            self.state = SaveState::Holding { since: cx.now, silent, highest: None };
        }
    }

    pub fn held(&mut self, agent: usize, answered: Option<u64>) {
        if let SaveState::Holding { silent, highest, .. } = &mut self.state {
            silent.remove(&agent);
            *highest = answered.max(*highest);
        }
    }

    pub fn began(&mut self, rank: u32) {
        if let SaveState::Saving(save) = &mut self.state {
            save.begun.insert(rank);
        }
    }

    /// Whether every rank is saving, or waiting for those that are. One that never gets there hangs.
    pub fn have_all_begun(&self) -> bool {
        match &self.state {
            SaveState::Saving(save) => {
                save.begun.len() >= save.owing.len() && save.owing.is_subset(&save.begun)
            }
            state => matches!(state, SaveState::Over),
        }
    }

    /// The ranks that a save is waiting for.
    pub fn owing(&self) -> Option<&BTreeSet<u32>> {
        if let SaveState::Saving(save) = &self.state { Some(&save.owing) } else { None }
    }

    /// Fails with the rule that the rank broke.
    pub fn saved(&mut self, now: Instant, rank: u32, step: u64, waits: bool) -> Result<(), String> {
        let SaveState::Saving(save) = &mut self.state else { return Ok(()) };
        save.owing.remove(&rank);
        save.all_wait &= waits;
        let first = save.first.get_or_insert(FirstSaver { rank, step, at: now });
        if first.step == step {
            return Ok(());
        }
        Err(format!(
            "saved step {step} where rank {} saved step {}, but all ranks must report the same steps",
            first.rank, first.step
        ))
    }

    pub fn not_written(&mut self, rank: u32, why: String) {
        if let SaveState::Saving(save) = &mut self.state {
            save.error.get_or_insert((rank, why));
        }
    }

    pub fn exited(&mut self, rank: u32) {
        if let SaveState::Saving(save) = &mut self.state {
            save.is_whole &= !save.owing.remove(&rank);
        }
    }

    pub fn deadline(&self, workers: &WorkerSet) -> Option<Instant> {
        match &self.state {
            SaveState::Idle { since } => {
                let period =
                    self.period.filter(|_| workers.uses_channel && !workers.live.is_empty());
                period.map(|period| *since + period)
            }
            // A write in the background that stalls is no reason to end the training.
            SaveState::Saving(save) if save.all_wait && !save.owing.is_empty() => {
                save.first.map(|first| first.at + SAVE_TIMEOUT)
            }
            _ => None,
        }
    }

    /// Returns whether a save has ended.
    pub fn advance(&mut self, cx: &mut PartContext, is_stopping: bool) -> Result<bool> {
        let mut has_ended = false;
        loop {
            let is_due = cx.is_due(self.deadline(cx.workers));
            self.state = match &self.state {
                SaveState::Idle { .. }
                    if is_due || (is_stopping && !cx.workers.live.is_empty()) =>
                {
                    self.begin(cx);
                    continue;
                }
                &SaveState::Holding { since, ref silent, highest: after } if silent.is_empty() => {
                    cx.broadcast(WorkerOrder::Save { after, stop: is_stopping });
                    SaveState::Saving(PendingSave {
                        since,
                        stop: is_stopping,
                        begun: BTreeSet::new(),
                        owing: cx.workers.live.clone(),
                        first: None,
                        all_wait: true,
                        is_whole: true,
                        is_in_memory: false,
                        error: None,
                    })
                }
                SaveState::Saving(save) if save.owing.is_empty() && !self.is_publishing => {
                    match (save.first, save.error.clone()) {
                        (Some(FirstSaver { step, .. }), Some((rank, message))) => {
                            report_failed_save(cx, Some(rank), step, message)
                        }
                        (Some(FirstSaver { step, .. }), None)
                            if save.is_whole && !save.is_in_memory =>
                        {
                            report_saved(cx, step, cx.now - save.since, None)
                        }
                        _ => {}
                    }
                    // A rank that went on while it saved is past that step, and needs another save.
                    let stop = save.stop || (is_stopping && save.all_wait && save.error.is_none());
                    cx.broadcast(WorkerOrder::Release { stop });
                    has_ended = true;
                    if stop { SaveState::Over } else { SaveState::Idle { since: cx.now } }
                }
                SaveState::Saving(PendingSave { first: Some(first), owing, .. }) if is_due => {
                    let (ranks, step) = (cx.workers.name_ranks(owing), first.step);
                    let error = format!("waited half an hour for {ranks} to save step {step}");
                    return Err(Error::failed(error));
                }
                _ => return Ok(has_ended),
            };
        }
    }
}
