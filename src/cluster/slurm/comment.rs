//! A word in a job's comment, for an ending that could not be written to the run directory.

use super::caller;
use super::command::SlurmError;
use super::controller::ask_squeue;

#[derive(Clone, Copy)]
pub enum EndingNote {
    /// It goes on the next job of a chain.
    Finished,
    /// It goes on the job itself, for its batch script, with the job's count of requeues.
    Failed(u32),
}

impl EndingNote {
    fn word(self) -> String {
        match self {
            Self::Finished => "ddpl:finished".into(),
            Self::Failed(requeues) => format!("ddpl:failed:{requeues}"),
        }
    }

    /// The user's own comment stays in front of it.
    pub fn leave_on(self, id: &str) -> Result<(), SlurmError> {
        let comment = format!("{} {}", read(id)?, self.word());
        let changes = [format!("JobId={id}"), format!("Comment={}", comment.trim_start())];
        caller::run("scontrol", &["update", &changes[0], &changes[1]]).map(drop)
    }

    pub fn is_on(self, id: &str) -> bool {
        read(id).is_ok_and(|comment| comment.split_whitespace().any(|word| word == self.word()))
    }
}

fn read(id: &str) -> Result<String, SlurmError> {
    let text = ask_squeue(id, &["Comment"], &[])?;
    let comment = text.lines().find_map(|line| line.strip_suffix('|'));
    Ok(comment.filter(|&comment| comment != "(null)").unwrap_or_default().into())
}
