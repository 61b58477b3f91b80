//! Signals as readable events. They are blocked, so none is lost and no handler runs.

use std::io;
use std::os::fd::AsRawFd;

use ddpl_shared::system::procfs;
use mio::unix::SourceFd;
use mio::{Interest, Registry};
use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};

use crate::job::signal::Signal;
use crate::launch::poll_source::PollSource;

pub fn set_of(signals: impl IntoIterator<Item = Signal>) -> SigSet {
    signals
        .into_iter()
        .filter_map(|Signal(number)| nix::sys::signal::Signal::try_from(number).ok())
        .collect()
}

/// Keeps the signals that stop a job until the loop reads them. Call it before anything slow, and
/// before any thread starts: Slurm's warning can come in a run's first moment.
pub fn hold_stops(notice: Signal) {
    // Under nohup a hang-up is not meant for us.
    let is_nohup = procfs::ignored_signals(std::process::id() as i32).contains(Signal::HUP.0);
    let _ = set_of(Signal::stops(notice).filter(|&signal| !(signal == Signal::HUP && is_nohup)))
        .thread_block();
    super::sys::expect_child_statuses();
}

pub struct SignalReader(SignalFd);

impl SignalReader {
    /// Watches those of `signals` that are blocked.
    pub fn watch(signals: &SigSet, registry: &Registry) -> io::Result<Self> {
        let file = SignalFd::with_flags(signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        let token = PollSource::Signals.token(0);
        registry.register(&mut SourceFd(&file.as_raw_fd()), token, Interest::READABLE)?;
        Ok(Self(file))
    }

    pub fn take(&self) -> Option<Signal> {
        self.0.read_signal().ok()?.map(|info| Signal(info.ssi_signo as i32))
    }
}
