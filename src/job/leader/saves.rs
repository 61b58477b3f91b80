//! The leader's half of agreeing on a save: hold, name the step, wait for every rank, release.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::job::failure::{Failure, WorkerStatus};
use crate::job::protocol::WorkerOrder;

/// How long ranks that have saved wait for the others.
const SAVE_TIMEOUT: Duration = Duration::from_secs(30 * 60);

pub struct SaveCoordinator {
    agents: BTreeSet<usize>,
    /// The ranks that have not exited.
    pub live: BTreeSet<u32>,
    state: SaveState,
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
    after: Option<u64>,
    stop: bool,
    owing: BTreeSet<u32>,
    first: Option<FirstSaver>,
    all_wait: bool,
    is_whole: bool,
    /// Of the first rank that could not write.
    error: Option<(u32, String)>,
}

/// The first rank that saved.
#[derive(Clone, Copy)]
struct FirstSaver {
    rank: u32,
    step: u64,
    at: Instant,
}

pub enum SaveOutcome {
    Broadcast(WorkerOrder),
    /// Every rank has saved `step`, which took this long from the decision to save.
    Saved {
        step: u64,
        took: Duration,
    },
    NotSaved {
        rank: u32,
        step: u64,
        why: String,
    },
    Overdue {
        step: u64,
        ranks: Vec<u32>,
    },
}

impl SaveCoordinator {
    pub fn new(now: Instant, agents: BTreeSet<usize>, ranks: u32) -> Self {
        Self { agents, live: (0..ranks).collect(), state: SaveState::Idle { since: now } }
    }

    pub fn held(&mut self, agent: usize, answered: Option<u64>) {
        if let SaveState::Holding { silent, highest, .. } = &mut self.state {
            silent.remove(&agent);
            *highest = answered.max(*highest);
        }
    }

    /// Whether a rank that has reported `step` is saving, or waiting for those that are.
    pub fn has_begun_by(&self, step: Option<u64>) -> bool {
        match &self.state {
            SaveState::Saving(save) => step > save.after,
            state => matches!(state, SaveState::Over),
        }
    }

    /// The ranks that a save is waiting for.
    pub fn owing(&self) -> Vec<u32> {
        let SaveState::Saving(save) = &self.state else { return Vec::new() };
        save.owing.iter().copied().collect()
    }

    pub fn saved(
        &mut self,
        now: Instant,
        rank: u32,
        step: u64,
        waits: bool,
        error: Option<String>,
    ) -> Result<(), Failure> {
        let SaveState::Saving(save) = &mut self.state else { return Ok(()) };
        save.owing.remove(&rank);
        save.all_wait &= waits;
        save.error = save.error.take().or(error.map(|why| (rank, why)));
        let first = save.first.get_or_insert(FirstSaver { rank, step, at: now });
        if first.step == step {
            return Ok(());
        }
        let how = format!(
            "saved step {step} where rank {} saved step {}, but all ranks must report the same steps",
            first.rank, first.step
        );
        Err(Failure::new(rank, WorkerStatus::Misbehaved(how)))
    }

    pub fn exited(&mut self, rank: u32) {
        self.live.remove(&rank);
        if let SaveState::Saving(save) = &mut self.state {
            save.is_whole &= !save.owing.remove(&rank);
        }
    }

    pub fn deadline(&self, period: Option<Duration>) -> Option<Instant> {
        match &self.state {
            SaveState::Idle { since } => {
                period.map(|period| *since + period).filter(|_| !self.live.is_empty())
            }
            // A write in the background that stalls is no reason to end the training.
            SaveState::Saving(save) if save.all_wait => {
                save.first.map(|first| first.at + SAVE_TIMEOUT)
            }
            _ => None,
        }
    }

    pub fn advance(
        &mut self,
        now: Instant,
        period: Option<Duration>,
        is_stopping: bool,
    ) -> Vec<SaveOutcome> {
        let mut outcomes = Vec::new();
        loop {
            let is_due = self.deadline(period).is_some_and(|at| now >= at);
            self.state = match &self.state {
                SaveState::Idle { .. } if is_due || (is_stopping && !self.live.is_empty()) => {
                    outcomes.push(SaveOutcome::Broadcast(WorkerOrder::Hold));
                    SaveState::Holding { since: now, silent: self.agents.clone(), highest: None }
                }
                &SaveState::Holding { since, ref silent, highest: after } if silent.is_empty() => {
                    outcomes.push(SaveOutcome::Broadcast(WorkerOrder::Save {
                        after,
                        stop: is_stopping,
                    }));
                    SaveState::Saving(PendingSave {
                        since,
                        after,
                        stop: is_stopping,
                        owing: self.live.clone(),
                        first: None,
                        all_wait: true,
                        is_whole: true,
                        error: None,
                    })
                }
                SaveState::Saving(save) if save.owing.is_empty() => {
                    outcomes.extend(save.outcome(now));
                    // A rank that went on while it saved is past that step, and needs another save.
                    let stop = save.stop || (is_stopping && save.all_wait && save.error.is_none());
                    outcomes.push(SaveOutcome::Broadcast(WorkerOrder::Release { stop }));
                    if stop { SaveState::Over } else { SaveState::Idle { since: now } }
                }
                SaveState::Saving(PendingSave { first: Some(first), .. }) if is_due => {
                    outcomes.push(SaveOutcome::Overdue { step: first.step, ranks: self.owing() });
                    SaveState::Over
                }
                _ => return outcomes,
            };
        }
    }
}

impl PendingSave {
    fn outcome(&self, now: Instant) -> Option<SaveOutcome> {
        let step = self.first?.step;
        match self.error.clone() {
            Some((rank, why)) => Some(SaveOutcome::NotSaved { rank, step, why }),
            None => self.is_whole.then(|| SaveOutcome::Saved { step, took: now - self.since }),
        }
    }
}
