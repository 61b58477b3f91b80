//! Several agents on loopback.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::time::SystemTime;

use nix::sys::signal::Signal;

use crate::step::Step;
use crate::support::{IDLE, Sandbox, Start, is_alive, signal, wait_for};

#[test]
fn agents_meet_in_any_order_past_a_busy_port_and_strangers() {
    let (sandbox, step) = (Sandbox::new(), Step::new(2));
    let _squatter = TcpListener::bind(("127.0.0.1", step.port(0)));
    let task = |node| {
        step.task(sandbox.shell("", "echo $LOCAL_RANK $GROUP_RANK $WORLD_SIZE"), node).start()
    };

    let leader = task(0);
    let call = || {
        wait_for("the leader to listen", || TcpStream::connect(("127.0.0.1", step.port(1))).ok())
    };
    let (_silent, mut garbage) = (call(), call());
    garbage.write_all(&[b'{'; 500]).unwrap();
    assert_eq!(task(1).finish().exits(0).sorted_lines(), ["[2] 0 1 4", "[3] 1 1 4"]);
    assert_eq!(leader.finish().exits(0).sorted_lines(), ["[0] 0 0 4", "[1] 1 0 4"]);

    let follower = task(1);
    task(0).finish().exits(0);
    follower.finish().exits(0);
    assert!(sandbox.names_in(&format!("ddpl-runs/{}.0/keys", step.job)).is_empty());
}

#[test]
fn an_agent_with_another_key_is_turned_away() {
    let (sandbox, step) = (Sandbox::new(), Step::new(2));
    let task =
        |node, token| step.task(sandbox.ddpl("run true"), node).env("DDPL_TOKEN", token).start();
    let leader = task(0, "right");
    task(1, "wrong").finish().exits(2).says_once("DDPL_TOKEN");
    task(1, "right").finish().exits(0);
    leader.finish().exits(0);
}

#[test]
fn a_failure_on_one_node_is_reported_once_by_the_leader() {
    let (sandbox, step) = (Sandbox::new(), Step::new(2));
    let [leader, follower] = [0, 1].map(|node| {
        step.task(sandbox.shell("", &format!("echo $$ > worker$RANK; {IDLE}")), node).start()
    });
    let pids = [0, 1, 2, 3].map(|rank| sandbox.pid(&format!("worker{rank}")));
    signal(pids[3], Signal::SIGKILL);
    leader.finish().exits(1).says_once("error: rank 3 on 127.0.0.2 was killed by SIGKILL");
    assert_eq!(follower.finish().exits(1).stderr, "");
    assert!(!pids.into_iter().any(is_alive));
}

#[test]
fn followers_clean_up_when_the_leader_is_killed() {
    let (sandbox, step) = (Sandbox::new(), Step::new(2));
    let [leader, follower] = [0, 1].map(|node| {
        step.task(sandbox.shell("", &format!("echo $$ > worker$RANK; {IDLE}")), node).start()
    });
    let worker = sandbox.pid("worker3");
    leader.signal(Signal::SIGKILL);
    follower.finish().exits(75).says_once("the connection to the leader was lost");
    assert!(!is_alive(worker));
}

#[test]
fn the_end_time_of_a_newer_slurm_stops_the_job_without_a_controller() {
    let (sandbox, step) = (Sandbox::new(), Step::new(2));
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let times = [("SLURM_JOB_START_TIME", now - 3600), ("SLURM_JOB_END_TIME", now + 122)]
        .map(|(name, time)| (name, time.to_string()));
    let train = "train c.toml --set train.epochs=100000 --set train.device=cpu --run-dir r";
    let [leader, follower] =
        [0, 1].map(|node| step.task(sandbox.ddpl(train), node).envs(times.clone()).start());
    leader
        .finish()
        .exits(75)
        .says_once("stopping: the time limit is near")
        .says_once("there is no scontrol on the PATH");
    follower.finish().exits(75);
    let last = &sandbox.events("r", "run_ended")[0]["steps"]["last"];
    assert_eq!(sandbox.names_in("r/checkpoints"), [format!("step-{last}.safetensors")]);
}

#[test]
fn an_error_that_only_a_follower_has_is_not_swallowed() {
    let (sandbox, step) = (Sandbox::new(), Step::new(2));
    let leader = step
        .task(sandbox.ddpl(&format!("train c.toml --control-port {}", step.port(7) + 1)), 0)
        .start();
    wait_for("the leader's key", || sandbox.names_in("ddpl-runs/c/keys").pop());
    step.task(
        sandbox.ddpl(&format!("train elsewhere.toml --control-port {}", step.port(7) + 1)),
        1,
    )
    .start()
    .finish()
    .exits(2)
    .says_once("cannot read the config");
    leader.signal(Signal::SIGTERM);
    leader.finish().exits(143);
}
