//! The few system calls that have no safe form.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use nix::errno::Errno;
use nix::libc;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::{Pid, setsid};

/// Starts the child in a session of its own, out of reach of the terminal's signals and of those
/// for the agent's group.
pub fn detach(command: &mut Command) {
    // SAFETY: the closure makes only a system call, which is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) };
}

/// Lets the child inherit `socket`, and returns its number.
pub fn pass_on(command: &mut Command, socket: &UnixStream) -> RawFd {
    let fd = socket.as_raw_fd();
    let prepare = move || {
        // SAFETY: F_SETFD takes an integer and touches no memory.
        Errno::result(unsafe { libc::fcntl(fd, libc::F_SETFD, 0) })?;
        Ok(())
    };
    // SAFETY: the closure makes only a system call, which is safe between fork and exec.
    unsafe { command.pre_exec(prepare) };
    fd
}

/// Starts the child on those CPUs, if there are any.
pub fn bind(command: &mut Command, cpus: &[usize]) {
    let mut set = CpuSet::new();
    if cpus.is_empty() || cpus.iter().try_for_each(|&cpu| set.set(cpu)).is_err() {
        return;
    }
    // Binding is only for speed, so a refusal is no reason not to run.
    let prepare = move || sched_setaffinity(Pid::from_raw(0), &set).or(Ok(()));
    // SAFETY: the closure makes only a system call, which is safe between fork and exec.
    unsafe { command.pre_exec(prepare) };
}

/// Takes the socket that [`pass_on`] left open, and keeps it from our own children.
pub fn adopt(fd: RawFd) -> io::Result<UnixStream> {
    // SAFETY: F_SETFD takes an integer and touches no memory. It also shows that `fd` is open.
    Errno::result(unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) })?;
    // SAFETY: the keeper calls this once, before it opens anything, so nothing else owns `fd`.
    Ok(unsafe { UnixStream::from_raw_fd(fd) })
}

/// The child starts with `blocked` blocked and `ignored` ignored, and dies with this thread.
pub fn set_signals(command: &mut Command, blocked: SigSet, ignored: SigSet) {
    let prepare = move || {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        let stops =
            [Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGTERM, Signal::SIGINT, Signal::SIGQUIT];
        for stop in stops.into_iter().chain(&ignored) {
            let handler =
                if ignored.contains(stop) { SigHandler::SigIgn } else { SigHandler::SigDfl };
            // SAFETY: neither disposition is a handler, so no code runs on a signal.
            unsafe { signal(stop, handler) }?;
        }
        Ok(blocked.thread_set_mask()?)
    };
    // SAFETY: the closure makes only system calls, which are safe between fork and exec.
    unsafe { command.pre_exec(prepare) };
}

/// A parent that ignores CHLD passes that on, and then children leave no exit status.
pub fn expect_child_statuses() {
    // SAFETY: the default disposition is no handler.
    let _ = unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) };
}

/// Signals a process, or to a group if `target` is negative. nix knows no real-time signals.
pub fn send(target: i32, signal: i32) {
    // SAFETY: it takes two integers and touches no memory.
    unsafe { libc::kill(target, signal) };
}

pub enum Reaped {
    Child(i32, ExitStatus),
    /// A signal has stopped the child, or let it go on.
    Paused(i32, bool),
    NoneYet,
    NoChildren,
}

/// Reaps `pid`, or any child for -1. nix's own loses the status of a death by a real-time signal.
pub fn reap(pid: i32) -> Reaped {
    let mut status = 0;
    // SAFETY: `status` outlives the call.
    match unsafe {
        libc::waitpid(pid, &mut status, libc::WNOHANG | libc::WUNTRACED | libc::WCONTINUED)
    } {
        0 => Reaped::NoneYet,
        pid @ 1.. if libc::WIFSTOPPED(status) => Reaped::Paused(pid, true),
        pid @ 1.. if libc::WIFCONTINUED(status) => Reaped::Paused(pid, false),
        pid @ 1.. => Reaped::Child(pid, ExitStatus::from_raw(status)),
        _ => Reaped::NoChildren,
    }
}
