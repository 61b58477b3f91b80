//! Faults that point at a node, and how an error shows one.

use std::{fmt, io};

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum NodeFault {
    Gpu,
    Storage,
    Fork,
    Leftovers,
    Check,
    Crashes,
}

const ERRNOS: [(Errno, NodeFault); 4] = [
    (Errno::EIO, NodeFault::Storage),
    (Errno::ESTALE, NodeFault::Storage),
    // Lustre's, for a client that has been evicted.
    (Errno::ESHUTDOWN, NodeFault::Storage),
    (Errno::EAGAIN, NodeFault::Fork),
];
/// As CUDA, NCCL and PyTorch put it, whose errors reach ddpl only as text.
const GPU_WORDS: [&str; 15] = [
    "fallen off the bus",
    "GPU is lost",
    "uncorrectable ECC error",
    "uncorrectable NVLink error",
    "busy or unavailable",
    "No CUDA GPUs are available",
    "CUDA unknown error",
    "CUDA driver initialization failed",
    "system not yet initialized",
    "no CUDA-capable device is detected",
    "no GPUs found",
    "unsupported display driver",
    "CUDA error: unknown error",
    "Error 999: unknown error",
    "Cuda failure 999",
];
/// Of the shells and Python. The words of `EAGAIN` alone would fit a lock or a socket too.
const FORK_WORDS: [&str; 3] =
    ["fork: Resource temporarily unavailable", "Cannot fork", "can't start new thread"];

impl NodeFault {
    pub fn of(error: &io::Error) -> Option<Self> {
        Self::of_errno(error.raw_os_error()?)
    }

    pub fn of_errno(number: i32) -> Option<Self> {
        ERRNOS.iter().find(|(errno, _)| *errno as i32 == number).map(|&(_, fault)| fault)
    }

    /// For another program's text, where nothing else tells. None is what a peer's death looks like.
    pub fn shown_by(text: &str) -> Option<Self> {
        let has_any = |words: &[&str]| words.iter().any(|word| text.contains(word));
        let has_words_of = |errno: Errno| {
            let words = io::Error::from(errno).to_string();
            text.contains(words.split(" (").next().unwrap_or(&words))
        };
        if has_any(&GPU_WORDS) {
            Some(Self::Gpu)
        } else if ERRNOS.iter().any(|&(errno, fault)| fault == Self::Storage && has_words_of(errno))
        {
            Some(Self::Storage)
        } else {
            has_any(&FORK_WORDS).then_some(Self::Fork)
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_nodes_own_faults_are_recognised() {
        use NodeFault::*;
        for (text, fault) in [
            ("OSError: [Errno 5] Input/output error: 'a.png'", Some(Storage)),
            ("BlockingIOError: [Errno 11] Resource temporarily unavailable", None),
            ("bash: fork: Resource temporarily unavailable", Some(Fork)),
            ("RuntimeError: CUDA error: no CUDA-capable device is detected", Some(Gpu)),
            ("Error 803: system has unsupported display driver / cuda driver", Some(Gpu)),
            ("torch.AcceleratorError: CUDA error: unknown error", Some(Gpu)),
            ("NCCL WARN Cuda failure 999 'unknown error'", Some(Gpu)),
            ("ValueError: unknown error function", None),
            ("RuntimeError: CUDA error: uncorrectable ECC error encountered", Some(Gpu)),
            ("RuntimeError: CUDA error: device-side assert triggered", None),
            ("torch.OutOfMemoryError: CUDA out of memory", None),
            ("RuntimeError: Connection closed by peer", None),
            ("cannot read a.png: No such file or directory (os error 2)", None),
            ("the all-reduce failed: Connection refused (os error 111)", None),
        ] {
            assert_eq!(NodeFault::shown_by(text), fault, "{text}");
        }
    }
}
