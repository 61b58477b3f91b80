//! Exit codes, and errors that say what happened, where, and what to do.

pub mod node_fault;

use std::any::Any;
use std::fmt::{self, Display};
use std::io;

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use self::node_fault::NodeFault;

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

/// What ddpl does about an error follows from this alone. Its text is for people.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// Bad usage, config or data: running again would not help.
    Input,
    Failed,
    /// The weights are no longer finite. Only other settings would help.
    Diverged,
    /// Another node would do. If the job ends for it, though, it is the user who must act.
    UnusableGpu,
    /// Another node would do.
    NodeFault(NodeFault),
    /// The job has been stopped or requeued, which has decided the exit code.
    Exit(u8),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Detail {
    Note(String),
    Help(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Error {
    pub kind: ErrorKind,
    /// What happened. Lines after the first may show the place in a file.
    what: String,
    details: Vec<Detail>,
}

impl Error {
    pub fn new(kind: ErrorKind, what: impl Display) -> Self {
        Self { kind, what: what.to_string(), details: Vec::new() }
    }

    pub fn input(what: impl Display) -> Self {
        Self::new(ErrorKind::Input, what)
    }

    pub fn failed(what: impl Display) -> Self {
        Self::new(ErrorKind::Failed, what)
    }

    pub fn of_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// An I/O error or a failed fork is the node's fault, whatever was attempted.
    pub fn caused_by(self, cause: &io::Error) -> Self {
        match NodeFault::of(cause) {
            Some(fault) => self.of_kind(ErrorKind::NodeFault(fault)),
            None => self,
        }
    }

    pub fn code(&self) -> u8 {
        match self.kind {
            ErrorKind::Input | ErrorKind::UnusableGpu => exit::BAD_INPUT,
            ErrorKind::Failed | ErrorKind::Diverged | ErrorKind::NodeFault(_) => exit::FAILED,
            ErrorKind::Exit(code) => code,
        }
    }

    pub fn node_fault(&self) -> Option<NodeFault> {
        match self.kind {
            ErrorKind::UnusableGpu => Some(NodeFault::Gpu),
            ErrorKind::NodeFault(fault) => Some(fault),
            _ => None,
        }
    }

    /// What happened, in one line.
    pub fn headline(&self) -> &str {
        self.what.lines().next().unwrap_or_default()
    }

    pub fn notes(&self) -> impl Iterator<Item = &str> {
        self.details.iter().filter_map(|detail| match detail {
            Detail::Note(note) => Some(note.as_str()),
            Detail::Help(_) => None,
        })
    }

    pub fn note(mut self, note: impl Display) -> Self {
        self.details.push(Detail::Note(note.to_string()));
        self
    }

    /// Notes that show another program's lines.
    pub fn quote(self, heading: impl Display, lines: &[String]) -> Self {
        let quoted = |error: Self, line| error.note(format_args!("| {line}"));
        lines.iter().fold(self.note(format_args!("{heading}:")), quoted)
    }

    /// Advice is about the input, so none is added for a node that cannot read or fork.
    pub fn help(mut self, help: impl Display) -> Self {
        if !self.node_fault().is_some_and(NodeFault::may_pass) {
            self.details.push(Detail::Help(help.to_string()));
        }
        self
    }

    /// All of it, without the word "error".
    pub fn text(&self) -> String {
        let mut text = self.what.clone();
        for detail in &self.details {
            let detail = match detail {
                Detail::Note(note) => note,
                Detail::Help(help) => &format!("help: {help}"),
            };
            text.extend(detail.lines().flat_map(|line| ["\n  ", line]));
        }
        text
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "error: {}", self.text())
    }
}

/// Turns a foreign error into ours, behind a phrase that says what was attempted.
pub trait Context<T> {
    fn or_input(self, attempt: impl Display) -> Result<T>;
    fn or_failed(self, attempt: impl Display) -> Result<T>;
}

impl<T, E: Display + 'static> Context<T> for Result<T, E> {
    fn or_input(self, attempt: impl Display) -> Result<T> {
        self.map_err(|cause| wrap(ErrorKind::Input, attempt, &cause))
    }

    fn or_failed(self, attempt: impl Display) -> Result<T> {
        self.map_err(|cause| wrap(ErrorKind::Failed, attempt, &cause))
    }
}

fn wrap(kind: ErrorKind, attempt: impl Display, cause: &(impl Display + Any)) -> Error {
    let error = Error::new(kind, format_args!("{attempt}: {cause}"));
    let cause: &dyn Any = cause;
    match (cause.downcast_ref::<io::Error>(), cause.downcast_ref::<Errno>()) {
        (Some(cause), _) => error.caused_by(cause),
        (_, Some(&errno)) => error.caused_by(&errno.into()),
        _ => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_io_error_is_no_bad_input_and_gets_no_advice_about_that() {
        let attempt = |errno: Errno| {
            let error = Err::<(), _>(io::Error::from(errno)).or_input("cannot read a.png");
            error.unwrap_err().help("replace it").note("(on n1)")
        };
        let (broken, missing) = (attempt(Errno::EIO), attempt(Errno::ENOENT));
        assert_eq!((broken.kind, broken.code()), (ErrorKind::NodeFault(NodeFault::Storage), 1));
        assert_eq!(broken.text(), "cannot read a.png: Input/output error (os error 5)\n  (on n1)");
        assert_eq!((missing.kind, missing.code()), (ErrorKind::Input, 2));
        assert!(missing.text().ends_with("\n  help: replace it\n  (on n1)"));
    }
}
