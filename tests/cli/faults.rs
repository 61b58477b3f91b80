//! Workers that crash or freeze, and nodes that go silent.

use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::step::Step;
use crate::support::{ENDLESS, IDLE, Running, Sandbox, Start, is_alive, signal, wait_for};

const NODE_TIMEOUT: &str = "--node-timeout 3s";
/// That a timeout does not strike shows only by outlasting it. The leader adds 4 s to this one.
const PAST_NODE_TIMEOUT_S: u64 = 8;

fn start_nodes<const N: usize>(sandbox: &Sandbox, options: &str) -> [Running; N] {
    let (step, options) = (Step::new(N), format!("--run-dir r {options}"));
    let script = format!("echo $$ > worker$RANK-of$WORLD_SIZE; {IDLE}");
    std::array::from_fn(|node| step.task(sandbox.shell(&options, &script), node).start())
}

#[test]
fn a_restart_has_one_count_a_fresh_port_and_no_old_process() {
    let (sandbox, step) = (Sandbox::new(), Step::new(2));
    let script = format!(
        r#"me=$TORCHELASTIC_RESTART_COUNT
        for old in pid$((me - 1))-*; do [ -e $old ] && [ -e /proc/$(cat $old) ] && echo survivor; done
        trap '' TERM; echo $MASTER_PORT > port$me; echo $$ > pid$me-$RANK
        if [ $RANK = $((me + 1)) ]; then
            for rank in 0 1 2 3; do until [ -s pid$me-$rank ]; do sleep 0.01; done; done; exit 7
        fi; {IDLE}"#
    );
    let [leader, follower] = [0, 1].map(|node| {
        step.task(sandbox.shell("--max-restarts 2 --run-dir r", &script), node).start()
    });
    let done = leader.finish().exits(1).says_once("(1 of 2)").says_once("(2 of 2)");
    assert_eq!(done.says_once("error: rank 3 on 127.0.0.2 exited with status 7").stdout, "");
    assert_eq!(follower.finish().exits(1).stdout, "");
    let ports = [0, 1, 2].map(|attempt| sandbox.line(&format!("port{attempt}")));
    assert!(ports[0] != ports[1] && ports[1] != ports[2]);
    assert_eq!(sandbox.events("r", "restarting").len(), 2);
}

#[test]
fn bad_input_and_a_diverged_loss_are_not_retried() {
    let sandbox = Sandbox::new();
    sandbox
        .shell("--max-restarts 3", "echo once; exit 2")
        .start()
        .finish()
        .exits(2)
        .says_once("once");
    let reckless = format!("train c.toml --run-dir r --set optimizer.lr=1e30 {ENDLESS}");
    sandbox
        .run(&reckless)
        .exits(1)
        .says_once("training has diverged")
        .says_once("starting 1 worker");
}

#[test]
fn a_stop_during_a_restart_wins() {
    let sandbox = Sandbox::new();
    // Rank 0 has the agent stopped while it is being ended.
    let script = format!(
        r#"echo started $RANK
        if [ $RANK = 1 ]; then until [ -s agent -a -e ready ]; do sleep 0.01; done; exit 1; fi
        trap 'kill -TERM $(cat agent)' TERM; : > ready; {IDLE}"#
    );
    let job = sandbox.shell("--nproc-per-node 2 --max-restarts 3", &script).start();
    sandbox.write("agent", job.pid().to_string());
    assert_eq!(job.finish().exits(143).sorted_lines(), ["[0] started 0", "[1] started 1"]);
}

#[test]
fn a_stopped_worker_is_named_without_the_channel() {
    let sandbox = Sandbox::new();
    let [leader, follower] = start_nodes(&sandbox, "--hang-timeout 1s");
    let frozen = sandbox.pid("worker2-of4");
    signal(frozen, Signal::SIGSTOP);
    leader.finish().exits(1).says_once("rank 2 on 127.0.0.2 is stopped by a signal");
    follower.finish().exits(1);
    assert!(!is_alive(frozen));
}

