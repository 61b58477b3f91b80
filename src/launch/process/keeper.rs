//! A small process between the agent and one worker.
//!
//! A parent-death signal does not reach grandchildren, and an agent that gets SIGKILL can do
//! nothing. The keeper sees the agent's socket close, and kills the worker's whole tree.

use std::collections::BTreeSet;
use std::ffi::{CStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use ddpl_shared::channel;
use ddpl_shared::system::procfs::{self, SignalSet};
use mio::net::UnixStream;
use mio::{Events, Poll};
use serde::{Deserialize, Serialize};

use super::environment::ERROR_FILE;
use super::program::ProgramKind;
use super::signals::{self, SignalReader};
use super::spare_readers::SpareReaders;
use super::sys::{self, Reaped};
use super::wrappers::{self, ProcessRole, WrapperTree};
use super::{inspect, tree};
use crate::job::agent::{Observation, WorkerCommand, WorkerExit};
use crate::job::failure::WorkerStatus;
use crate::job::signal::Signal;
use crate::launch::background;
use crate::launch::json_socket::{Incoming, JsonSocket};
use crate::launch::output::{LAST_LINES, excerpt, is_stack_frame};
use crate::launch::poll_source::PollSource;

const MAX_ERROR_FILE_BYTES: u64 = 1 << 20;
/// That file is on the shared disk, and the report of the exit must not wait for it.
const ERROR_FILE_TIMEOUT: Duration = Duration::from_secs(5);
/// Without "ddpl" in it, so that `pkill -9 ddpl` leaves the keeper to clean up.
pub(super) const NAME: &CStr = c"worker-keeper";
const KILL_TIMEOUT: Duration = Duration::from_secs(60);
/// Slurm may signal the worker first, and its handler may exit with 0 before the keeper's turn.
const OWN_SIGNAL_TIMEOUT: Duration = Duration::from_millis(500);

/// A keeper sends these to its agent. The socket closes when the last descendant is gone.
#[derive(Serialize, Deserialize)]
pub(super) enum KeeperReport {
    /// It holds the keeper's own pid.
    Started(i32),
    Observed(Observation),
    Exited(WorkerExit),
    /// A keeper whose exit has to wait for the disk sends this in place of that close.
    Done,
}

struct Keeper {
    agent: JsonSocket<UnixStream>,
    signals: SignalReader,
    /// It is cleared when the worker is reaped, after which its number may be another process's.
    worker: Option<i32>,
    /// Its name when it was last seen to be a wrapper, and what is behind it if it still is.
    wrapper_name: Option<String>,
    wrapped: Option<WrapperTree>,
    /// Its first process has died, and left this one to save, and perhaps those too.
    is_survivor: bool,
    survivors: BTreeSet<i32>,
    spare_readers: SpareReaders,
    /// Its handlers when last seen. They can be read until it is reaped.
    caught: SignalSet,
    was_provoked: bool,
    /// A thread that reads the error file has not come back.
    is_held_by_disk: bool,
    notice: Signal,
    /// The worker has had these, from its agent or directly.
    signalled_with: Vec<Signal>,
}

/// A warm Python has started the worker already, and gives its pid as `forked`.
pub fn keep(
    socket: i32,
    kind: ProgramKind,
    forked: Option<i32>,
    command: &[OsString],
) -> io::Result<()> {
    let socket = sys::adopt(socket)?;
    socket.set_nonblocking(true)?;
    nix::sys::prctl::set_child_subreaper(true)?;
    let _ = nix::sys::prctl::set_name(NAME);
    let mut poll = Poll::new()?;
    let notice =
        std::env::var(channel::env::NOTICE_SIGNAL).ok().and_then(|number| number.parse().ok());
    let notice = notice.map_or(Signal::USR1, Signal);
    let watched = signals::set_of(Signal::stops(notice).chain([Signal::CHLD]));
    watched.thread_block()?;
    let signals = SignalReader::watch(&watched, poll.registry())?;
    let token = PollSource::Parent.token(0);
    let agent = JsonSocket::new(UnixStream::from_std(socket), poll.registry(), token)?;
    let mut keeper = Keeper {
        agent,
        signals,
        worker: None,
        wrapper_name: None,
        wrapped: None,
        is_survivor: false,
        survivors: BTreeSet::new(),
        spare_readers: SpareReaders::default(),
        caught: SignalSet::default(),
        was_provoked: false,
        is_held_by_disk: false,
        notice,
        signalled_with: Vec::new(),
    };
    keeper.agent.send(&KeeperReport::Started(std::process::id() as i32));
    match forked.map_or_else(|| spawn(kind, notice, command), Ok) {
        Ok(pid) => keeper.worker = Some(pid),
        Err(why) => {
            let program = format!("`{}`", command.first().unwrap_or(&OsString::new()).display());
            keeper.agent.send(&KeeperReport::Exited(WorkerExit::not_started(program, &why)))
        }
    }
    watch(&mut keeper, &mut poll);
    if keeper.is_held_by_disk {
        keeper.agent.send(&KeeperReport::Done);
    }
    Ok(())
}

/// Returns when no descendant is left.
fn watch(keeper: &mut Keeper, poll: &mut Poll) {
    let mut events = Events::with_capacity(4);
    loop {
        keeper.observe();
        keeper.read_signals();
        if !keeper.serve() {
            keeper.provoke();
            tree::kill_children(|_| true, KILL_TIMEOUT, |reaped| keeper.note(&reaped));
            return;
        }
        loop {
            match sys::reap(-1) {
                Reaped::NoChildren => return,
                Reaped::NoneYet => break,
                reaped => keeper.note(&reaped),
            }
        }
        // Only the agent or the worker can end this wait, and the agent has the deadlines.
        let _ = poll.poll(&mut events, None);
    }
}

fn spawn(kind: ProgramKind, notice: Signal, command: &[OsString]) -> io::Result<i32> {
    let (program, arguments) = command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(program);
    command.args(arguments).process_group(0);
    let (blocked, ignored) = kind.muted_signals(notice);
    sys::set_signals(&mut command, signals::set_of(blocked), signals::set_of(ignored));
    command.spawn().map(|child| child.id() as i32)
}

impl Keeper {
    fn tell(&mut self, observation: Observation) {
        self.agent.send(&KeeperReport::Observed(observation));
    }

    fn observe(&mut self) {
        let wrapper = self.worker.filter(|&pid| {
            // Asked last, since one that begins to exit meanwhile has no role either.
            let is_zombie = || procfs::stat(pid).is_none_or(|stat| stat.is_exiting);
            wrappers::role(pid) != ProcessRole::Program
                || (is_zombie() && self.wrapper_name == Some(procfs::name(pid)))
        });
        (self.wrapper_name, self.wrapped) =
            wrapper.map(|pid| (procfs::name(pid), WrapperTree::observe())).unzip();
        let own = || self.worker.map(procfs::caught_signals).unwrap_or_default();
        self.caught = self.wrapped.as_ref().map_or_else(own, WrapperTree::caught);
    }

    fn remember(&mut self, signal: Signal) {
        if !self.signalled_with.contains(&signal) {
            self.signalled_with.push(signal);
            self.spare_the_output();
        }
    }

    fn spare_the_output(&mut self) {
        let behind = self.wrapped.iter().flat_map(|tree| tree.saver_pids(&self.signalled_with));
        let savers = behind.chain(self.worker.filter(|_| self.is_survivor));
        for pid in savers {
            self.spare_readers.stand_by(pid);
        }
    }

    /// What reaches the keeper was sent to all descendants, and so to the worker too.
    fn read_signals(&mut self) {
        while let Some(signal) = self.signals.take() {
            if signal != Signal::CHLD {
                self.remember(signal);
                let is_caught = self.caught.contains(signal.0);
                self.tell(Observation::SignalledDirectly { signal, is_caught });
            }
        }
    }

    /// A worker that is dying already has failed by itself, whatever ddpl now sends it.
    fn provoke(&mut self) {
        self.was_provoked |=
            self.worker.and_then(procfs::stat).is_some_and(|stat| !stat.is_exiting);
    }

    /// Returns whether the agent is still there. It closes the socket to say "kill everything".
    fn serve(&mut self) -> bool {
        while let Some(incoming) = self.agent.receive() {
            let Incoming::Message(command) = incoming else { return false };
            if let WorkerCommand::Signal(signal) | WorkerCommand::SignalGroup(signal) = command {
                self.remember(signal);
            }
            match (command, self.worker) {
                (WorkerCommand::Signal(signal), Some(pid)) => {
                    let handlers = self.wrapped.as_ref().map(|tree| tree.handlers(signal));
                    let targets = handlers.filter(|pids| !pids.is_empty()).unwrap_or(vec![pid]);
                    for target in targets {
                        sys::send(target, signal.0);
                    }
                }
                (WorkerCommand::SignalGroup(signal), Some(pid)) if !self.is_survivor => {
                    self.provoke();
                    sys::send(-pid, signal.0);
                }
                (WorkerCommand::SignalGroup(signal), _) => {
                    self.provoke();
                    // The group's number may be another's by now, but its orphans are ours.
                    for orphan in procfs::descendants(std::process::id() as i32) {
                        sys::send(orphan.pid, signal.0);
                    }
                }
                (WorkerCommand::Probe, Some(_)) => self.tell(Observation::Catches(self.caught)),
                (WorkerCommand::Inspect, _) => {
                    let socket = std::env::var_os(channel::env::SOCKET).unwrap_or_default();
                    let (state, stack) = inspect::inspect(socket.as_ref());
                    self.tell(Observation::Snapshot(state, stack));
                }
                _ => {}
            }
        }
        true
    }

    fn note(&mut self, reaped: &Reaped) {
        match *reaped {
            Reaped::Paused(pid, is_paused) if self.worker == Some(pid) => {
                self.tell(Observation::Paused(is_paused))
            }
            Reaped::Child(pid, status) if self.worker == Some(pid) => self.worker_exited(status),
            Reaped::Child(pid, _) => _ = self.survivors.remove(&pid),
            _ => {}
        }
    }

    fn worker_exited(&mut self, status: ExitStatus) {
        if let Some(pid) = self.worker.take() {
            self.survivors.remove(&pid);
        }
        let by_slurm = [Signal::USR1, Signal::USR2, Signal::TERM, self.notice];
        let left = self.wrapped.take().map(|_| WrapperTree::observe());
        let survivors =
            |signals: &[Signal]| left.iter().flat_map(|tree| tree.survivors(signals)).collect();
        let may_have_saved =
            status.success() && by_slurm.iter().any(|signal| self.caught.contains(signal.0));
        // Whether this exit belongs to a stop depends on a signal that may still be on its way.
        if may_have_saved || !BTreeSet::is_empty(&survivors(&by_slurm)) {
            self.await_own_signal();
        }
        if !self.signalled_with.is_empty() {
            self.survivors.append(&mut survivors(&self.signalled_with));
        }
        // The stop has killed a wrapper. To report that now would cut short the save behind it.
        if let Some(child) = self.survivors.pop_last() {
            (self.worker, self.is_survivor) = (Some(child), true);
            self.observe();
            return self.spare_the_output();
        }
        let Self { caught, was_provoked, is_survivor, .. } = *self;
        let mut exit = WorkerExit { caught, was_provoked, is_survivor, ..describe(status).into() };
        exit.is_wrapper = left.is_some();
        if !status.success() && !was_provoked {
            let read = background::within(ERROR_FILE_TIMEOUT, recorded_error);
            self.is_held_by_disk = read.is_none();
            exit.recorded = read.flatten();
        }
        self.agent.send(&KeeperReport::Exited(exit));
    }

    fn await_own_signal(&mut self) {
        let start = Instant::now();
        while self.signalled_with.is_empty() && start.elapsed() < OWN_SIGNAL_TIMEOUT {
            std::thread::sleep(Duration::from_millis(5));
            self.read_signals();
        }
    }
}

/// The end of the traceback that PyTorch's `@record` has left.
fn recorded_error() -> Option<Vec<String>> {
    let file = File::open(std::env::var_os(ERROR_FILE)?).ok()?.take(MAX_ERROR_FILE_BYTES);
    let record: serde_json::Value = serde_json::from_reader(io::BufReader::new(file)).ok()?;
    let message = &record["message"];
    let texts = [&message["extraInfo"]["py_callstack"], &message["message"], message];
    let lines = texts.into_iter().find_map(|text| text.as_str())?.trim_end().lines();
    let lines = Vec::from_iter(lines.filter(|line| !is_stack_frame(line.as_bytes())));
    let last = &lines[lines.len().saturating_sub(LAST_LINES)..];
    Some(last.iter().map(|line| excerpt(line.as_bytes())).collect())
}

fn describe(status: ExitStatus) -> WorkerStatus {
    let by_signal = status.signal().map(|signal| WorkerStatus::Signal(Signal(signal)));
    status.code().map(WorkerStatus::Code).or(by_signal).unwrap_or(WorkerStatus::Unknown)
}
