//! What to tell a user whose training has diverged.

use std::time::Duration;

use ddpl_shared::error::Error;
use ddpl_shared::text::quote;

use super::{AgentContext, background};
use crate::checkpoints;
use crate::record::submissions::Submission;

const DISK_TIMEOUT: Duration = Duration::from_secs(5);

/// The command has none of the user's arguments, since others may read the log.
pub(super) fn add_advice(
    error: Error,
    AgentContext { launch, run_dir, .. }: AgentContext,
) -> Error {
    let own = run_dir.clone();
    let look =
        move || (checkpoints::list(&own).map(|mut all| all.pop()), Submission::current_job(&own));
    let (from, is_submitted, note) = match background::within(DISK_TIMEOUT, look) {
        Some((Ok(None), _)) => {
            return error
                .note("that state was not saved, and the run directory has no earlier checkpoint")
                .help("start again with other settings, such as a lower learning rate");
        }
        Some((Ok(Some(last)), submitted)) => {
            let from = format!("{}@{}", run_dir.name(), last.step);
            (from, submitted.is_some(), format!("the last good step is {}", last.step))
        }
        _ => (run_dir.name(), false, "the newest checkpoint is good".into()),
    };
    let from = quote(&from);
    let (name, rest) = match launch.experiment.command() {
        None => ("train", "CONFIG --set optimizer.lr=RATE".into()),
        Some(words) => {
            let (program, arguments) =
                words.split_at(words.len().min(1 + usize::from(words.starts_with(&["-m"]))));
            let shown = program.iter().map(|word| quote(word));
            let shown = shown.chain(arguments.first().map(|_| "ARGUMENTS".into()));
            ("run", Vec::from_iter(shown).join(" "))
        }
    };
    let command = match is_submitted {
        true => format!("ddpl submit OPTIONS --from {from} -- {name} {rest}"),
        false => format!("ddpl {name} --from {from} {rest}"),
    };
    error.note(format_args!("that state was not saved; {note}")).help(format_args!(
        "go on from there in a new run, with other settings such as a lower learning rate:\n  {command}\n  if that diverges as soon, take an earlier step from ddpl checkpoints"
    ))
}
