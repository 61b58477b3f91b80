//! A clock that stands still while the process does. Without it every deadline would pass during
//! `scontrol suspend`, and the job would wake up to find itself hung and its peers silent.

use std::time::{Duration, Instant};

/// The clock must be read at least this often.
pub const TICK: Duration = Duration::from_secs(1);

pub struct SuspendAwareClock {
    last_read: Instant,
    shown: Instant,
    has_slept: bool,
}

impl SuspendAwareClock {
    pub fn new(real: Instant) -> Self {
        Self { last_read: real, shown: real, has_slept: false }
    }

    pub fn read(&mut self, real: Instant) -> Instant {
        let passed = real - std::mem::replace(&mut self.last_read, real);
        let is_gap = passed > 2 * TICK;
        self.has_slept |= is_gap;
        self.shown += if is_gap { TICK } else { passed };
        self.shown
    }

    pub fn now(&mut self) -> Instant {
        self.read(Instant::now())
    }

    /// Whether it has left out any time since the last call.
    pub fn take_gap(&mut self) -> bool {
        std::mem::take(&mut self.has_slept)
    }
}
