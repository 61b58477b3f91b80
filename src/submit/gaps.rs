//! `--time-min=auto`, and the gaps that it lets a job's first run take.

use ddpl_shared::error::{Error, Result};
use ddpl_shared::run_dir::RunDir;
use ddpl_shared::run_dir::events::History;

use super::options::SbatchOptions;
use crate::cluster::slurm::options::{SignalOption, minutes};
use crate::job::next_request::cautious_gap;

pub const AUTO: &str = "auto";

/// A gap is worth taking only because the job comes back.
pub fn check(options: &SbatchOptions, is_chained: bool) -> Result<()> {
    let Some(time_min) = options.value("time-min") else { return Ok(()) };
    if is_chained {
        eprintln!(
            "warning: each gap that --time-min takes uses up a job of the chain\n  help: make the chain longer"
        );
    } else if time_min == AUTO && options.has("no-requeue") {
        return Err(Error::input("--time-min=auto needs a job that can be requeued")
            .help("allow requeues, or use --chain"));
    }
    Ok(())
}

/// Replaces `auto` by what sbatch can take, and returns whether it was there. `can_save` is what the
/// command alone tells. All of `run_dirs` share the one option.
pub fn choose<'a>(
    options: &mut SbatchOptions,
    run_dirs: impl IntoIterator<Item = &'a RunDir>,
    can_save: bool,
) -> bool {
    if options.value("time-min") != Some(AUTO) {
        return false;
    }
    let signal_ahead = options.value("signal").and_then(|text| SignalOption::parse(text)?.ahead);
    let gap_of = |run_dir| {
        let history = History::read(run_dir, None).unwrap_or_default();
        let gap = history.time.shortest_gap.unwrap_or(cautious_gap(signal_ahead.unwrap_or(0)));
        (can_save || history.last_save.is_some()).then_some(gap)
    };
    let gaps: Option<Vec<u32>> = run_dirs.into_iter().map(gap_of).collect();
    let limit = options.value("time").and_then(minutes);
    match gaps.into_iter().flatten().max().filter(|&gap| Some(gap) < limit) {
        Some(gap) => options.set("time-min", gap.to_string()),
        None => options.remove("time-min"),
    }
    true
}
