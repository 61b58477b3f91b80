//! What a requeued job asks of Slurm for its next run, and how much a short run counts.

use std::time::Duration;

use ddpl_shared::run_dir::time_request::{TimeRequest, WholeRequest};
use ddpl_shared::text::duration::brief;

use crate::cluster::slurm::submitted::Submitted;

/// In minutes, for a program that can save but has not been measured. It covers a start-up and a
/// save of about a minute together.
const CAUTIOUS_GAP: u32 = 60;
/// A run lasts so many times as long as its start-up and its last save, which then cost 2% of it.
const RUN_PER_COST: u32 = 50;
/// The work may take so many times as long as its forecast, as on slower nodes.
const FORECAST_MARGIN: f64 = 1.25;
/// This is added for what follows the last step.
const ENDING_MARGIN: Duration = Duration::from_secs(10 * 60);
/// A limit is trimmed only to this share of the whole, or less.
const WORTH_TRIMMING: f64 = 0.75;

/// What a run has shown of the next.
#[derive(Clone, Copy, Default)]
pub struct Outlook {
    pub can_save: bool,
    pub shortest_gap: Option<u32>,
    /// The limit that would do for the rest of the work.
    pub enough: Option<u32>,
}

fn in_minutes(time: Duration) -> u32 {
    u32::try_from(time.as_secs().div_ceil(60)).unwrap_or(u32::MAX)
}

/// A `--signal` takes at most a quarter of it.
pub fn cautious_gap(signal_ahead: u32) -> u32 {
    CAUTIOUS_GAP.max(signal_ahead.div_ceil(15))
}

/// The lead is no cost, since the requeue gives it back, but a gap must have room for it.
pub fn shortest_gap(start_up: Duration, save: Duration, lead: Duration) -> u32 {
    in_minutes((start_up + save) * RUN_PER_COST + lead)
}

pub fn enough_for(work_seconds: f64, start_up: Duration, lead: Duration) -> Option<u32> {
    let work = Duration::try_from_secs_f64(FORECAST_MARGIN * work_seconds).ok()?;
    Some(in_minutes(work.saturating_add(start_up + lead + ENDING_MARGIN)))
}

/// `current` is what Slurm shows of a job that ddpl has not changed yet. A job with gaps that names
/// no limit is left alone, since Slurm works one out for each run.
pub fn whole_request(submitted: Submitted, current: TimeRequest) -> Option<WholeRequest> {
    let asked = if current.time_min.is_some() { submitted.limit? } else { current.limit };
    Some(WholeRequest {
        limit: current.limit.max(asked),
        time_min: current.time_min.filter(|_| !submitted.is_auto),
        is_auto: submitted.is_auto,
        signal_ahead: submitted.signal_ahead,
        may_trim: submitted.is_only_work,
        trimmed_to: None,
    })
}

/// A limit that neither a gap nor ddpl can have made is the user's or an administrator's, and stays.
pub fn following(whole: WholeRequest, current: TimeRequest) -> WholeRequest {
    let may_be_cut = current.time_min.is_some() || whole.trimmed_to.is_some();
    let limit = if may_be_cut { whole.limit.max(current.limit) } else { current.limit };
    WholeRequest { limit, trimmed_to: whole.trimmed_to.filter(|_| current.limit < limit), ..whole }
}

pub fn next_request(whole: &WholeRequest, current: TimeRequest, outlook: Outlook) -> TimeRequest {
    let is_worth = |&enough: &u32| f64::from(enough) <= WORTH_TRIMMING * f64::from(whole.limit);
    let trimmed = outlook.enough.filter(|_| whole.may_trim && outlook.can_save).filter(is_worth);
    let limit = trimmed.unwrap_or(whole.limit);
    let chosen = outlook.shortest_gap.unwrap_or(cautious_gap(whole.signal_ahead));
    let chosen = Some(chosen).filter(|_| whole.is_auto && outlook.can_save);
    let time_min = whole.time_min.max(chosen).or(current.time_min);
    TimeRequest { limit, time_min: time_min.map(|gap| gap.min(limit)) }
}

/// Runs that were shorter than the whole limit count by their share of it, so that limits on their
/// number still end a job that goes nowhere. Returns how many fewer they are for that.
pub fn excused_runs(limits: impl Iterator<Item = Duration>, whole: &WholeRequest) -> u32 {
    let missing = |limit| u64::from(whole.limit.saturating_sub(in_minutes(limit)));
    let all: u64 = limits.map(missing).sum();
    all.div_ceil(whole.limit.max(1).into()) as u32
}

pub fn describe(TimeRequest { limit, time_min }: TimeRequest) -> String {
    let span = |minutes| brief(Duration::from_secs(60) * minutes);
    let gap = time_min.filter(|&gap| gap < limit);
    let gap = gap.map(|gap| format!(", or a gap of at least {}", span(gap)));
    format!("{}{}", span(limit), gap.unwrap_or_default())
}

pub fn refusal_warning(request: TimeRequest, why: &str) -> String {
    format!("the job keeps its time limit, since ddpl cannot ask for {}: {why}", describe(request))
}
