//! The size and the options of a simulated job.

use std::time::Duration;

use ddpl_shared::run_dir::events::History;

use crate::cluster::Cpus;
use crate::job::layout::{Nproc, TaskResources};
use crate::job::leader::{JobInfo, LeaderSettings};
use crate::job::options::{JobOptions, RequeueMode};
use crate::job::signal::Signal;

pub struct Scenario {
    pub settings: LeaderSettings,
    /// For each agent, what it offers.
    pub tasks: Vec<TaskResources>,
    pub is_traced: bool,
}

impl Default for Scenario {
    /// Three nodes, with one task and two workers each.
    fn default() -> Self {
        let settings = LeaderSettings {
            nodes: (0..3).map(|node| format!("n{node}")).collect(),
            agent_nodes: (0..3).collect(),
            options: JobOptions {
                nproc: Nproc::Count(2),
                lead: None,
                copy_every: None,
                keep: Default::default(),
                checkpoint_every: Duration::from_secs(600),
                join_timeout: Duration::from_secs(300),
                node_timeout: Duration::from_secs(60),
                exit_timeout: Duration::from_secs(1800),
                max_restarts: 0,
                nodes: None,
                hang_timeout: Duration::from_secs(600),
                is_hang_fatal: true,
                requeue: RequeueMode::Auto,
                max_requeues: None,
                is_chained: false,
                expects_channel: true,
                finds_checkpoint: false,
                notice: Signal::USR1,
            },
            job: Some(JobInfo {
                id: "1".into(),
                requeues: 0,
                place_in_array: None,
                time: None,
                is_login: false,
            }),
            allow_changes: false,
            history: History::default(),
        };

        let task = TaskResources { cpus: Cpus { count: 8, set: 0 }, ..TaskResources::default() };
        Self { settings, tasks: vec![task; 3], is_traced: false }
    }
}
