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
use crate::cluster::slurm::controller::seems_down;

const SBATCH_TIMEOUT: Duration = Duration::from_secs(120);
const TEST_TIMEOUT: Duration = Duration::from_secs(15);
/// What sbatch says when the controller may have had its request.
const LOST_ANSWERS: [&str; 3] = ["Socket timed out", "Zero Bytes", "(receive failure)"];

pub struct SbatchAnswer {
    pub id: String,
    /// A site with several clusters names the one that has the job.
    pub cluster: Option<String>,
}

/// The options are given again on the command line, where `SBATCH_*` variables cannot override them.
fn command(options: &SbatchOptions) -> Command {
    let mut sbatch = Command::new("sbatch");
    sbatch.arg("--parsable").args(options.words(str::to_owned));
    for (name, value) in inherited::undone(&ProcessEnv::observe()) {
        match value {
            Some(value) => sbatch.env(name, value),
            None => sbatch.env_remove(name),
        };
    }
    sbatch
}

/// Submits nothing. It gives no answer if Slurm does not.
pub fn would_run(options: &SbatchOptions) -> Option<bool> {
    let mut options = options.clone();
    // Slurm would answer only that the job has to wait.
    for name in ["hold", "dependency", "begin"] {
        options.remove(name);
    }
    let mut sbatch = command(&options);
    sbatch.args(["--test-only", "--wrap=true"]);
    match subprocess::output(sbatch, TEST_TIMEOUT) {
        Ok(_) => Some(true),
        Err(why) if why.kind() != ErrorKind::Other || seems_down(&why.to_string()) => None,
        Err(_) => Some(false),
    }
}

/// A site's wrapper may leave out `--parsable`, and print more before or after.
fn answer_in(line: &str) -> Option<SbatchAnswer> {
    let (id, cluster) = match line.split_once("Submitted batch job ") {
        Some((_, rest)) => {
            let id = rest.split(|c: char| !c.is_ascii_digit()).next()?;
            let after = &rest[id.len()..];
            (id, after.strip_prefix(" on cluster ").or(after.strip_prefix(';')))
        }
        None => line.split_once(';').map_or((line, None), |(id, cluster)| (id, Some(cluster))),
    };
    id.parse::<u32>().ok()?;
    Some(SbatchAnswer { id: id.into(), cluster: cluster.map(String::from) })
}

/// Returns nothing if the options only asked for a test. Only bad input is sure to have queued no job.
pub fn sbatch(options: &SbatchOptions, script: &Path) -> Result<Option<SbatchAnswer>> {
    let mut sbatch = command(options);
    sbatch.arg("--").arg(script);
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
    match printed.lines().rev().find_map(|line| answer_in(line.trim())) {
        None if !options.has("test-only") => Err(unknown(&"sbatch printed no job id")),
        answer => Ok(answer),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_read_with_or_without_parsable() {
        for (line, expected) in [
            ("12", Some(("12", None))),
            ("12;west", Some(("12", Some("west")))),
            ("Submitted batch job 12", Some(("12", None))),
            ("sbatch: Submitted batch job 12.", Some(("12", None))),
            ("Submitted batch job 12 on cluster west", Some(("12", Some("west")))),
            ("Submitted batch job", None),
            ("12 hours are left in your budget", None),
        ] {
            let answer = answer_in(line);
            let read = answer.as_ref().map(|answer| (&*answer.id, answer.cluster.as_deref()));
            assert_eq!(read, expected, "{line}");
        }
    }
}
