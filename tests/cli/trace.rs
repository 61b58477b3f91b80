//! The traces of `DDPL_LOG=debug`. `TRACES=DIR cargo test replays` also replays those of a bug
//! report.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use ddpl::job::Machine;
use ddpl::job::agent::Agent;
use ddpl::job::leader::Leader;
use ddpl::job::trace::{FORMAT, HIDDEN, Traced};
use nix::sys::signal::Signal;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::channel::Worker;
use crate::step::Step;
use crate::support::{ENDLESS, Sandbox, Start, signal, wait_for};

/// The numbers of hidden texts differ from one recording to the next.
fn without_hidden_numbers(line: &str) -> String {
    let mut parts = line.split(HIDDEN);
    let start = parts.next().unwrap().to_string();
    parts.fold(start, |line, part| line + HIDDEN + &part[8..])
}

/// Gives a new machine the same inputs at the same times. Fails at the first other decision.
/// Hidden texts lose their length, so the limit on what workers `put` is not reached again.
fn replay<M>(trace: &str) -> Result<(), String>
where
    M: Machine<Settings: DeserializeOwned, Input: DeserializeOwned>,
{
    let mut lines = trace.lines().map(|text| (text, serde_json::from_str::<Value>(text).unwrap()));
    let (start, (_, mut header)) = (Instant::now(), lines.next().unwrap());
    assert_eq!(header["format"], FORMAT);
    let settings = serde_json::from_value(header["settings"].take()).unwrap();
    let mut machine = Traced::<M>::new(start, settings, true);
    machine.take_trace();
    for (number, (recorded, mut line)) in (2..).zip(lines) {
        let now = start + Duration::from_nanos(line["ns"].as_u64().unwrap());
        match serde_json::from_value(line["input"].take()).expect(recorded) {
            Some(input) => machine.handle(now, input),
            None => machine.run_timers(now),
        }
        let replayed = String::from_utf8(machine.take_trace()).unwrap();
        if without_hidden_numbers(replayed.trim_end()) != without_hidden_numbers(recorded) {
            return Err(format!("line {number} was\n{recorded}\nand is now\n{replayed}"));
        }
    }
    Ok(())
}

/// Returns the traces, the leader's first.
fn replay_all(directory: &Path) -> Vec<String> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let is_agents = |path: &Path| !path.to_string_lossy().ends_with("-leader.jsonl");
    let mut paths = Vec::from_iter(paths);
    paths.sort_by_key(|path| is_agents(path));
    Vec::from_iter(paths.iter().map(|path| {
        let trace = fs::read_to_string(path).unwrap();
        let replay = if is_agents(path) { replay::<Agent> } else { replay::<Leader> };
        replay(&trace).unwrap_or_else(|why| panic!("in {}, {why}", path.display()));
        trace
    }))
}

#[test]
fn a_job_with_a_crash_and_a_restart_replays_to_the_same_decisions() {
    if let Some(directory) = std::env::var_os("TRACES") {
        println!("{} traces replay", replay_all(directory.as_ref()).len());
    }
    let (sandbox, step) = (Sandbox::new(), Step::new(2));
    let words =
        format!("train c.toml --run-dir r --nproc-per-node 2 --checkpoint-every 0.2s {ENDLESS}");
    let [leader, follower] = [0, 1].map(|node| {
        let mut task = step.task(sandbox.ddpl(&words), node);
        task.env("CUDA_VISIBLE_DEVICES", "").env("DDPL_LOG", "debug").start()
    });
    let count = |kind| sandbox.events("r", kind).len();
    wait_for("a save", || (count("saved") > 0).then_some(()));
    signal(sandbox.trainer(3).unwrap(), Signal::SIGKILL);
    wait_for("work after the restart", || (count("working") == 2).then_some(()));
    follower.signal(Signal::SIGUSR1);
    leader.finish().exits(75).says_once("writing traces to");
    follower.finish().exits(75);

    let traces = replay_all(&sandbox.path("r/logs/trace"));
    assert_eq!(traces.len(), 3);
    for decision in ["\"Abort\"", "restarting the workers (1 of 3)", "\"generation\":2", "\"End\""]
    {
        assert!(traces[0].contains(decision), "{decision}");
    }
    let without_restarts = traces[0].replace("\"max_restarts\":3", "\"max_restarts\":0");
    assert!(replay::<Leader>(&without_restarts).unwrap_err().contains(r#""requeue":false"#));
}

#[test]
fn a_trace_has_no_secret_and_nothing_that_a_worker_said() {
    const SECRET: &str = "hunter2";
    let (sandbox, step) = (Sandbox::new(), Step::new(2));
    let script = format!(
        r#"echo $DDPL_SOCKET > socket$RANK; echo $API_KEY {SECRET} >&2
        until [ -e exit$RANK ]; do sleep 0.05; done
        echo '{{"message": "{SECRET}"}}' > $TORCHELASTIC_ERROR_FILE; exit 1"#
    );
    let [leader, follower] = [0, 1].map(|node| {
        let mut task = step.task(sandbox.shell("--run-dir r --max-restarts 1", &script), node);
        let secrets = ["DDPL_TOKEN", "API_KEY", "CUDA_VISIBLE_DEVICES"].map(|name| (name, SECRET));
        task.envs(secrets).env("DDPL_LOG", "debug").start()
    });
    let [mut first, mut second] =
        [0, 1].map(|rank| Worker::connect(&sandbox.line(&format!("socket{rank}"))));
    first.tell(json!({"type": "phase", "name": SECRET}));
    first.tell(json!({"type": "put", "key": SECRET, "value": SECRET}));
    second.tell(json!({"type": "log", "step": 1, "values": {SECRET: 1, "type": SECRET}}));
    second.tell(json!({"type": "get", "key": SECRET}));
    assert_eq!(second.reply()["value"], SECRET);
    second.tell(json!({"type": "fail", "message": SECRET, "transient": true}));
    sandbox.write("exit1", "");
    assert!(leader.finish().exits(1).stderr.contains(SECRET));
    follower.finish().exits(1);
    assert_eq!(sandbox.events("r", "failed")[0]["cause"], SECRET);

    let traces = replay_all(&sandbox.path("r/logs/trace")).concat();
    for kind in ["\"put\"", "\"log\"", "\"phase\"", "\"fail\"", "\"recorded\":[", "\"Value\""] {
        assert!(traces.contains(kind), "{kind}");
    }
    assert_eq!(traces.lines().find(|line| line.contains(SECRET)), None);
}

#[test]
fn a_trace_is_written_only_when_asked_for_and_outlasts_a_temporary_run_directory() {
    let sandbox = Sandbox::new();
    sandbox.run("run --run-dir r true").exits(0);
    assert_eq!(sandbox.names_in("r/logs"), ["configs", "run-1"]);
    let traced = sandbox.ddpl("run true").env("DDPL_LOG", "debug").start().finish().exits(0);
    let (_, directory) = traced.stderr.trim_end().split_once("writing traces to ").unwrap();
    assert_eq!(replay_all(directory.as_ref()).len(), 2);
}
