//! The environment that srun would give several agents on loopback, with no controller.

use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use sha2::{Digest, Sha256};

pub struct Step {
    pub job: u32,
    nodes: usize,
}

impl Step {
    pub fn new(nodes: usize) -> Self {
        static JOBS: AtomicU32 = AtomicU32::new(0);
        Self { job: std::process::id() * 1000 + JOBS.fetch_add(1, Ordering::Relaxed), nodes }
    }

    /// The task on one of the nodes, each with two GPUs.
    pub fn task(&self, mut command: Command, node: usize) -> Command {
        command.envs([
            ("SLURM_JOB_ID", self.job.to_string()),
            ("SLURM_NODEID", node.to_string()),
            ("SLURM_STEP_ID", "0".into()),
            ("SLURM_STEP_NODELIST", format!("127.0.0.[1-{}]", self.nodes)),
            ("SLURM_STEP_TASKS_PER_NODE", format!("1(x{})", self.nodes)),
            ("SLURM_LOCALID", "0".into()),
            ("CUDA_VISIBLE_DEVICES", "0,1".into()),
        ]);
        command
    }

    /// The one task of that step, after so many requeues.
    pub fn again(&self, command: Command, step: u32, requeues: u32) -> Command {
        let mut task = self.task(command, 0);
        task.env("SLURM_STEP_ID", step.to_string()).env("CUDA_VISIBLE_DEVICES", "");
        task.env("SLURM_RESTART_COUNT", requeues.to_string());
        task
    }

    pub fn port(&self, index: usize) -> u16 {
        let identity = Sha256::digest(format!(r#"["",{},0,0]"#, self.job));
        20_000 + u16::from_le_bytes([identity[2 * index], identity[2 * index + 1]]) % 10_000
    }
}
