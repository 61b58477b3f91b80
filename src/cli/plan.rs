//! `ddpl plan`

use ddpl_shared::error::Result;
use serde_json::{Value, json};

use super::options::LaunchFlags;
use crate::cluster::{Cpus, Placement, ProcessEnv, Scheduler};
use crate::job::layout::{self, TaskResources};

#[derive(clap::Args)]
pub struct PlanArgs {
    /// Print one line of JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    flags: LaunchFlags,
}

impl PlanArgs {
    pub fn show(self) -> Result<u8> {
        let (process_env, mut options) = (ProcessEnv::observe(), self.flags.with_defaults());
        let placement = options.place(Placement::derive(&process_env)?, &process_env)?;
        let layout = layout::assign_ranks(
            [(placement.host(), &likely_tasks(&placement)[..])].into_iter(),
            options.job.nproc,
        )?;
        let (assignments, visible) =
            (&layout.assignments[placement.local_task], &placement.devices.visible);
        let job = placement.job.as_ref();
        let mut sources = placement.sources.clone();
        if let Some(&source) = sources.get("devices") {
            sources.insert("visible_devices", source);
        }
        if options.endpoints.master_addr.is_some() {
            let is_kubeflow = placement.scheduler == Scheduler::Kubeflow;
            sources
                .insert("master_addr", if is_kubeflow { "MASTER_ADDR" } else { "--master-addr" });
        }
        let found = match placement.scheduler {
            Scheduler::Local => Some("127.0.0.1"),
            Scheduler::Slurm => Some(&*placement.nodes[0]),
            _ => (placement.node_rank == 0).then(|| placement.host()),
        };
        let mut plan = json!({
            "scheduler": placement.scheduler.name(),
            "requeue_id": job.map(|job| job.name()),
            "requeues": job.map(|job| job.requeues),
            "nodes": placement.nodes,
            "tasks_per_node": placement.tasks_per_node,
            "node_rank": placement.node_rank,
            "local_task": placement.local_task,
            "is_leader": placement.agent() == 0,
            "master_addr": options.endpoints.master_addr.as_deref().or(found),
            "visible_devices": visible,
            "devices": assignments.iter().filter_map(|assignment| visible.get(assignment.gpu?)).collect::<Vec<_>>(),
            "local_workers": assignments.len(),
            "local_ranks": assignments.iter().map(|assignment| assignment.local_rank).collect::<Vec<_>>(),
        });
        let text = if self.json {
            plan["sources"] = json!(sources);
            format!("{plan}\n")
        } else {
            let rows = plan.as_object().into_iter().flatten().map(|(key, value)| {
                match sources.get(key.as_str()) {
                    Some(source) => format!("{key:16} {:24} from {source}\n", plain(value)),
                    None => format!("{key:16} {}\n", plain(value)),
                }
            });
            rows.chain(placement.warnings.iter().map(|warning| format!("warning: {warning}\n")))
                .collect()
        };
        super::print(&text)
    }
}

/// The node's other tasks, on the assumption that they are like this one. At a real start each
/// reports its own devices.
fn likely_tasks(placement: &Placement) -> Vec<TaskResources> {
    let (tasks, mine, cpus) =
        (placement.tasks_per_node[placement.node_rank], &placement.devices, Cpus::observe());
    let shares =
        mine.on_node.and_then(|on_node| on_node.checked_div(mine.visible.len())).unwrap_or(1);
    let like_mine = |task: usize| {
        let mut devices = mine.clone();
        for name in &mut devices.visible {
            *name = format!("{}/{name}", task * shares / tasks);
        }
        TaskResources { devices, cpus, ..TaskResources::default() }
    };
    (0..tasks).map(like_mine).collect()
}

fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) if !items.is_empty() => {
            items.iter().map(plain).collect::<Vec<_>>().join(",")
        }
        Value::Array(_) | Value::Null => "none".into(),
        other => other.to_string(),
    }
}
