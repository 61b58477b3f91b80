//! Messages in flight, with seeded delays, on a clock that jumps.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::job::{agent, leader};

/// No message overtakes another on the same route.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Route {
    Up(usize),
    Down(usize),
    /// From a worker, by its place among all that were ever started.
    Worker(usize),
    Signal(usize),
    Squeue,
    Scontrol,
}

pub enum WorkerTimer {
    FinishStep,
    FillSlot { slot: usize },
    FinishSave { step: u64, background: bool },
}

pub enum Message {
    Agent(usize, agent::AgentInput),
    Leader(leader::LeaderInput),
    Worker(usize, WorkerTimer),
}

pub struct SimulatedNetwork {
    random: u64,
    pub now: Instant,
    pub longest_delay: Duration,
    pending: BTreeMap<(Instant, usize), (Option<Route>, Message)>,
    sent: usize,
    last_arrival: BTreeMap<Route, Instant>,
    /// Routes that are cut, with what TCP is holding for them.
    cuts: BTreeMap<Route, Vec<Message>>,
}

impl SimulatedNetwork {
    pub fn new(seed: u64, now: Instant) -> Self {
        Self {
            random: seed,
            now,
            longest_delay: Duration::from_millis(300),
            pending: BTreeMap::new(),
            sent: 0,
            last_arrival: BTreeMap::new(),
            cuts: BTreeMap::new(),
        }
    }

    pub fn below(&mut self, count: usize) -> usize {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.random ^ self.random >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (mixed >> 32) as usize % count
    }

    pub fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }

    pub fn up_to(&mut self, longest: Duration) -> Duration {
        longest * self.below(1 << 16) as u32 / (1 << 16)
    }

    pub fn send(&mut self, route: Route, message: Message) {
        let earliest = self.now + self.up_to(self.longest_delay);
        let arrival = self.last_arrival.entry(route).or_insert(earliest);
        *arrival = earliest.max(*arrival);
        self.sent += 1;
        self.pending.insert((*arrival, self.sent), (Some(route), message));
    }

    pub fn after(&mut self, time: Duration, message: Message) {
        self.sent += 1;
        self.pending.insert((self.now + time, self.sent), (None, message));
    }

    pub fn cut(&mut self, route: Route) {
        self.cuts.entry(route).or_default();
    }

    /// What was held arrives at once, before all that is still in flight.
    pub fn heal(&mut self) -> Vec<Message> {
        std::mem::take(&mut self.cuts).into_values().flatten().collect()
    }

    pub fn next_arrival(&self) -> Option<Instant> {
        self.pending.keys().next().map(|key| key.0)
    }

    pub fn receive(&mut self) -> Option<Message> {
        loop {
            let first = self.pending.first_entry().filter(|first| first.key().0 <= self.now)?;
            let (route, message) = first.remove();
            match route.and_then(|route| self.cuts.get_mut(&route)) {
                Some(held) => held.push(message),
                None => return Some(message),
            }
        }
    }
}
