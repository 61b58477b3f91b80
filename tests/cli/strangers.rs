//! Callers without the key, and text that must stay text.

use std::fs;
use std::io::Write;
use std::net::TcpStream;

use nix::sys::signal::Signal;

use crate::step::Step;
use crate::support::{Sandbox, Start, signal, wait_for};

/// Calls `port` until it closes: in silence, by trickle, and with garbage.
fn pestering(port: u16, work: impl FnOnce()) {
    let (mut dice, mut callers) = (fastrand::Rng::with_seed(0), Vec::<TcpStream>::new());
    let mut call = move || {
        let mut stream = TcpStream::connect(("127.0.0.1", port)).ok()?;
        let length = dice.choice([0, 0, 1, 31, 32, 63, 64, 5000]).unwrap();
        let _ = stream.write_all(&Vec::from_iter((0..length).map(|_| dice.u8(..))));
        callers.push(stream);
        let _ = dice.choice(&callers)?.write_all(b"{");
        callers.drain(..callers.len().saturating_sub(400));
        Some(())
    };
    (0..2000).for_each(|_| call().unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while call().is_some() {
                std::thread::sleep(std::time::Duration::from_micros(200));
            }
        });
        work();
    });
}

/// The port that one of the test's own processes listens on.
fn listening_port(pid: i32) -> Option<u16> {
    let links = fs::read_dir(format!("/proc/{pid}/fd")).ok()?;
    let links = Vec::from_iter(links.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok()));
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")));
    tables.iter().flatten().flat_map(|table| table.lines()).find_map(|line| {
        let fields = Vec::from_iter(line.split_whitespace());
        (fields[3] == "0A" && links.contains(&format!("socket:[{}]", fields[9]).into()))
            .then(|| u16::from_str_radix(fields[1].split_once(':').unwrap().1, 16).unwrap())
    })
}

#[test]
fn a_flood_on_the_control_port_keeps_no_agent_out() {
    let (sandbox, step) = (Sandbox::new(), Step::new(2));
    let task = |node| step.task(sandbox.shell("", "echo $WORLD_SIZE"), node).start();
    let leader = task(0);
    let port = wait_for("the leader to listen", || listening_port(leader.pid()));
    pestering(port, move || {
        assert_eq!(task(1).finish().exits(0).sorted_lines(), ["[2] 4", "[3] 4"]);
        leader.finish().exits(0);
    });
}

#[test]
fn a_flood_on_the_all_reduce_changes_nothing() {
    let (sandbox, step) = (Sandbox::new(), Step::new(2));
    let train =
        "train c.toml --set train.device=cpu --max-restarts 0 --nproc-per-node 1 --run-dir r";
    let task = |node| step.task(sandbox.ddpl(train), node).start();
    // Held back at its start, the second rank keeps the first one listening.
    let (agents, late, port) = wait_for("a start that can be held", || {
        let _ = fs::remove_dir_all(sandbox.path("r"));
        let agents = [task(0), task(1)];
        let late = (0..2000).find_map(|_| sandbox.trainer(1))?;
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(late), Signal::SIGSTOP).ok()?;
        let port = (0..300).find_map(|_| listening_port(sandbox.trainer(0)?));
        Some((agents, late, port?))
    });
    pestering(port, || {
        signal(late, Signal::SIGCONT);
        agents.into_iter().for_each(|agent| drop(agent.finish().exits(0)));
    });
    sandbox.run("train c.toml --nproc-per-node 2 --run-dir calm").exits(0);
    assert!(sandbox.read("r/model.safetensors") == sandbox.read("calm/model.safetensors"));
}

#[test]
fn by_hand_only_a_node_with_the_key_joins() {
    let (sandbox, port) = (Sandbox::new(), Step::new(1).port(0));
    let node = |rank: u32, more: &str| {
        let flags = format!("--nnodes 2 --master-addr 127.0.0.1 --control-port {port} {more}");
        sandbox.shell(&format!("{flags} --node-rank {rank}"), "echo $WORLD_SIZE").start()
    };
    let leader = node(0, "--run-dir shared");
    wait_for("the leader to listen", || listening_port(leader.pid()));
    node(1, "--run-dir elsewhere --join-timeout 4s").finish().exits(2).says_once("DDPL_TOKEN");
    leader.wait_for_stderr("cannot join without the job's key");
    assert_eq!(node(1, "--run-dir shared").finish().exits(0).stdout, "[1] 2\n");
    leader.finish().exits(0);
    node(0, "--join-timeout 1s").finish().exits(1).says_once("DDPL_TOKEN");
}

#[test]
fn the_key_is_in_no_command_line_environment_log_or_event() {
    let (sandbox, step) = (Sandbox::new(), Step::new(2));
    let script = "env; cat /proc/$PPID/cmdline /proc/$PPID/environ; exit 1";
    let start = |node| {
        let mut task = step.task(sandbox.shell("--run-dir r --max-restarts 1", script), node);
        task.env("DDPL_TOKEN", "open-sesame").start()
    };
    let mut texts = Vec::new();
    for done in [start(0), start(1)].map(|agent| agent.finish().exits(1)) {
        texts.extend([done.stdout, done.stderr]);
    }
    let logs = sandbox.names_in("r/logs/run-1").into_iter().map(|log| format!("logs/run-1/{log}"));
    let others = ["events.jsonl", "experiment.json", "claims/1"].map(String::from);
    texts.extend(logs.chain(others).map(|name| sandbox.text(&format!("r/{name}"))));
    let all = texts.concat();
    assert!(all.contains("MASTER_PORT=") && !all.contains("open-sesame"));
}

#[test]
fn a_workers_text_cannot_steer_the_terminal_through_the_report() {
    let sandbox = Sandbox::new();
    let done = sandbox.shell("", r"printf 'a\033]0;title\007b\n' >&2; exit 1").start().finish();
    let (_, report) = done.stderr.split_once("error: rank 0").unwrap();
    assert!(report.contains("title") && !report.contains(['\x1b', '\x07']), "{report:?}");
}