#[test]
fn a_frozen_trainer_is_restarted_and_a_suspended_job_is_not() {
    let (sandbox, step) = (Sandbox::new(), Step::new(2));
    let train = format!(
        "train c.toml --run-dir r --hang-timeout 4s {NODE_TIMEOUT} --set train.device=cpu {ENDLESS}"
    );
    let agents = [0, 1].map(|node| step.task(sandbox.ddpl(&train), node).start());
    let wait_for_steps = || {
        let before = sandbox.text("r/metrics.jsonl");
        wait_for("steps", || (sandbox.text("r/metrics.jsonl").len() > before.len()).then_some(()))
    };
    wait_for_steps();
    let everyone = sandbox.processes("");
    everyone.iter().for_each(|&pid| signal(pid, Signal::SIGSTOP));
    sleep(Duration::from_secs(PAST_NODE_TIMEOUT_S));
    everyone.iter().for_each(|&pid| signal(pid, Signal::SIGCONT));
    wait_for_steps();
    assert_eq!(sandbox.events("r", "workers_started").len(), 1);

    signal(sandbox.trainer(3).unwrap(), Signal::SIGSTOP);
    agents[0].wait_for_stderr("restarting the workers");
    wait_for_steps();
    agents[0].signal(Signal::SIGINT);
    let [leader, _follower] = agents;
    leader.finish().exits(130).says_once("rank 3 on 127.0.0.2 is stopped by a signal");
}

#[test]
fn a_silent_node_ends_a_job_of_fixed_size() {
    let sandbox = Sandbox::new();
    let [leader, follower] = start_nodes(&sandbox, "--node-timeout 5s");
    let workers = [0, 3].map(|rank| sandbox.pid(&format!("worker{rank}-of4")));
    follower.signal(Signal::SIGSTOP);
    leader.finish().exits(75).says_once("no word from 127.0.0.2 for 5.0s");
    follower.signal(Signal::SIGCONT);
    follower.finish().exits(75);
    assert!(!workers.into_iter().any(is_alive));
}

#[test]
fn followers_of_a_silent_leader_end_their_workers() {
    let sandbox = Sandbox::new();
    let [leader, follower] = start_nodes(&sandbox, "--nnodes 1:2 --node-timeout 5s");
    let worker = sandbox.pid("worker3-of4");
    leader.signal(Signal::SIGSTOP);
    follower.finish().exits(75).says_once("leader");
    assert!(!is_alive(worker));
}

#[test]
fn a_job_shrinks_as_far_as_it_may() {
    let sandbox = Sandbox::new();
    let [leader, second, third] = start_nodes(&sandbox, "--nnodes 2:3");
    sandbox.pid("worker3-of6");
    second.signal(Signal::SIGKILL);
    sandbox.pid("worker3-of4");
    third.signal(Signal::SIGKILL);
    leader.finish().exits(75).says_once("going on without 127.0.0.2");
    assert_eq!(sandbox.events("r", "restarting")[0]["lost_nodes"][0], "127.0.0.2");
    assert_eq!(sandbox.events("r", "workers_started").len(), 2);
}

#[test]
fn a_busy_machine_is_no_lost_node() {
    let (sandbox, step) = (Sandbox::new(), Step::new(2));
    let hogs = "for hog in 1 2 3 4; do (while :; do :; done) & done";
    let script = format!("{hogs}; sleep {PAST_NODE_TIMEOUT_S}");
    let agents = [0, 1].map(|node| step.task(sandbox.shell(NODE_TIMEOUT, &script), node).start());
    agents.into_iter().for_each(|agent| drop(agent.finish().exits(0)));
}

#[test]
fn the_report_shows_the_error_and_not_the_frames() {
    let sandbox = Sandbox::new();
    let frames =
        String::from_iter((0..40).map(|n| format!("frame #{n}: c10d::run() + 0x7fab{n}e\n")));
    let error = "  what():  [Rank 1] CUDA error: uncorrectable ECC error encountered\n\
        CUDA kernel errors might be asynchronously reported\nException raised from check:\n";
    sandbox.write("abort", format!("{error}{frames}"));
    let done = sandbox.shell("--run-dir r", "cat abort >&2; kill -ABRT $$").start().finish();
    let (_, report) = done.stderr.split_once("error: rank 0").unwrap();
    assert!(report.contains("uncorrectable ECC") && !report.contains("frame #"), "{report}");
    assert_eq!(sandbox.events("r", "failed")[0]["cause"], error.lines().next().unwrap().trim());
}

#[test]
fn words_on_stderr_do_not_outweigh_an_exit_with_2() {
    for (line, restarts) in [
        ("ls: cannot access 'x': Stale file handle", 0),
        ("OSError: [Errno 5] Input/output error", 0),
        ("python3: can't open file 'a.py': [Errno 116] Stale file handle", 1),
    ] {
        let sandbox = Sandbox::new();
        let script = format!("echo \"{line}\" >&2; exit 2");
        sandbox.shell("--run-dir r --max-restarts 1", &script).start().finish();
        assert_eq!(sandbox.events("r", "restarting").len(), restarts, "{line}");
    }
}
