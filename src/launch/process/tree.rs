//! Killing a process's descendants. A subreaper inherits orphans, so none can slip away from it.

use std::thread;
use std::time::{Duration, Instant};

use ddpl_shared::system::procfs::{self, Stat};

use super::sys::{self, Reaped};
use crate::job::signal::Signal;

/// Kills the children of this process that are `doomed`, with all their descendants, and reaps
/// them. Returns when none is left, or after `timeout`.
pub fn kill_children(
    doomed: impl Fn(&Stat) -> bool,
    timeout: Duration,
    mut reaped: impl FnMut(Reaped),
) {
    let (me, start) = (std::process::id() as i32, Instant::now());
    loop {
        let tree = procfs::descendants_through(me, &doomed);
        for process in &tree {
            sys::send(process.pid, Signal::KILL.0);
        }
        let children = Vec::from_iter(tree.iter().filter(|process| process.parent == me));
        if children.is_empty() || start.elapsed() > timeout {
            return;
        }
        thread::sleep(
            (start.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(200)),
        );
        for child in children {
            reaped(sys::reap(child.pid));
        }
    }
}
