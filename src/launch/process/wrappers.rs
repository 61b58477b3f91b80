//! Finding the real worker behind a shell script, `conda run` and the like, which do not `exec` it.
//!
//! `/proc` shows who handles a signal, but not why. `timeout` above a program looks like a worker
//! above its loader, and `dd` like a worker that saves on USR1. Nor does the hook's pid or the
//! channel's peer settle it: a worker may use neither, or may start a Python of its own. So these
//! programs go by their names, and any other counts as the worker.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use ddpl_shared::system::procfs::{self, SignalSet};
use nix::libc::{SIGQUIT, SIGVTALRM};

use crate::job::signal::Signal;

const SHELLS: [&str; 9] = ["sh", "ash", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"];
/// `starter` is Apptainer's.
const LAUNCHERS: [&str; 9] = [
    "micromamba",
    "uv",
    "pixi",
    "time",
    "timeout",
    "apptainer",
    "singularity",
    "starter",
    "starter-suid",
];
/// The hook gets this list too, since it must not take one of them for the worker.
pub const PYTHON_LAUNCHERS: [&str; 6] = ["conda", "mamba", "poetry", "pdm", "hatch", "pipenv"];
/// They catch signals for ends of their own, while they copy files or serve a container's.
const NEVER_WORKERS: [&str; 6] =
    ["dd", "rsync", "squashfuse", "squashfuse_ll", "fuse-overlayfs", "fuse2fs"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProcessRole {
    Shell,
    Launcher,
    Program,
}

/// A wrapper, or a program with only wrappers above it.
pub struct WrappedProcess {
    pid: i32,
    /// The keeper's child that it descends from, or is.
    root: i32,
    role: ProcessRole,
    caught: SignalSet,
    ignored: SignalSet,
}

pub struct WrapperTree(Vec<WrappedProcess>);

/// Of a zombie only the short name is left, which for a script is the script's.
pub fn role(pid: i32) -> ProcessRole {
    let binary = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
    let words = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let script =
        words.split(|&byte| byte == 0).nth(1).filter(|_| name(&binary).starts_with("python"));
    let script = String::from_utf8_lossy(script.unwrap_or_default());
    let names = [name(&binary), procfs::name(pid), name(Path::new(&*script))];
    let is_among = |known: &[&str]| names.iter().any(|name| known.contains(&name.as_str()));
    if is_among(&SHELLS) || names[1].ends_with(".sh") {
        ProcessRole::Shell
    } else if is_among(&LAUNCHERS) || is_among(&PYTHON_LAUNCHERS) {
        ProcessRole::Launcher
    } else {
        ProcessRole::Program
    }
}

impl WrappedProcess {
    /// Bash with an EXIT trap, and any Go program, catch every signal and mean nothing by it.
    fn handles(&self, signal: Signal) -> bool {
        self.role != ProcessRole::Launcher
            && self.caught.contains(signal.0)
            && !self.caught.contains(SIGVTALRM)
    }

    /// A shell starts its jobs in the background with QUIT ignored.
    fn is_in_background(&self) -> bool {
        self.ignored.contains(SIGQUIT)
    }
}

impl WrapperTree {
    /// All that is below this process.
    pub fn observe() -> Self {
        let (me, mut found) = (std::process::id() as i32, Vec::<WrappedProcess>::new());
        for procfs::Stat { pid, parent, .. } in procfs::descendants(me) {
            let wrapper = found
                .iter()
                .find(|process| process.pid == parent && process.role != ProcessRole::Program);
            let Some(root) = wrapper.map(|process| process.root).or((parent == me).then_some(pid))
            else {
                continue;
            };
            if !NEVER_WORKERS.contains(&procfs::name(pid).as_str()) {
                let (caught, ignored) = (procfs::caught_signals(pid), procfs::ignored_signals(pid));
                found.push(WrappedProcess { pid, root, role: role(pid), caught, ignored });
            }
        }
        Self(found)
    }

    /// Returns who is to get the signal. A shell that traps it passes it on to its jobs in the
    /// background by itself, but cannot while it waits for one in the foreground.
    pub fn handlers(&self, signal: Signal) -> Vec<i32> {
        let of = |role| self.0.iter().filter(move |process| process.role == role);
        let programs =
            Vec::from_iter(of(ProcessRole::Program).filter(|process| process.handles(signal)));
        let is_trapped = |process: &&WrappedProcess| {
            process.handles(signal) || (programs.is_empty() && process.caught.contains(signal.0))
        };
        let shells = Vec::from_iter(of(ProcessRole::Shell).filter(is_trapped));
        let unserved =
            programs.iter().filter(|process| shells.is_empty() || !process.is_in_background());
        shells.iter().chain(unserved).map(|process| process.pid).collect()
    }

    /// The signals that have a handler.
    pub fn caught(&self) -> SignalSet {
        let handled = (1..=64).filter(|&number| !self.handlers(Signal(number)).is_empty());
        SignalSet(handled.fold(0, |set, number| set | 1 << (number - 1)))
    }

    /// Returns who may be saving after one of these signals. A channel's client may ignore all.
    fn savers(&self, signals: &[Signal]) -> impl Iterator<Item = &WrappedProcess> {
        let is_client = |process: &WrappedProcess| {
            let ignores = |signal: &Signal| process.ignored.contains(signal.0);
            process.role == ProcessRole::Program
                && [Signal::TERM, Signal::USR1, Signal::USR2].iter().all(ignores)
        };
        self.0.iter().filter(move |process| {
            is_client(process) || signals.iter().any(|&one| process.handles(one))
        })
    }

    pub fn saver_pids(&self, signals: &[Signal]) -> Vec<i32> {
        self.savers(signals).map(|process| process.pid).collect()
    }

    /// The children to wait for in place of a wrapper that has died.
    pub fn survivors(&self, signals: &[Signal]) -> BTreeSet<i32> {
        self.savers(signals).map(|process| process.root).collect()
    }
}
