//! What `/proc` says about processes.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::time::ClockId;

/// One of the kernel's flags for a task.
const PF_EXITING: u64 = 0x4;

pub struct Stat {
    pub pid: i32,
    /// As `ps` shows it.
    pub state: char,
    pub parent: i32,
    pub session: i32,
    /// A zombie counts as exiting too.
    pub is_exiting: bool,
    pub start_ticks: u64,
}

pub fn stat(pid: i32) -> Option<Stat> {
    let bytes = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The command's name comes first, in parentheses, and may hold any byte.
    let after_name = str::from_utf8(bytes.rsplit(|&byte| byte == b')').next()?).ok()?;
    let fields: Vec<_> = after_name.split_whitespace().collect();
    Some(Stat {
        pid,
        is_exiting: fields.get(6)?.parse::<u64>().ok()? & PF_EXITING != 0,
        state: fields.first()?.chars().next()?,
        parent: fields.get(1)?.parse().ok()?,
        session: fields.get(3)?.parse().ok()?,
        start_ticks: fields.get(19)?.parse().ok()?,
    })
}

/// The name that `ps` shows, which the kernel cuts to 15 bytes.
pub fn name(pid: i32) -> String {
    fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default().trim_end().into()
}

pub fn descendants(ancestor: i32) -> Vec<Stat> {
    descendants_through(ancestor, |_| true)
}

/// The chosen children, and all of their descendants.
pub fn descendants_through(ancestor: i32, is_chosen: impl Fn(&Stat) -> bool) -> Vec<Stat> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut children_of = HashMap::<i32, Vec<Stat>>::new();
    for process in entries.filter_map(|entry| stat(entry.file_name().to_str()?.parse().ok()?)) {
        children_of.entry(process.parent).or_default().push(process);
    }
    let mut found: Vec<_> =
        children_of.remove(&ancestor).into_iter().flatten().filter(is_chosen).collect();
    let mut next = 0;
    while let Some(process) = found.get(next) {
        found.extend(children_of.remove(&process.pid).into_iter().flatten());
        next += 1;
    }
    found
}

/// A set of signals, with bit N-1 for signal N.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct SignalSet(pub u64);

impl SignalSet {
    pub fn contains(self, signal: i32) -> bool {
        (1..=64).contains(&signal) && self.0 >> (signal - 1) & 1 == 1
    }
}

/// The signals for which a process has a handler.
pub fn caught_signals(pid: i32) -> SignalSet {
    signal_set(pid, "SigCgt:")
}

pub fn ignored_signals(pid: i32) -> SignalSet {
    signal_set(pid, "SigIgn:")
}

pub fn pending_signals(pid: i32) -> SignalSet {
    signal_set(pid, "ShdPnd:")
}

fn signal_set(pid: i32, field: &str) -> SignalSet {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let mask = String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix(field)?.trim(), 16).ok());
    SignalSet(mask.unwrap_or(0))
}

/// Reads the number on the first line that starts with `name`, as in `status` and `meminfo`.
pub fn number_after(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// The bytes that this process holds alone. Mapped files are left out, since processes share them.
pub fn own_memory() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    number_after(&status, "RssAnon:").unwrap_or(0) << 10
}

/// The bytes of a process that are in memory, shared ones included.
pub fn resident_memory(pid: i32) -> u64 {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    number_after(&String::from_utf8_lossy(&status), "VmRSS:").unwrap_or(0) << 10
}

pub struct Process {
    pub pid: i32,
    pub threads: Vec<i32>,
    pub has_children: bool,
}

pub fn thread_directory(pid: i32, thread: i32) -> PathBuf {
    format!("/proc/{pid}/task/{thread}").into()
}

/// A process and its descendants. Unlike [`descendants`] it reads nothing of other processes, but
/// may miss one that starts or ends meanwhile.
pub fn tree(root: i32) -> Vec<Process> {
    let mut found = Vec::new();
    let mut unseen = vec![root];
    while let Some(pid) = unseen.pop() {
        let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        let threads =
            Vec::from_iter(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()));
        let known = unseen.len();
        for &thread in &threads {
            let children = fs::read_to_string(thread_directory(pid, thread).join("children"));
            unseen.extend(
                children.unwrap_or_default().split_whitespace().flat_map(str::parse::<i32>),
            );
        }
        found.push(Process { pid, threads, has_children: unseen.len() > known });
    }
    found
}

/// Both count seconds since the thread's start.
#[derive(Clone, Copy, Default)]
pub struct ThreadTimes {
    pub running: f64,
    /// The thread was ready to run, but no CPU was free.
    pub waiting: f64,
}

pub fn thread_times(directory: &Path) -> ThreadTimes {
    let counts = fs::read_to_string(directory.join("schedstat")).unwrap_or_default();
    let mut counts =
        counts.split_whitespace().map(|nanoseconds| nanoseconds.parse().unwrap_or(0.0) / 1e9);
    ThreadTimes { running: counts.next().unwrap_or(0.0), waiting: counts.next().unwrap_or(0.0) }
}

pub fn cpu_time(clock: ClockId) -> Duration {
    clock.now().map(Duration::from).unwrap_or_default()
}

/// Equal in two processes if a pid means the same to both.
pub fn pid_space() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{} {}", boot.trim(), fs::read_link("/proc/self/ns/pid").unwrap_or_default().display())
}
