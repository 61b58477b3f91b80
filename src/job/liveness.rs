//! Noticing a silent peer, such that a follower always gives up first.
//!
//! A follower may keep its workers for a while after it *sent* a ping that the leader has answered.
//! The leader waits longer than that after it last *heard* the follower, whichever direction is cut
//! and however late messages are.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const PING_INTERVAL: Duration = Duration::from_secs(1);
/// From the moment when an agent gives up or dies: the time from TERM to KILL, and a margin for the
/// processes to go.
const FENCE_TIME: Duration = Duration::from_secs(3);

/// The last ping that was answered may have gone out that long before a silence began.
fn lease_time(node_timeout: Duration) -> Duration {
    node_timeout + PING_INTERVAL
}

pub fn heartbeat_timeout(node_timeout: Duration) -> Duration {
    lease_time(node_timeout) + FENCE_TIME
}

/// A follower's side.
pub struct Lease {
    length: Duration,
    unanswered: VecDeque<Instant>,
    next_ping: Instant,
    end: Instant,
}

impl Lease {
    pub fn new(now: Instant, node_timeout: Duration) -> Self {
        let length = lease_time(node_timeout);
        let (next_ping, end) = (now + PING_INTERVAL, now + length);
        Self { length, unanswered: VecDeque::new(), next_ping, end }
    }

    pub fn deadline(&self) -> Instant {
        self.next_ping.min(self.end)
    }

    pub fn is_over(&self, now: Instant) -> bool {
        now >= self.end
    }

    /// Returns whether to send one now.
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
            self.end = sent + self.length;
        }
    }
}

/// The leader's side.
pub struct HeartbeatMonitor {
    timeout: Duration,
    /// It says when each watched agent will have been silent for too long.
    silent_at: Vec<Option<Instant>>,
    /// No later than the first of those, so that they are searched only now and then.
    next_search: Option<Instant>,
}

impl HeartbeatMonitor {
    pub fn new(agents: usize, node_timeout: Duration) -> Self {
        let timeout = heartbeat_timeout(node_timeout);
        Self { timeout, silent_at: vec![None; agents], next_search: None }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_search
    }

    pub fn heard(&mut self, now: Instant, agent: usize) {
        self.silent_at[agent] = Some(now + self.timeout);
        self.next_search.get_or_insert(now + self.timeout);
    }

    /// Returns when the agent's workers are certainly gone. Before its silence has counted, it is
    /// lost because its end of the connection has closed.
    pub fn forget(&mut self, now: Instant, agent: usize) -> Option<Instant> {
        Some(self.silent_at[agent].take()?.min(now + FENCE_TIME))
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
