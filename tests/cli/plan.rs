//! Environments recorded on a real cluster. Their host names are parsed and never dialled.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use crate::support::{Finished, Sandbox, Start, repository};

const FULL: &str = "gpu01:0,1 gpu02:0,1";
const SPLIT: &str = "gpu01:0 gpu01:1 gpu02:0 gpu02:1";
const RENUMBERED: &str = "gpu01:0 gpu01:0 gpu02:0 gpu02:0";

/// File, label, the step's nodes, and for each task its node and the devices of its workers.
const STEPS: &[(&str, &str, &str, &str)] = &[
    ("arbitrary", "task", "gpu01,gpu03", "gpu01:0 gpu01:1 gpu03:0,1"),
    ("array", "task", "", "gpu01:0 gpu01:1 gpu02:0"),
    ("array", "batch", "", "gpu01:0 gpu01:1 gpu02:0"),
    ("cgroup-array", "task", "gpu01", "gpu01:0 gpu01:0"),
    ("cgroup-array", "batch", "gpu01", "gpu01:0 gpu01:0"),
    ("cgroup-gpu-bind-single", "task", "gpu01,gpu02", RENUMBERED),
    ("cgroup-gpus-per-task", "task", "gpu01,gpu02", RENUMBERED),
    ("cgroup-two-tasks-per-node", "task", "gpu01,gpu02", SPLIT),
    ("concurrent-steps", "step-a", "gpu01,gpu02", "gpu01:1 gpu02:1"),
    ("concurrent-steps", "step-b", "gpu01,gpu02", "gpu01:0 gpu02:0"),
    ("cyclic", "task", "gpu01,gpu02", SPLIT),
    ("gpu-bind-single", "task", "gpu01,gpu02", SPLIT),
    ("gpus-per-node", "task", "gpu01,gpu02", FULL),
    ("gpus-per-task", "task", "gpu01,gpu02", SPLIT),
    ("gpus-per-task-bind-none", "task", "gpu01,gpu02", SPLIT),
    ("gpus-total-uneven", "task", "gpu01,gpu02", "gpu01:0,1 gpu02:0"),
    ("hetjob", "default-step", "gpu01", "gpu01:0,1"),
    ("hetjob", "group1-step", "gpu02,gpu03", "gpu02:0 gpu03:0"),
    ("hetjob", "task", "gpu01,gpu02,gpu03", "gpu01:0,1 gpu02:0 gpu03:0"),
    ("no-gpus", "task", "gpu01,gpu02", "gpu01: gpu02:"),
    ("nodelist-order", "task", "gpu01,gpu03", "gpu01:0,1 gpu03:0,1"),
    ("one-task-per-node", "task", "gpu01,gpu02", FULL),
    ("plain-srun", "task", "gpu01,gpu02", FULL),
    ("requeued", "task", "gpu01,gpu02", FULL),
    ("salloc-srun", "task", "gpu01,gpu02", FULL),
    ("srun-direct", "task", "gpu01,gpu02", FULL),
    ("srun-pty", "task", "gpu01", "gpu01:0,1"),
    ("srun-pty-two-nodes", "task", "gpu01,gpu02", FULL),
    ("step-subset", "task", "gpu02", "gpu02:0,1"),
    ("step-subset-ntasks-per-node", "task", "gpu02,gpu03", "gpu02:0,1 gpu03:0,1"),
    ("two-tasks-per-node", "task", "gpu01,gpu02", SPLIT),
    ("uneven-tasks", "task", "gpu01,gpu02", "gpu01:0 gpu01:1 gpu02:0,1"),
];

struct Recorded {
    label: String,
    host: String,
    variables: Vec<(String, String)>,
}

fn recorded(file: &str) -> Vec<Recorded> {
    let text =
        fs::read_to_string(repository(&format!("tests/fixtures/slurm-env/{file}.txt"))).unwrap();
    let read = |block: &str| {
        let (label, host) = block.lines().next().unwrap().split_once(" on ").unwrap();
        let variables = block
            .lines()
            .filter_map(|line| line.split_once('='))
            .map(|(name, value)| (name.into(), value.into()));
        Recorded { label: label.into(), host: host.into(), variables: variables.collect() }
    };
    text.split("\n## ").skip(1).map(read).collect()
}

