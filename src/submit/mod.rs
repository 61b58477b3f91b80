//! Writing a batch script, and handing it to sbatch.

mod inherited;
pub mod options;
pub mod paths;
pub mod queueing;
pub mod sweep;
pub mod warning_signal;

use std::fmt::Display;
use std::io::ErrorKind;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use ddpl_shared::error::exit::UNFINISHED;
use ddpl_shared::error::{Error, Result};
use ddpl_shared::system::subprocess;
use ddpl_shared::text::quote;

use self::options::SbatchOptions;
use crate::cluster::ProcessEnv;

const DIRECTIVE: &str = "#SBATCH ";
const SBATCH_TIMEOUT: Duration = Duration::from_secs(120);
/// What sbatch says when the controller may have had its request.
const LOST_ANSWERS: [&str; 3] = ["Socket timed out", "Zero Bytes", "(receive failure)"];

/// For a line of `#SBATCH`, where `$` means nothing and a backslash works inside quotes too.
fn quote_directive(value: &str) -> String {
    match quote(value) == value {
        true => value.into(),
        false => format!("\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"")),
    }
}

/// Words of shell, quoted already.
pub struct JobCommand {
    pub arguments: String,
    pub run_dir: String,
}

pub enum JobCommands {
    One(JobCommand),
    /// For each element of the array.
    Sweep(Vec<JobCommand>),
}

pub struct BatchScript<'a> {
    pub directory: &'a str,
    pub setup: &'a [String],
    pub may_shrink: bool,
    pub is_chained: bool,
    pub ddpl: &'a str,
    pub commands: JobCommands,
}

/// Puts these options in place of the script's own.
pub fn with_directives(options: &SbatchOptions, body: &str) -> Result<String> {
    let directives = options.words(quote_directive);
    if let Some(broken) = directives.iter().find(|line| line.contains(['\n', '\r', '\0'])) {
        return Err(Error::input(format_args!(
            "an option of sbatch cannot have a line break: {broken:?}"
        )));
    }
    let directives =
        String::from_iter(directives.iter().map(|line| format!("{DIRECTIVE}{line}\n")));
    Ok(format!("#!/bin/bash\n# Written by ddpl submit.\n\n{directives}\n{body}"))
}

/// The options and the body of a script that was written here.
pub fn take_apart(script: &str) -> Result<(SbatchOptions, &str)> {
    let is_header = |line: &&str| line.starts_with('#') || line.trim().is_empty();
    let header = Vec::from_iter(script.split_inclusive('\n').take_while(is_header));
    let words = header.iter().filter_map(|line| shlex::split(line.strip_prefix(DIRECTIVE)?));
    let mut options = SbatchOptions::default();
    options.add_words(words.flatten())?;
    Ok((options, &script[header.concat().len()..]))
}

impl BatchScript<'_> {
    pub fn body(&self) -> String {
        let setup = String::from_iter(
            self.setup.iter().map(|line| format!("{}\n", line.replace("\r\n", "\n"))),
        );
        let setup = if setup.is_empty() { setup } else { format!("\nset -e\n{setup}set +e\n") };
        let (choice, arguments, run_dir) = match &self.commands {
            JobCommands::One(it) => (String::new(), &*it.arguments, &*it.run_dir),
            JobCommands::Sweep(points) => {
                let cases =
                    points.iter().enumerate().map(|(index, JobCommand { arguments, run_dir })| {
                        format!("{index}) run_dir={run_dir}; set -- {arguments} ;;\n")
                    });
                let choice =
                    format!("case $SLURM_ARRAY_TASK_ID in\n{}esac\n\n", String::from_iter(cases));
                (choice, "\"$@\"", "\"$run_dir\"")
            }
        };
        let (directory, ddpl) = (quote(self.directory), quote(self.ddpl));
        let on_loss = if self.may_shrink { "--no-kill" } else { "--kill-on-bad-exit" };
        let (gate, chained) = match self.is_chained {
            true => (
                format!(
                    "# Ends this job if an earlier one of its chain has finished, failed or been cancelled.\n\
                     {ddpl} internal-chain {run_dir}; status=$?; [ $status = {UNFINISHED} ] || exit $status\n\n"
                ),
                " --chained",
            ),
            false => Default::default(),
        };
        format!(
            "cd {directory} || exit\n{setup}\n{choice}{gate}\
             # Outlive Slurm's signals, so that srun can pass on ddpl's last lines.\n\
             trap : TERM USR1 USR2\n\n\
             srun {on_loss} --export=ALL ${{SLURM_CPUS_PER_TASK:+--cpus-per-task=\"$SLURM_CPUS_PER_TASK\"}} \\\n    {ddpl} {arguments} ||\n    \
             # Requeues the job if that is still due, and exits with 0 only if the work is finished.\n    \
             {ddpl} conclude $?{chained} --run-dir {run_dir} || exit\n\n\
             # Commands added here run once, when the work is finished.\n"
        )
    }
}

struct SbatchAnswer {
    pub id: String,
    /// Where there are several.
    pub cluster: Option<String>,
}

/// Returns nothing if the options only asked for a test. They are given again on the command line,
/// where `SBATCH_*` variables cannot override them. Only bad input is sure to have queued no job.
fn sbatch(options: &SbatchOptions, script: &Path) -> Result<Option<SbatchAnswer>> {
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
        let is_unanswered = LOST_ANSWERS.iter().any(|it| why.to_string().contains(it));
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
