//! Exit codes, and errors that say what happened, where, and what to do.

pub mod node_fault;

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

pub mod exit {
    pub const FINISHED: u8 = 0;
    pub const FAILED: u8 = 1;
    /// Bad usage, config or data: running again would not help.
    pub const BAD_INPUT: u8 = 2;
    /// Stopped unfinished, and wants to run again.
    pub const UNFINISHED: u8 = 75;

    pub fn by_signal(signal: i32) -> u8 {
        128 | signal as u8
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Error {
    pub code: u8,
    /// What happened on the first line; notes and help below it.
    pub text: String,
}

impl Error {
    pub fn input(what: impl Display) -> Self {
        Self { code: exit::BAD_INPUT, text: what.to_string() }
    }

    pub fn failed(what: impl Display) -> Self {
        Self { code: exit::FAILED, text: what.to_string() }
    }

    /// What happened, without the notes.
    pub fn headline(&self) -> &str {
        self.text.lines().next().unwrap_or_default()
    }

    pub fn note(mut self, note: impl Display) -> Self {
        for line in note.to_string().lines() {
            self.text.push_str("\n  ");
            self.text.push_str(line);
        }
        self
    }

    /// Notes that show another program's lines.
    pub fn quote(self, heading: impl Display, lines: &[String]) -> Self {
        let quoted = |error: Self, line| error.note(format_args!("| {line}"));
        lines.iter().fold(self.note(format_args!("{heading}:")), quoted)
    }

    pub fn help(self, help: impl Display) -> Self {
        self.note(format_args!("help: {help}"))
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "error: {}", self.text)
    }
}

/// Turns a foreign error into ours, behind a phrase that says what was attempted.
pub trait Context<T> {
    fn or_input(self, attempt: impl Display) -> Result<T>;
    fn or_failed(self, attempt: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn or_input(self, attempt: impl Display) -> Result<T> {
        self.map_err(|cause| Error::input(format_args!("{attempt}: {cause}")))
    }

    fn or_failed(self, attempt: impl Display) -> Result<T> {
        self.map_err(|cause| Error::failed(format_args!("{attempt}: {cause}")))
    }
}
