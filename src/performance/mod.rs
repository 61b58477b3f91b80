//! Why a job is slow: what agents measure, and what the leader finds in it. All of it only informs,
//! and none of it reaches the state machines of `job`.

mod gpus;
mod input;
mod memory_trend;
pub mod monitor;
pub mod sample;
mod slow_ranks;
pub mod step_log;
#[cfg(test)]
mod tests;

use ddpl_shared::text::duration::brief;

/// No finding rests on less.
const LEAST_SECONDS: f64 = 8.0;
const LEAST_STEPS: u64 = 20;
/// How long a job that shows no steps is taken to be starting.
const START_UP_SECONDS: f64 = 600.0;

pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

pub fn step_time(seconds: f64) -> String {
    match seconds * 1e3 {
        milliseconds @ ..10.0 => format!("{milliseconds:.1}ms"),
        milliseconds @ ..1000.0 => format!("{milliseconds:.0}ms"),
        _ => brief(std::time::Duration::try_from_secs_f64(seconds).unwrap_or_default()),
    }
}

/// The lower one of two in the middle.
fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable_by(middle, f64::total_cmp).1)
}
