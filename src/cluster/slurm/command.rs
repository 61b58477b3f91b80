//! Running Slurm's commands. These calls block, so the launcher runs them on threads. The commands
//! inherit its blocked signals and so survive the TERM that ends a job.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use ddpl_shared::system::subprocess;
use serde::{Deserialize, Serialize};

pub(super) const TIMEOUT: Duration = Duration::from_secs(20);
/// Options that the user has set in the environment could filter a job out, or change the format.
const OPTION_PREFIXES: [&str; 5] = ["SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_", "SCONTROL_"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SlurmError {
    /// The command is not installed, as in most containers.
    Unavailable(String),
    Failed(String),
}

impl SlurmError {
    pub fn text(&self) -> &str {
        let (Self::Unavailable(text) | Self::Failed(text)) = self;
        text
    }

    /// Slurm has forgotten the job, or `PrivateData=jobs` hides it from other users.
    pub(super) fn is_unknown_job(&self) -> bool {
        self.text().contains("Invalid job id")
    }
}

/// Returns whether a command's error is that of a controller that is down or too busy.
pub fn seems_down(error: &str) -> bool {
    let signs = ["Unable to contact", "timed out", "Zero Bytes", "standby mode", "gave no answer"];
    signs.iter().any(|sign| error.contains(sign))
}

pub(super) fn prepare(program: &Path, arguments: &[impl AsRef<OsStr>]) -> Command {
    let mut command = Command::new(program);
    command.args(arguments).env("SLURM_TIME_FORMAT", "%s");
    for (name, _) in std::env::vars_os() {
        if OPTION_PREFIXES
            .iter()
            .any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
        {
            command.env_remove(name);
        }
    }
    command
}

pub(super) fn output(command: Command) -> Result<String, SlurmError> {
    subprocess::output(command, TIMEOUT).map_err(|error| match error.kind() {
        ErrorKind::NotFound => SlurmError::Unavailable(error.to_string()),
        _ => SlurmError::Failed(error.to_string()),
    })
}

/// Has Slurm print each field whole, and end it with `|`.
pub(super) fn format(fields: &[&str]) -> String {
    format!("--Format={}:|", fields.join(":|,"))
}

/// The lines that have so many fields. A site's wrapper may print others.
pub(super) fn rows<const N: usize>(text: &str) -> impl Iterator<Item = [&str; N]> {
    text.lines().filter_map(|line| {
        let fields = line.trim_end().strip_suffix('|')?.split('|').map(str::trim);
        Vec::from_iter(fields).try_into().ok()
    })
}