fn plan(process: &Recorded, changes: &[(&str, &str)]) -> Finished {
    let sandbox = Sandbox::new();
    let mut command = sandbox.ddpl("plan --json");
    command
        .env_remove("CUDA_VISIBLE_DEVICES")
        .envs(process.variables.clone())
        .envs(changes.iter().copied())
        .start()
        .finish()
}

fn parsed(plan: Finished) -> Value {
    serde_json::from_str(&plan.exits(0).stdout).unwrap()
}

fn joined(list: &Value) -> String {
    list.as_array().unwrap().iter().map(|item| item.as_str().unwrap()).collect::<Vec<_>>().join(",")
}

#[test]
fn every_recorded_task_finds_its_node_and_its_devices() {
    for &(file, label, nodes, expected) in STEPS {
        let tasks =
            recorded(file).into_iter().filter(|process| process.label == label).map(|process| {
                let plan = parsed(plan(&process, &[]));
                assert_eq!(plan["scheduler"], "slurm");
                assert_eq!(
                    joined(&plan["nodes"]),
                    if nodes.is_empty() { &process.host } else { nodes },
                    "{file}"
                );
                assert_eq!(
                    plan["nodes"][plan["node_rank"].as_u64().unwrap() as usize],
                    process.host,
                    "{file}"
                );
                assert_eq!(plan["master_addr"], plan["nodes"][0], "{file}");
                assert_eq!(
                    plan["local_workers"],
                    plan["devices"].as_array().unwrap().len().max(1),
                    "{file}"
                );
                format!("{}:{}", process.host, joined(&plan["devices"]))
            });
        assert_eq!(tasks.collect::<Vec<_>>().join(" "), expected, "{file}");
    }
}

#[test]
fn every_other_recorded_process_is_told_to_use_srun() {
    let mut labels = BTreeSet::new();
    for entry in fs::read_dir(repository("tests/fixtures/slurm-env")).unwrap() {
        let file = entry.unwrap().path().file_stem().unwrap().to_str().unwrap().to_owned();
        for process in recorded(&file)
            .into_iter()
            .filter(|process| !STEPS.iter().any(|step| (step.0, step.1) == (&file, &process.label)))
        {
            plan(&process, &[]).exits(2).says_once("start it with srun");
            labels.insert(process.label);
        }
    }
    assert_eq!(Vec::from_iter(labels), ["batch", "salloc", "shell"]);
}

#[test]
fn the_id_to_requeue_names_exactly_this_job() {
    for (file, expected) in [
        ("array", json!(["23_0", "23_1", "23_2"])),
        ("hetjob", json!(["26", "26", "26"])),
        ("requeued", json!(["29", "29"])),
    ] {
        let tasks = recorded(file).into_iter().filter(|process| process.label == "task");
        assert_eq!(
            tasks.map(|task| parsed(plan(&task, &[]))["requeue_id"].take()).collect::<Value>(),
            expected
        );
    }
}

#[test]
fn device_ids_are_opaque() {
    let plan =
        parsed(plan(&recorded("plain-srun")[1], &[("CUDA_VISIBLE_DEVICES", "GPU-5e1f,MIG-77aa")]));
    assert_eq!(plan["devices"], json!(["GPU-5e1f", "MIG-77aa"]));
    assert_eq!(plan["sources"]["devices"], "CUDA_VISIBLE_DEVICES");
}

#[test]
fn a_broken_variable_is_named() {
    for (name, value) in [
        ("SLURM_STEP_NODELIST", "gpu[1-99999999]"),
        ("SLURM_STEP_TASKS_PER_NODE", "1(x3)"),
        ("SLURM_LOCALID", "-1"),
        ("SLURM_RESTART_COUNT", "many"),
    ] {
        plan(&recorded("plain-srun")[1], &[(name, value)])
            .exits(2)
            .says_once(&format!("{name}={value} is not valid"));
    }
}

#[test]
fn outside_slurm_the_plan_is_this_machine() {
    let sandbox = Sandbox::new();
    let plan =
        parsed(sandbox.ddpl("plan --json").env("CUDA_VISIBLE_DEVICES", "4,5,6").start().finish());
    assert_eq!(
        (&plan["scheduler"], &plan["local_workers"], &plan["requeue_id"]),
        (&json!("local"), &json!(3), &Value::Null)
    );
    sandbox.run("plan --nproc-per-node 5").exits(0).says_once("local_workers    5\n");
}
