//! Being process 1 of a container, which inherits every orphan.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, io};

use ddpl_shared::error::exit;
use ddpl_shared::system::subprocess::OWN_BINARY;
use nix::libc::SI_KERNEL;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::SignalFd;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

/// Runs this command again as a child, passes the held signals on to it, and reaps until it ends.
pub fn supervise() -> io::Result<u8> {
    let mut words = env::args_os();
    let mut command = Command::new(OWN_BINARY);
    let agent = command.arg0(words.next().unwrap_or_default()).args(words).spawn()?.id();
    let (agent, mut held) = (Pid::from_raw(agent as i32), SigSet::thread_get_mask()?);
    held.add(Signal::SIGCHLD);
    held.thread_block()?;
    let signals = SignalFd::new(&held)?;
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG))? {
            WaitStatus::Exited(pid, code) if pid == agent => return Ok(code as u8),
            WaitStatus::Signaled(pid, signal, _) if pid == agent => {
                return Ok(exit::by_signal(signal as i32));
            }
            WaitStatus::StillAlive => {
                // A terminal's Ctrl-C has reached the agent too, and a second one would kill.
                let sent = signals.read_signal()?.filter(|info| info.ssi_code != SI_KERNEL);
                let signal = sent.and_then(|info| Signal::try_from(info.ssi_signo as i32).ok());
                if let Some(signal) = signal.filter(|&signal| signal != Signal::SIGCHLD) {
                    let _ = kill(agent, signal);
                }
            }
            _ => {}
        }
    }
}
