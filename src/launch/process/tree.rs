//! Killing a process's descendants. A subreaper inherits orphans, so none can slip away from it.

use std::collections::HashMap;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::sys::{self, Reaped};
use crate::procfs::{self, Stat};

/// Kills the children of this process that are `doomed`, with all their descendants, and reaps
/// them. Returns when none is left, or after `patience`.
pub fn kill_children(
    doomed: impl Fn(&Stat) -> bool,
    patience: Duration,
    mut reaped: impl FnMut(Reaped),
) {
    let (me, start) = (std::process::id() as i32, Instant::now());
    loop {
        let mut children_of = HashMap::<i32, Vec<Stat>>::new();
        procfs::all()
            .into_iter()
            .for_each(|process| children_of.entry(process.parent).or_default().push(process));
        let children: Vec<_> = children_of
            .remove(&me)
            .into_iter()
            .flatten()
            .filter(&doomed)
            .map(|child| child.pid)
            .collect();
        let mut pending = children.clone();
        while let Some(pid) = pending.pop() {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
            pending.extend(children_of.remove(&pid).into_iter().flatten().map(|child| child.pid));
        }
        if children.is_empty() || start.elapsed() > patience {
            return;
        }
        thread::sleep(
            (start.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(200)),
        );
        children.into_iter().for_each(|child| reaped(sys::reap(child)));
    }
}
