//! Signals by number, real-time ones included.

use std::fmt;

use nix::libc;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Signal(pub i32);

impl Signal {
    pub const ABRT: Self = Self(libc::SIGABRT);
    pub const CHLD: Self = Self(libc::SIGCHLD);
    pub const CONT: Self = Self(libc::SIGCONT);
    pub const HUP: Self = Self(libc::SIGHUP);
    pub const INT: Self = Self(libc::SIGINT);
    pub const KILL: Self = Self(libc::SIGKILL);
    pub const PIPE: Self = Self(libc::SIGPIPE);
    pub const TERM: Self = Self(libc::SIGTERM);
    pub const USR1: Self = Self(libc::SIGUSR1);
    pub const USR2: Self = Self(libc::SIGUSR2);

    /// These stop any job.
    const STOPS: [Self; 5] = [Self::USR1, Self::USR2, Self::TERM, Self::INT, Self::HUP];

    /// These come in the ordinary life of a process, or from its own faults.
    const NEVER_STOPS: [i32; 9] = [
        libc::SIGCHLD,
        libc::SIGCONT,
        libc::SIGPIPE,
        libc::SIGWINCH,
        libc::SIGTSTP,
        libc::SIGTTIN,
        libc::SIGTTOU,
        libc::SIGSEGV,
        libc::SIGBUS,
    ];

    /// All that stop a job with this notice, since a site may warn with a signal of its own.
    pub fn stops(notice: Self) -> impl Iterator<Item = Self> + Clone {
        Self::STOPS.into_iter().chain((!Self::NEVER_STOPS.contains(&notice.0)).then_some(notice))
    }

    /// Whether it asks for a save and a requeue. Only a batch job has no terminal to send INT or
    /// HUP, and only Slurm can say what a TERM means.
    pub fn is_warning(self, notice: Self, is_batch_job: bool) -> bool {
        match self {
            Self::USR1 | Self::USR2 => true,
            Self::TERM => false,
            Self::INT | Self::HUP => self == notice && is_batch_job,
            _ => self == notice,
        }
    }

    /// Reads `USR1`, `sigusr1` or `10`, for a signal that a process can catch.
    pub fn parse(text: &str) -> Result<Self, String> {
        let name = format!("SIG{}", text.to_uppercase().trim_start_matches("SIG"));
        let known =
            text.parse::<i32>().map_or_else(|_| name.parse(), nix::sys::signal::Signal::try_from);
        match known.map(|signal| signal as i32) {
            Ok(libc::SIGKILL | libc::SIGSTOP) => Err(format!("no process can catch {text}")),
            Ok(number) => Ok(Self(number)),
            Err(_) => Err(format!("`{text}` is not a signal; try USR1, USR2 or TERM")),
        }
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match nix::sys::signal::Signal::try_from(self.0) {
            Ok(known) => f.write_str(known.as_str()),
            Err(_) => write!(f, "signal {}", self.0),
        }
    }
}
