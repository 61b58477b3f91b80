//! What is wrong with the `--signal` that a job is submitted with.

use std::env;
use std::time::Duration;

use ddpl_shared::text::duration::brief;

use super::options::SbatchOptions;
use crate::cluster::slurm::options::{SignalOption, minutes};
use crate::job::signal::Signal;

const EARLY_SECONDS: u64 = 30;

pub fn warning(options: &SbatchOptions, notice: Signal) -> Option<String> {
    let option = options.value("signal").map(String::from).or(env::var("SBATCH_SIGNAL").ok())?;
    let limit = options.shortest_limit().or_else(|| minutes(&env::var("SBATCH_TIMELIMIT").ok()?));
    of(&option, limit, notice)
}

/// `limit` is in minutes.
fn of(option: &str, limit: Option<u32>, notice: Signal) -> Option<String> {
    let SignalOption { name, ahead } = SignalOption::parse(option)?;
    let signal = Signal::parse(name).ok()?;
    if signal != Signal::TERM && !signal.is_warning(notice, true) {
        return Some(format!(
            "--signal={option} will end the job, and not requeue it\n  \
             help: pass --notice-signal {name} to ddpl's command, or use USR1"
        ));
    }
    let (ahead, limit) = (u64::from(ahead?), 60 * u64::from(limit?));
    let work = limit.saturating_sub(ahead + EARLY_SECONDS);
    (2 * work < limit).then(|| {
        let [work, limit] = [work, limit].map(|seconds| brief(Duration::from_secs(seconds)));
        format!(
            "--signal={option} may stop each run so early that only {work} of its {limit} is left for work, since Slurm sends it up to {EARLY_SECONDS} s early\n  \
             help: leave it out, and ddpl stops in time by itself; or raise --time, and any --time-min"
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
            match (of(option, minutes(limit), Signal::HUP), expected) {
                (Some(found), Some(expected)) => assert!(found.contains(expected), "{found}"),
                (found, _) => assert_eq!(found.as_deref(), expected, "{option}"),
            }
        }
    }
}
