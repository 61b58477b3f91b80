//! What a running job was submitted with. Slurm overwrites the limit of one that it fits into a gap,
//! so that comes from where sbatch took it: its command line, its variable, the script or the partition.

use std::path::Path;
use std::time::Duration;
use std::{env, thread};

use serde::{Deserialize, Serialize};

use super::caller;
use super::command::{self, SlurmError, rows};
use super::controller::{ACCOUNTING_LAG_SECONDS, ask_squeue};
use super::options::{self, SignalOption, minutes};

/// The line by which a script tells its job what sbatch would refuse.
pub const AUTO_TIME_MIN: &str = "#DDPL --time-min=auto";
const NO_SUBMIT_LINE: &str = "sacct does not give sbatch's command line\n  help: put --time and --time-min in the batch script, or use ddpl submit";
const WRAPPED_SCRIPT: &str = "# This script was created by sbatch --wrap.";

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Submitted {
    /// In minutes. It is absent if nothing names one, and Slurm then works it out anew for each run.
    pub limit: Option<u32>,
    pub is_auto: bool,
    /// In seconds, by `--signal`.
    pub signal_ahead: u32,
    /// The script ends with ddpl's one step, so nothing else needs time.
    pub is_only_work: bool,
}

/// Only a job that has a `time_min` can have had its limit cut. `stored` is the script with which
/// `ddpl submit` has made the job. It gave sbatch no other option, and spares Slurm a call.
pub fn ask(
    id: &str,
    time_min: Option<u32>,
    stored: Option<String>,
) -> Result<Submitted, SlurmError> {
    let is_stored = stored.is_some();
    let script = match stored {
        Some(script) => script,
        None => caller::run("scontrol", &["write", "batch_script", id, "-"])?,
    };
    let directives = options::directives(&script);
    let with = |given: &[String]| read(&script, given, |name| env::var(name).ok());
    if time_min.is_none() && (is_stored || !is_only_work(&script)) {
        return Ok(with(&directives));
    }
    let text = ask_squeue(id, &["Partition", "Command"], &[])?;
    let [partition, command] = rows(&text).next().unwrap_or_default();
    let scripts_gap = options::last_value(&directives, &["--time-min"]).and_then(minutes);
    let submitted = if is_stored {
        with(&directives)
    } else if let Some(line) = submit_line(id) {
        with(&options_in_line(&line, command, &script))
    } else if time_min.is_none() || time_min == scripts_gap {
        with(&[])
    } else {
        // The command line had the one option, and may have had the other.
        return Err(SlurmError::Failed(NO_SUBMIT_LINE.into()));
    };
    if time_min.is_none() {
        return Ok(submitted);
    }
    // With `--time-min`, sbatch takes a limit above the partition's, but an update does not.
    let format = command::format(&["DefaultTime", "Time"]);
    let text = caller::run("sinfo", &["--noheader", "--partition", partition, &format])?;
    let [default, most] = rows(&text).next().unwrap_or_default().map(minutes);
    let limit = submitted.limit.or(default).map(|limit| limit.min(most.unwrap_or(limit)));
    Ok(Submitted { limit, ..submitted })
}

/// Only accounting keeps it.
fn submit_line(id: &str) -> Option<String> {
    let words = ["--noheader", "--parsable2", "--allocations", "--format=SubmitLine", "--jobs", id];
    for _ in 0..ACCOUNTING_LAG_SECONDS {
        match caller::run("sacct", &words).ok()? {
            line if line.trim().is_empty() => thread::sleep(Duration::from_secs(1)),
            line => return Some(line),
        }
    }
    None
}

/// The line has lost its quotes, and the script's own arguments may look like sbatch's.
fn options_in_line(line: &str, command: &str, script: &str) -> Vec<String> {
    let line = match script.split_once(WRAPPED_SCRIPT) {
        Some((_, wrapped)) => line.replacen(wrapped.trim(), "", 1),
        None => line.into(),
    };
    let script_name = command.split(' ').next().and_then(|path| Path::new(path).file_name());
    let (mut words, mut is_value) = (Vec::new(), false);
    for word in line.split_whitespace().skip(1) {
        if !is_value && !word.starts_with('-') && Path::new(word).file_name() == script_name {
            break;
        }
        is_value = ["-J", "--job-name"].contains(&word);
        words.push(word.into());
    }
    words
}

fn read(script: &str, given: &[String], variable: impl Fn(&str) -> Option<String>) -> Submitted {
    let directives = options::directives(script);
    let value = |flags: &[&str], name| {
        let in_words = |words| options::last_value(words, flags).map(String::from);
        in_words(given).or_else(|| variable(name)).or_else(|| in_words(&directives))
    };
    let signal = value(&["--signal"], "SBATCH_SIGNAL");
    Submitted {
        limit: value(&["--time", "-t"], "SBATCH_TIMELIMIT").as_deref().and_then(minutes),
        is_auto: script.lines().any(|line| line.trim_end() == AUTO_TIME_MIN),
        signal_ahead: signal.and_then(|text| SignalOption::parse(&text)?.ahead).unwrap_or(0),
        is_only_work: is_only_work(script),
    }
}

/// `ddpl conclude` follows each of ddpl's steps in the scripts that ddpl writes, and in its templates.
fn is_only_work(script: &str) -> bool {
    let lines = script.lines().map(str::trim);
    let mut commands = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    commands.any(|line| line.contains(" conclude $?") && line.ends_with("|| exit"))
        && commands.next().is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEMPLATE: &str = include_str!("../../../slurm/task-per-node.sbatch");

    #[test]
    fn the_limit_is_the_one_that_sbatch_took() {
        let wrapped = format!("#!/bin/sh\n{WRAPPED_SCRIPT}\n\nsrun -t 3 ddpl run x --time 4\n");
        for (line, script, variable, expected) in [
            ("sbatch job.sh run x --time 3", TEMPLATE, None, Some(720)),
            ("sbatch job.sh", TEMPLATE, Some("1-0"), Some(1440)),
            ("sbatch -t5 --time-min=2 ./job.sh -t 3", TEMPLATE, Some("9"), Some(5)),
            ("sbatch -J job.sh --time 7 --time=1:30:01 /a/job.sh", TEMPLATE, None, Some(91)),
            ("sbatch --wrap srun -t 3 ddpl run x --time 4 -t 7", &wrapped, None, Some(7)),
            ("sbatch --wrap srun -t 3 ddpl run x --time 4", &wrapped, None, None),
            ("sbatch job.sh", "#!/bin/sh\n#SBATCH -t 8 # -t 9\ntrue\n#SBATCH -t 6", None, Some(8)),
        ] {
            let given = options_in_line(line, "/a/job.sh run x", script);
            let variable = |name: &str| variable.filter(|_| name == "SBATCH_TIMELIMIT");
            let submitted = read(script, &given, |name| variable(name).map(String::from));
            assert_eq!(submitted.limit, expected, "{line}");
        }
    }

    #[test]
    fn a_script_that_may_do_more_than_train_is_known() {
        assert!(is_only_work(TEMPLATE));
        for script in [format!("{TEMPLATE}python evaluate.py\n"), TEMPLATE.repeat(2)] {
            assert!(!is_only_work(&script));
        }
        assert!(!is_only_work("srun ddpl run train.py\nsrun evaluate\n"));
    }
}
