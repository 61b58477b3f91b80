//! What a job asks of Slurm for its time, as the events record it. Limits are in minutes, as Slurm's are.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A job's `--time` and `--time-min` as they stand.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TimeRequest {
    pub limit: u32,
    pub time_min: Option<u32>,
}

/// What each of a job's runs starts from. Slurm forgets it when it fits a run into a gap.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WholeRequest {
    pub limit: u32,
    /// It is the user's, unless a gap has proved too short.
    pub time_min: Option<u32>,
    /// By `--time-min=auto`.
    pub is_auto: bool,
    /// How many seconds before the limit sbatch's `--signal` comes.
    pub signal_ahead: u32,
    /// The forecast covers all of the job's work, and has not been short.
    pub may_trim: bool,
    /// The last limit that ddpl has asked for by a forecast.
    pub trimmed_to: Option<u32>,
}

/// What earlier runs mean for the next request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TimeHistory {
    pub whole: Option<WholeRequest>,
    /// There is one for each of this job's runs, the newest last.
    pub limits: Vec<Option<Duration>>,
    pub was_refused: bool,
    /// It is the latest that any job has measured.
    pub shortest_gap: Option<u32>,
}
