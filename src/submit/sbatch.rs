//! Calling sbatch, and telling a refusal from an answer that was lost.

use std::fmt::Display;
use std::io::ErrorKind;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use ddpl_shared::error::{Error, Result};
use ddpl_shared::system::subprocess;

use super::inherited;
use super::options::SbatchOptions;
use crate::cluster::ProcessEnv;

const SBATCH_TIMEOUT: Duration = Duration::from_secs(120);
/// What sbatch says when the controller may have had its request.
const LOST_ANSWERS: [&str; 3] = ["Socket timed out", "Zero Bytes", "(receive failure)"];

pub struct SbatchAnswer {
    pub id: String,
    /// A site with several clusters names the one that has the job.
    pub cluster: Option<String>,
}

/// Returns nothing if the options only asked for a test. They are given again on the command line,
/// where `SBATCH_*` variables cannot override them. Only bad input is sure to have queued no job.
pub fn sbatch(options: &SbatchOptions, script: &Path) -> Result<Option<SbatchAnswer>> {
    let mut sbatch = Command::new("sbatch");
    sbatch.arg("--parsable").args(options.words(str::to_owned)).arg("--").arg(script);
    for (name, value) in inherited::undone(&ProcessEnv::observe()) {
        match value {
            Some(value) => sbatch.env(name, value),
            None => sbatch.env_remove(name),
        };
    }
    let unknown = |why: &dyn Display| {
        Error::failed(format_args!("it is not known whether the job was submitted: {why}"))
            .help("look for it with squeue --me before you submit it again")
    };
    let printed = subprocess::output(sbatch, SBATCH_TIMEOUT).map_err(|why| {
        let is_unanswered = LOST_ANSWERS.iter().any(|words| why.to_string().contains(words));
        if why.kind() == ErrorKind::TimedOut || is_unanswered {
            return unknown(&why);
        }
        let help = match why.kind() {
            ErrorKind::NotFound => "run this on a login node",
            _ => "--dry-run shows the script and its options; those of ddpl run or train go after that word",
        };
        Error::input(why).help(help)
    })?;
    // A site's wrapper may print more, before or after.
    let answer = printed.lines().rev().find_map(|line| {
        let mut parts = line.trim().splitn(2, ';').map(String::from);
        let id = parts.next().filter(|id| id.parse::<u32>().is_ok())?;
        Some(SbatchAnswer { id, cluster: parts.next() })
    });
    match answer {
        None if !options.has("test-only") => Err(unknown(&"sbatch printed no job id")),
        answer => Ok(answer),
    }
}
