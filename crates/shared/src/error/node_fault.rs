//! Faults that point at a node, and the words by which an error shows one.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::Error;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum NodeFault {
    Gpu,
    Storage,
    Fork,
    Leftovers,
    Check,
    Crashes,
}

/// As Rust, Python, the shells, CUDA and PyTorch put it. None is what a peer's death looks like.
const SIGNS: [(NodeFault, &[&str]); 3] = [
    (
        NodeFault::Gpu,
        &[
            "cannot open GPU",
            " in cuInit: ",
            "fallen off the bus",
            "GPU is lost",
            "uncorrectable ECC error",
            "uncorrectable NVLink error",
            "busy or unavailable",
            "No CUDA GPUs are available",
            "CUDA unknown error",
            "CUDA driver initialization failed",
            "system not yet initialized",
        ],
    ),
    (
        NodeFault::Storage,
        &[
            "(os error 5)",
            "(os error 116)",
            "Input/output error",
            "Stale file handle",
            "after transport endpoint shutdown",
        ],
    ),
    (
        NodeFault::Fork,
        &[
            "(os error 11)",
            "[Errno 11] Resource temporarily unavailable",
            "fork: Resource temporarily unavailable",
            "Cannot fork",
            "can't start new thread",
        ],
    ),
];

impl NodeFault {
    pub fn shown_by(text: &str) -> Option<Self> {
        let found = SIGNS.iter().find(|(_, signs)| signs.iter().any(|sign| text.contains(sign)));
        found.map(|&(fault, _)| fault)
    }

    /// Whether a restart on the same node is worth a try.
    pub fn may_pass(self) -> bool {
        matches!(self, Self::Storage | Self::Fork)
    }
}

impl fmt::Display for NodeFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Gpu => "a GPU has failed",
            Self::Storage => "it had an I/O error",
            Self::Fork => "it could not start a process or a thread",
            Self::Leftovers => "a process outlived SIGKILL",
            Self::Check => "it failed --node-check or --stage",
            Self::Crashes => "it was the first to fail, again and again",
        })
    }
}

/// An I/O error or a failed fork is no bad input, and advice about the input would mislead.
pub fn absolve_input(error: Error) -> Error {
    match NodeFault::shown_by(&error.text) {
        None | Some(NodeFault::Gpu) => error,
        Some(_) => Error::failed(error.text.split("\n  help: ").next().unwrap_or_default()),
    }
}

/// What an error says without its numbers, so that ranks with the same error have the same gist.
pub fn gist(lines: &[String]) -> String {
    let telling = lines.iter().rfind(|line| line.contains("rror") || line.contains("Exception"));
    telling.or(lines.last()).map(|line| line.replace(char::is_numeric, "")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_nodes_own_faults_are_recognised() {
        use NodeFault::*;
        for (text, fault) in [
            ("OSError: [Errno 5] Input/output error: 'a.png'", Some(Storage)),
            ("BlockingIOError: [Errno 11] Resource temporarily unavailable", Some(Fork)),
            ("RuntimeError: CUDA error: uncorrectable ECC error encountered", Some(Gpu)),
            ("RuntimeError: CUDA error: device-side assert triggered", None),
            ("torch.OutOfMemoryError: CUDA out of memory", None),
            ("RuntimeError: Connection closed by peer", None),
            ("cannot read a.png: No such file or directory (os error 2)", None),
            ("the all-reduce failed: Connection refused (os error 111)", None),
        ] {
            assert_eq!(NodeFault::shown_by(text), fault, "{text}");
        }
        let error = Error::input(std::io::Error::from_raw_os_error(5)).help("replace it");
        assert_eq!(absolve_input(error), Error::failed(std::io::Error::from_raw_os_error(5)));
    }
}
