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

    /// Those that make an agent stop the job.
    pub const STOPS: [Self; 5] = [Self::USR1, Self::USR2, Self::TERM, Self::INT, Self::HUP];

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
