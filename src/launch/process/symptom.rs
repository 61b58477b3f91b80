//! What a worker's failure shows, by the best evidence that the worker has left.

use std::fs;
use std::path::{Path, PathBuf};

use ddpl_shared::error::exit::BAD_INPUT;
use ddpl_shared::error::node_fault::NodeFault;
use ddpl_shared::system::job_memory;
use serde::Deserialize;

use crate::job::agent::WorkerExit;
use crate::job::failure::{Symptom, WorkerStatus};
use crate::job::signal::Signal;
use crate::launch::output::excerpt;

/// This is how a DataLoader says that a child of its was killed.
const KILLED_CHILD_WORDS: [&str; 2] = ["signal: Killed", "exited unexpectedly"];
/// Python and dash exit with 2 after these words, though no input is bad.
const NOT_STARTED_WORDS: [&str; 2] = ["can't open file", "Cannot fork"];
/// C++ puts this before the text of an exception that aborts the program.
const UNCAUGHT: &str = "what():";

/// Collects what is known of one worker from its start on.
pub struct Evidence {
    exception_file: PathBuf,
    is_trainer: bool,
    has_gpu: bool,
    earlier_oom_kills: u64,
    /// The worker has said on the channel why it is about to fail.
    pub explanation: Option<(String, Option<NodeFault>)>,
}

/// `_exception.py` writes this when an exception ends a Python worker.
#[derive(Deserialize)]
struct Exception {
    errnos: Vec<i32>,
    text: String,
    line: String,
}

#[derive(Default)]
struct Account {
    known_fault: Option<NodeFault>,
    /// It is searched if no fault is known. CUDA, NCCL and a DataLoader give only words.
    text: String,
    telling: Option<String>,
}

impl Evidence {
    pub fn new(socket: &Path, is_trainer: bool, has_gpu: bool) -> Self {
        let exception_file = socket.with_extension("exception");
        let earlier_oom_kills = job_memory::oom_kills();
        Self { exception_file, is_trainer, has_gpu, earlier_oom_kills, explanation: None }
    }

    pub fn symptom(&self, exit: &WorkerExit) -> Symptom {
        if matches!(exit.status, WorkerStatus::NotStarted(_)) {
            return exit.symptom.clone();
        }
        let Account { known_fault, text, telling } = self.account(exit);
        let node_fault = known_fault.or_else(|| NodeFault::shown_by(&text));
        // A shell passes on the signal as 128 + N.
        let killed = [WorkerStatus::Signal(Signal::KILL), WorkerStatus::Code(128 + Signal::KILL.0)];
        let was_killed = killed.contains(&exit.status)
            || KILLED_CHILD_WORDS.iter().any(|words| text.contains(words));
        let first_line = telling.as_deref().and_then(|telling| telling.lines().next());
        Symptom {
            node_fault: node_fault.filter(|&fault| fault != NodeFault::Gpu || self.has_gpu),
            cause: first_line.map(|line| excerpt(line.as_bytes())),
            gist: gist(&telling.unwrap_or_default()),
            is_out_of_memory: was_killed
                && !exit.was_provoked
                && job_memory::oom_kills() > self.earlier_oom_kills,
        }
    }

    fn account(&self, exit: &WorkerExit) -> Account {
        if let Some((message, known_fault)) = self.explanation.clone() {
            // The trainer knows its faults, and its message may quote the user's paths.
            let text = if self.is_trainer { String::new() } else { message.clone() };
            return Account { known_fault, text, telling: Some(message) };
        }
        match exit.status {
            // It may have got over an error that it printed before it was ended.
            WorkerStatus::Code(0) => return Account::default(),
            WorkerStatus::Signal(signal) if signal != Signal::ABRT => return Account::default(),
            _ => {}
        }
        // The file is on the node's own disk, so the loop may read it.
        let record = fs::read(&self.exception_file).unwrap_or_default();
        if let Ok(Exception { errnos, text, line }) = serde_json::from_slice(&record) {
            let known_fault = errnos.into_iter().find_map(NodeFault::of_errno);
            return Account { known_fault, text, telling: Some(line) };
        }
        let lines = exit.recorded.as_ref().unwrap_or(&exit.last_stderr);
        Account::of_lines(lines, exit.status == WorkerStatus::Code(BAD_INPUT.into()))
    }
}

impl Account {
    /// A program may print an error that it gets over, so only the one that it ends with counts.
    fn of_lines(lines: &[String], says_bad_input: bool) -> Self {
        let last = |is_meant: fn(&str) -> bool| lines.iter().rfind(|line| is_meant(line));
        let of_gpu = last(|line| NodeFault::shown_by(line) == Some(NodeFault::Gpu));
        let last_words = last(|line| !line.trim().is_empty());
        let telling = last(|line| line.contains(UNCAUGHT))
            .or(of_gpu)
            .or(last(|line| line.contains("rror") || line.contains("Exception")))
            .or(last_words);
        let mut evidence = Vec::from_iter([of_gpu, telling, last_words].into_iter().flatten());
        if says_bad_input {
            evidence.retain(|line| NOT_STARTED_WORDS.iter().any(|words| line.contains(words)));
        }
        let text = evidence.into_iter().map(|line| format!("{line}\n")).collect();
        Self { known_fault: None, text, telling: telling.map(|line| line.trim().into()) }
    }
}

/// Leaves out each word that has a digit, such as a rank, an address or a host.
fn gist(error: &str) -> String {
    let words = error.split(|c: char| !c.is_alphanumeric());
    let same_anywhere = String::from_iter(words.filter(|word| !word.contains(char::is_numeric)));
    format!("{:08x}", crc32c::crc32c(same_anywhere.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_crash_has_one_gist_on_every_node() {
        let of =
            |rank, address| gist(&format!("[Rank {rank}] gpu0{rank}: bad free at 0x7f{address}"));
        assert_eq!(of(1, "ab"), of(12, "3c"));
        assert_ne!(of(1, "ab"), gist("[Rank 1] gpu01: timeout"));
    }
}
