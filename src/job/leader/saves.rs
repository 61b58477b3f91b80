//! The leader's half of agreeing on a save: hold, name the step, wait for every rank, release.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::job::failure::Failure;
use crate::job::protocol::Order;

const HOLD_PATIENCE: Duration = Duration::from_secs(120);
/// From the first rank's "saved" to the last one's.
const SAVE_PATIENCE: Duration = Duration::from_secs(30 * 60);

pub struct Saves {
    agents: usize,
    /// The ranks that have not exited.
    live: BTreeSet<u32>,
    state: State,
}

enum State {
    Idle {
        since: Instant,
    },
    Holding {
        since: Instant,
        silent: BTreeSet<usize>,
        highest: Option<u64>,
    },
    Saving {
        since: Instant,
        stop: bool,
        owing: BTreeSet<u32>,
        first: Option<First>,
        all_wait: bool,
        is_whole: bool,
    },
    /// The workers have been told to stop.
    Over,
}

/// The first rank that saved.
#[derive(Clone, Copy)]
struct First {
    rank: u32,
    step: u64,
    at: Instant,
}

pub enum Outcome {
    Broadcast(Order),
    /// Every rank has saved `step`, which took this long from the decision to save.
    Saved {
        step: u64,
        took: Duration,
    },
    AgentIsSilent(usize),
    Failed(Failure),
}

impl Saves {
    pub fn new(now: Instant, agents: usize, ranks: u32) -> Self {
        Self { agents, live: (0..ranks).collect(), state: State::Idle { since: now } }
    }

    pub fn held(&mut self, agent: usize, answered: Option<u64>) {
        if let State::Holding { silent, highest, .. } = &mut self.state {
            silent.remove(&agent);
            *highest = answered.max(*highest);
        }
    }

    pub fn saved(
        &mut self,
        now: Instant,
        rank: u32,
        step: u64,
        waits: bool,
    ) -> Result<(), Failure> {
        let State::Saving { owing, first, all_wait, .. } = &mut self.state else { return Ok(()) };
        owing.remove(&rank);
        *all_wait &= waits;
        let first = first.get_or_insert(First { rank, step, at: now });
        if first.step == step {
            return Ok(());
        }
        let how = format!(
            "saved step {step} where rank {} saved step {}, but all ranks must report the same steps",
            first.rank, first.step
        );
        Err(Failure::misbehaved(rank, how))
    }

    pub fn exited(&mut self, rank: u32) {
        self.live.remove(&rank);
        if let State::Saving { owing, is_whole, .. } = &mut self.state {
            *is_whole &= !owing.remove(&rank);
        }
    }

    pub fn deadline(&self, period: Option<Duration>) -> Option<Instant> {
        match self.state {
            State::Idle { since } => {
                period.map(|period| since + period).filter(|_| !self.live.is_empty())
            }
            State::Holding { since, .. } => Some(since + HOLD_PATIENCE),
            State::Saving { first, .. } => first.map(|first| first.at + SAVE_PATIENCE),
            State::Over => None,
        }
    }

    pub fn advance(
        &mut self,
        now: Instant,
        period: Option<Duration>,
        is_stopping: bool,
    ) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        loop {
            let is_due = self.deadline(period).is_some_and(|at| now >= at);
            self.state = match &self.state {
                State::Idle { .. } if is_due || (is_stopping && !self.live.is_empty()) => {
                    outcomes.push(Outcome::Broadcast(Order::Hold));
                    State::Holding { since: now, silent: (0..self.agents).collect(), highest: None }
                }
                &State::Holding { since, ref silent, highest } if silent.is_empty() => {
                    outcomes.push(Outcome::Broadcast(Order::Save {
                        after: highest,
                        stop: is_stopping,
                    }));
                    State::Saving {
                        since,
                        stop: is_stopping,
                        owing: self.live.clone(),
                        first: None,
                        all_wait: true,
                        is_whole: true,
                    }
                }
                &State::Saving { since, stop, ref owing, first, all_wait, is_whole }
                    if owing.is_empty() =>
                {
                    outcomes.extend(
                        first
                            .filter(|_| is_whole)
                            .map(|first| Outcome::Saved { step: first.step, took: now - since }),
                    );
                    // A rank that went on while it saved is past that step, and needs another save.
                    let stop = stop || (is_stopping && all_wait);
                    outcomes.push(Outcome::Broadcast(Order::Release { stop }));
                    if stop { State::Over } else { State::Idle { since: now } }
                }
                State::Holding { silent, .. } if is_due => {
                    outcomes.extend(silent.first().map(|&agent| Outcome::AgentIsSilent(agent)));
                    State::Over
                }
                State::Saving { owing, first: Some(first), .. } if is_due => {
                    let how = format!(
                        "had not saved step {} half an hour after rank {} had",
                        first.step, first.rank
                    );
                    outcomes.extend(
                        owing.first().map(|&rank| Outcome::Failed(Failure::misbehaved(rank, how))),
                    );
                    State::Over
                }
                _ => return outcomes,
            };
        }
    }
}
