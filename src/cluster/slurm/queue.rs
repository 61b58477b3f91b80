//! All of the user's jobs, from one call of `squeue`, and how many may join them.

use std::collections::HashMap;

use super::caller;
use super::command::{self, rows};
use super::controller::{self, OtherJob, QueueState};

const FIELDS: [&str; 7] =
    ["JobID", "ArrayJobID", "ArrayTaskID", "State", "Reason", "StartTime", "EligibleTime"];

/// A job is listed under each id that it goes by. The list is absent if Slurm does not answer.
pub struct Queue(Option<HashMap<String, (QueueState, Option<u64>)>>);

impl Queue {
    pub fn ask() -> Self {
        let words =
            ["--noheader", "--me", "--all", "--states=all", "--array", &command::format(&FIELDS)];
        Self(caller::run("squeue", &words).ok().map(|text| parse(&text)))
    }

    pub fn state(&self, job: OtherJob) -> Option<QueueState> {
        if job.cluster.is_some() {
            return controller::queued(job);
        }
        let listed = self.0.as_ref()?.get(job.id).map(|(state, _)| state.clone());
        listed.or(job.is_this_users.then_some(QueueState::Over))
    }

    /// Returns a Unix time.
    pub fn expected_start(&self, id: &str) -> Option<u64> {
        self.0.as_ref()?.get(id)?.1
    }
}

/// How many elements an array may have.
pub fn array_limit() -> Option<usize> {
    let config = caller::run("scontrol", &["show", "config"]).ok()?;
    let after = |key: &str| {
        let rest = config.split_once(key)?.1.trim_start_matches([' ', '=']);
        rest.split(|c: char| !c.is_ascii_digit()).next()?.parse::<usize>().ok()
    };
    [after("MaxArraySize"), after("max_array_tasks")].into_iter().flatten().min()
}

fn parse(text: &str) -> HashMap<String, (QueueState, Option<u64>)> {
    let mut jobs = HashMap::<String, (QueueState, _)>::new();
    for [id, array, index, state, reason, start, eligible] in rows(text) {
        let start = start.parse().ok().filter(|_| state == "PENDING");
        let state = controller::state_in_queue(state, reason, eligible);
        for name in [id.into(), array.into(), format!("{array}_{index}")] {
            // An array is over when all of its elements are.
            if jobs.get(&name).is_none_or(|(known, _)| known.is_over()) {
                jobs.insert(name, (state.clone(), start));
            }
        }
    }
    jobs
}
