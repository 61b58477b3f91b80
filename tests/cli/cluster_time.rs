//! The time in the queue and the GPU hours, as `ddpl status` adds them up; and `--time-min`.

use serde_json::{Value, json};

use crate::support::Sandbox;

/// 2030-01-01T00:00:00Z
const MIDNIGHT: u64 = 1_893_456_000;

/// Two runs of an hour on four GPUs, after waits of three hours and of one. Each starts up in a
/// quarter of an hour, and the second crashes a quarter after its last save.
fn write_job(sandbox: &Sandbox, name: &str, takes_gaps: bool) {
    let started = |requeues| json!({"event": "run_started", "version": "", "job": "7", "requeues": requeues, "nodes": ["n"]});
    let workers = json!({"event": "workers_started", "world_size": 1, "gpus": 4, "master_addr": "", "master_port": 1});
    let queued = |from: u64, to: u64| json!({"event": "queued", "from": MIDNIGHT + from * 3600, "to": MIDNIGHT + to * 3600, "takes_gaps": takes_gaps});
    let ended =
        |outcome| json!({"event": "run_ended", "outcome": outcome, "exit_code": 1, "steps": null});
    let saved = json!({"event": "saved", "step": 5, "seconds": 0.0});
    let events = [
        ("03:00", 1, started(0)),
        ("03:00", 1, queued(0, 3)),
        ("03:00", 1, workers.clone()),
        ("03:15", 1, json!({"event": "working", "step": 1})),
        ("04:00", 1, json!({"event": "stopping", "cause": ""})),
        ("04:00", 1, saved.clone()),
        ("04:00", 1, ended("requeued")),
        ("05:00", 2, started(1)),
        // As in a chain, Slurm counts from before the last run.
        ("05:00", 2, queued(0, 5)),
        ("05:00", 2, workers),
        ("05:15", 2, json!({"event": "working", "step": 6})),
        ("05:45", 2, saved),
        ("06:00", 2, ended("failed")),
    ];
    let lines = events.map(|(time, run, mut event)| {
        (event["time"], event["run"]) = (json!(format!("2030-01-01T{time}:00Z")), json!(run));
        format!("{event}\n")
    });
    sandbox.write(&format!("ddpl-runs/{name}/events.jsonl"), lines.concat());
}

#[test]
fn status_counts_the_waits_and_the_gpu_hours() {
    let sandbox = Sandbox::new();
    write_job(&sandbox, "fixed", false);
    write_job(&sandbox, "gaps", true);
    let status: Value =
        serde_json::from_str(&sandbox.run("status fixed --json").exits(0).stdout).unwrap();
    let figures = ["queued_seconds", "gpu_hours", "gpu_hours_kept"].map(|name| &status[name]);
    assert_eq!(figures, [4.0 * 3600.0, 8.0, 5.0]);

    let done = sandbox.run("status fixed --html page.html").says_once("--time-min=auto");
    for text in [done.stdout, sandbox.text("page.html")] {
        assert!(
            text.contains("4h 00m of waiting, 67%") && text.contains("8 GPU hours used, 5 kept")
        );
    }
    assert!(!sandbox.run("status gaps").stdout.contains("--time-min"));
    sandbox.run("status fixed gaps").says_once("16 GPU hours used, 10 kept; 8h 00m in the queue");
}

#[test]
fn before_anything_is_measured_only_a_program_that_saves_gets_gaps() {
    let sandbox = Sandbox::new();
    let time_min = |words: &str| {
        let script = sandbox.run(&format!("submit --dry-run --time-min=auto {words}")).exits(0);
        let script = script.says_once("#DDPL --time-min=auto").stdout;
        script.lines().find_map(|line| Some(line.strip_prefix("#SBATCH --time-min=")?.to_owned()))
    };
    assert_eq!(time_min("-t 20h -- train c.toml").as_deref(), Some("60"));
    assert_eq!(time_min("-t 30 -- train c.toml"), None);
    assert_eq!(time_min("-t 20h -- run true"), None);
    sandbox
        .run("submit --dry-run -t 20h --time-min=auto -- run --requeue never true")
        .exits(2)
        .says_once("can be requeued");
}
