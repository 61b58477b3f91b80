//! What `/proc` says about processes.

use std::collections::HashMap;
use std::fs;

/// One of the kernel's flags for a task.
const PF_EXITING: u64 = 0x4;

pub struct Stat {
    pub pid: i32,
    /// As `ps` shows it.
    pub state: char,
    pub parent: i32,
    pub session: i32,
    /// True of a zombie too.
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

/// As `ps` shows it, in at most 15 bytes.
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

/// On the first line that starts with `name`, as in `status` and `meminfo`.
pub fn number_after(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// In bytes, without what it shares through files.
pub fn own_memory() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    number_after(&status, "RssAnon:").unwrap_or(0) << 10
}

/// In bytes, with each shared page divided among its processes, and without files' pages.
pub fn share_of_memory(pid: i32) -> u64 {
    let sums = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
    let count = |name| number_after(&sums, name).unwrap_or(0);
    count("Pss:").saturating_sub(count("Pss_File:")) << 10
}

/// Equal in two processes if a pid means the same to both.
pub fn pid_space() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{} {}", boot.trim(), fs::read_link("/proc/self/ns/pid").unwrap_or_default().display())
}
