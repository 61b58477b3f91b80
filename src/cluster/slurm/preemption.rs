//! Asking how this Slurm treats a job that it preempts.

use serde::{Deserialize, Serialize};

use super::caller;
use super::command::{self, rows};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PreemptRules {
    /// Slurm numbers its releases by year and month.
    pub version: (u8, u8),
    pub preempt_mode: PreemptMode,
    /// One more requeue by Slurm itself would leave the job held.
    pub is_at_requeue_limit: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PreemptMode {
    Requeue,
    /// It also stands for a mode that is not known.
    Other,
}

/// `batch_flag` is 1 more than the number of requeues that count towards `MaxBatchRequeue`.
pub(super) fn ask(partition: &str, qos: &str, batch_flag: u32) -> Option<PreemptRules> {
    let config = caller::run("scontrol", &["show", "config"]).ok()?;
    let of_job = match setting(&config, "PreemptType")? {
        "preempt/qos" => ask_qos(qos),
        _ => ask_partition(partition),
    };
    rules(&config, of_job.as_deref(), batch_flag)
}

/// The controller's copy, which needs no database.
fn ask_qos(qos: &str) -> Option<String> {
    let text = caller::run("scontrol", &["show", "assoc_mgr", "flags=qos", &format!("qos={qos}")]);
    setting(&text.ok()?, "PreemptMode").map(String::from)
}

fn ask_partition(partition: &str) -> Option<String> {
    let format = command::format(&["PreemptMode"]);
    let text = caller::run("sinfo", &["--noheader", "--partition", partition, &format]).ok()?;
    rows(&text).next().map(|[mode]| mode.into())
}

fn setting<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = text.lines().filter_map(|line| line.split_once('='));
    pairs.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

fn rules(config: &str, mode_of_job: Option<&str>, batch_flag: u32) -> Option<PreemptRules> {
    let mut numbers =
        setting(config, "SLURM_VERSION")?.split('.').map(|number| number.parse().ok());
    // A QoS that sets no mode shows as OFF, and has the cluster's.
    let mode = mode_of_job.and_then(|mode| match mode {
        "OFF" => setting(config, "PreemptMode"),
        mode => Some(mode),
    });
    let is_requeue = mode.is_some_and(|mode| mode.split(',').any(|word| word == "REQUEUE"));
    let limit = setting(config, "MaxBatchRequeue").and_then(|limit| limit.parse().ok());
    Some(PreemptRules {
        version: (numbers.next()??, numbers.next()??),
        preempt_mode: if is_requeue { PreemptMode::Requeue } else { PreemptMode::Other },
        is_at_requeue_limit: batch_flag >= limit.unwrap_or(5),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jobs_own_mode_comes_before_the_clusters() {
        let config = "MaxBatchRequeue = 3\nPreemptMode   = GANG,REQUEUE\nSLURM_VERSION = 24.05.1\n";
        let mode = |of_job| rules(config, of_job, 1).unwrap().preempt_mode;
        assert_eq!([mode(Some("OFF")), mode(Some("REQUEUE"))], [PreemptMode::Requeue; 2]);
        assert_eq!([mode(Some("CANCEL")), mode(None)], [PreemptMode::Other; 2]);
        let at = |flag| {
            rules(config, None, flag).map(|rules| (rules.version, rules.is_at_requeue_limit))
        };
        assert_eq!([at(2), at(3)], [Some(((24, 5), false)), Some(((24, 5), true))]);
    }
}
