//! What is wrong with the `--signal` that a job is submitted with.

use std::env;
use std::time::Duration;

use ddpl_shared::text::duration::brief;

use super::options::{SbatchOptions, minutes};
use crate::job::signal::Signal;

/// Slurm's, for a `--signal` with no time.
const DEFAULT_SECONDS: u64 = 60;
const EARLY_SECONDS: u64 = 30;

pub fn warning(options: &SbatchOptions, notice: Signal) -> Option<String> {
    let given = |name, variable| options.value(name).map(String::from).or(env::var(variable).ok());
    of(&given("signal", "SBATCH_SIGNAL")?, given("time", "SBATCH_TIMELIMIT").as_deref(), notice)
}

fn of(option: &str, limit: Option<&str>, notice: Signal) -> Option<String> {
    let (flags, rest) = option.rsplit_once(':').unwrap_or(("", option));
    let (name, seconds) =
        rest.split_once('@').map_or((rest, None), |(name, time)| (name, Some(time)));
    let signal = Signal::parse(name).ok().filter(|_| !flags.contains(['B', 'b']))?;
    if signal != Signal::TERM && !signal.is_warning(notice, true) {
        return Some(format!(
            "--signal={option} will end the job, and not requeue it\n  \
             help: pass --notice-signal {name} to ddpl's command, or use USR1"
        ));
    }
    let ahead =
        seconds.map_or(Some(DEFAULT_SECONDS), |time| time.parse::<u16>().ok().map(u64::from))?;
    let limit = 60 * minutes(limit?).filter(|&minutes| minutes > 0)?;
    let work = limit.saturating_sub(ahead + EARLY_SECONDS);
    (2 * work < limit).then(|| {
        let [work, limit] = [work, limit].map(|seconds| brief(Duration::from_secs(seconds)));
        format!(
            "--signal={option} may stop each run so early that only {work} of its {limit} is left for work, since Slurm sends it up to {EARLY_SECONDS} s early\n  \
             help: leave it out, and ddpl stops in time by itself; or raise --time"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_that_ends_the_job_or_takes_most_of_its_time_is_pointed_out() {
        for (option, limit, expected) in [
            ("USR2@90", "2", Some("may stop each run")),
            ("R:SIGTERM@3600", "1:30:00", Some("may stop each run")),
            ("10", "2", Some("may stop each run")),
            ("XCPU@60", "60", Some("--notice-signal XCPU")),
            ("HUP@120", "60", None),
            ("B:INT@90", "2", None),
            ("USR1@60", "10", None),
            ("USR1@60", "0", None),
        ] {
            match (of(option, Some(limit), Signal::HUP), expected) {
                (Some(found), Some(expected)) => assert!(found.contains(expected), "{found}"),
                (found, _) => assert_eq!(found.as_deref(), expected, "{option}"),
            }
        }
    }
}
