//! Noticing a silent peer, such that a follower always gives up first.
//!
//! A follower may keep its workers for a while after it *sent* a ping that the leader has answered.
//! The leader waits longer than that after it last *heard* the follower, whichever direction is cut
//! and however late messages are.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const PING_INTERVAL: Duration = Duration::from_secs(1);
pub const LEASE_TIMEOUT: Duration = Duration::from_secs(7);
/// The lease, the time from TERM to KILL, and a margin for the processes to go.
pub const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(10);

/// A follower's side.
pub struct Lease {
    unanswered: VecDeque<Instant>,
    next_ping: Instant,
    end: Instant,
}

impl Lease {
    pub fn new(now: Instant) -> Self {
        Self {
            unanswered: VecDeque::new(),
            next_ping: now + PING_INTERVAL,
            end: now + LEASE_TIMEOUT,
        }
    }

    pub fn deadline(&self) -> Instant {
        self.next_ping.min(self.end)
    }

    pub fn is_over(&self, now: Instant) -> bool {
        now >= self.end
    }

    /// Whether to send one now.
    pub fn ping(&mut self, now: Instant) -> bool {
        let is_due = now >= self.next_ping;
        if is_due {
            self.unanswered.push_back(now);
            self.next_ping = now + PING_INTERVAL;
        }
        is_due
    }

    pub fn answered(&mut self) {
        if let Some(sent) = self.unanswered.pop_front() {
            self.end = sent + LEASE_TIMEOUT;
        }
    }
}

/// The leader's side.
pub struct HeartbeatMonitor {
    /// For each agent that is watched, when it will have been silent for too long.
    silent_at: Vec<Option<Instant>>,
    /// No later than the first of those, so that they are searched only now and then.
    next_search: Option<Instant>,
}

impl HeartbeatMonitor {
    pub fn new(agents: usize) -> Self {
        Self { silent_at: vec![None; agents], next_search: None }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_search
    }

    pub fn heard(&mut self, now: Instant, agent: usize) {
        self.silent_at[agent] = Some(now + HEARTBEAT_TIMEOUT);
        self.next_search.get_or_insert(now + HEARTBEAT_TIMEOUT);
    }

    /// Returns when the agent's workers are certainly gone.
    pub fn forget(&mut self, agent: usize) -> Option<Instant> {
        self.silent_at[agent].take()
    }

    pub fn silent(&mut self, now: Instant) -> Vec<usize> {
        if self.next_search.is_none_or(|at| now < at) {
            return Vec::new();
        }
        self.next_search = self.silent_at.iter().flatten().copied().filter(|&at| at > now).min();
        let is_silent = |&agent: &usize| self.silent_at[agent].is_some_and(|at| now >= at);
        (0..self.silent_at.len()).filter(is_silent).collect()
    }
}
