//! The worker protocol as docs/reference/channel.md gives it, spoken by the test for idle workers.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::{Running, Sandbox, Start};

pub struct Worker(BufReader<UnixStream>);

impl Worker {
    pub fn connect(socket: &str) -> Self {
        let stream = UnixStream::connect(socket).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let mut worker = Self(BufReader::new(stream));
        worker.tell(json!({"type": "hello", "version": 1}));
        assert_eq!(worker.reply(), json!({"type": "welcome", "version": 1}));
        worker
    }

    pub fn tell(&mut self, message: Value) {
        writeln!(self.0.get_mut(), "{message}").unwrap();
    }

    pub fn reply(&mut self) -> Value {
        serde_json::from_str(&(&mut self.0).lines().next().unwrap().unwrap()).unwrap()
    }

    fn step(&mut self, step: u64) -> Value {
        self.tell(json!({"type": "step", "step": step}));
        self.reply()["type"].take()
    }
}

fn start<const N: usize>(sandbox: &Sandbox, options: &str) -> (Running, [Worker; N]) {
    let script = "echo $DDPL_SOCKET > socket$RANK; until [ -e exit ]; do sleep 0.05; done";
    let job = sandbox.shell(&format!("--nproc-per-node {N} --run-dir r {options}"), script).start();
    let connect = |rank| Worker::connect(&sandbox.line(&format!("socket{rank}")));
    (job, std::array::from_fn(connect))
}

#[test]
fn a_rank_that_is_behind_stops_at_the_same_step() {
    let sandbox = Sandbox::new();
    let (job, [mut ahead, mut behind]) = start(&sandbox, "");
    assert_eq!([ahead.step(10), ahead.step(20), behind.step(10)], ["continue"; 3]);
    job.signal(Signal::SIGUSR1);
    job.wait_for_stderr("stopping");
    assert_eq!([behind.step(20), behind.step(30), ahead.step(30)], ["continue", "stop", "stop"]);
    for worker in [&mut ahead, &mut behind] {
        worker.tell(json!({"type": "saved", "step": 30}));
    }
    assert_eq!([ahead.reply(), behind.reply()], [json!({"type": "stop"}), json!({"type": "stop"})]);
    sandbox.write("exit", "");
    job.finish().exits(75).says_once("saved step 30");
}

#[test]
fn a_stop_during_a_periodic_save_comes_in_the_reply_to_saved() {
    let sandbox = Sandbox::new();
    let (job, [mut worker]) = start(&sandbox, "--checkpoint-every 10ms");
    let step = (1..).find(|&step| worker.step(step) == "save").unwrap();
    job.signal(Signal::SIGTERM);
    job.wait_for_stderr("stopping");
    worker.tell(json!({"type": "saved", "step": step}));
    assert_eq!(worker.reply()["type"], "stop");
    sandbox.write("exit", "");
    job.finish().exits(143);
}

#[test]
fn values_and_metrics_travel() {
    let sandbox = Sandbox::new();
    let (job, [mut first, mut second]) = start(&sandbox, "");
    second.tell(json!({"type": "get", "key": "id"}));
    first.tell(json!({"type": "put", "key": "id", "value": "x\ny"}));
    assert_eq!(second.reply(), json!({"type": "value", "value": "x\ny"}));
    second.tell(json!({"type": "log", "step": 3, "values": {"loss": 0.5}}));
    sandbox.write("exit", "");
    job.finish().exits(0);
    let report = &sandbox.json_lines("r/metrics.jsonl")[0];
    assert_eq!((&report["step"], &report["loss"]), (&json!(3), &json!(0.5)));
}

#[test]
fn a_log_that_cannot_be_read_is_left_out() {
    let sandbox = Sandbox::new();
    let (job, [mut worker]) = start(&sandbox, "");
    let (long, deep) = (format!("{:?}", "x".repeat(200_000)), "[".repeat(120) + &"]".repeat(120));
    for value in [b"NaN", &br#""\udce9""#[..], b"\"\xe9\"", long.as_ref(), deep.as_ref(), b"7"] {
        let line = [br#"{"type": "log", "step": 1, "values": {"a": "#, value, b"}}\n"].concat();
        worker.0.get_mut().write_all(&line).unwrap();
    }
    assert_eq!(worker.step(1), "continue");
    sandbox.write("exit", "");
    job.finish().exits(0).says_once("invalid `log`");
    let values = sandbox.json_lines("r/metrics.jsonl").into_iter().map(|mut it| it["a"].take());
    assert_eq!(Vec::from_iter(values), [Value::Null, json!(7)]);
}

#[test]
fn a_rank_that_breaks_the_rules_is_named() {
    for (message, complaint) in [
        (json!({"type": "step", "step": 5}), "reported step 5 after step 5"),
        (json!({"type": "saved", "step": 5}), "which it was not asked to save"),
        (json!({"type": "dance"}), "sent an invalid message"),
        (
            json!({"type": "put", "key": "k", "value": "x".repeat(70_000)}),
            "longer than the limit of 64 KiB",
        ),
    ] {
        let sandbox = Sandbox::new();
        let (job, [_first, mut second]) = start(&sandbox, "");
        second.step(5);
        let _ = second.0.get_mut().write_all(format!("{message}\n").as_bytes());
        job.finish().exits(1).says_once("error: rank 1 on").says_once(complaint);
    }
}

#[test]
fn only_the_step_that_a_run_starts_from_rewinds_the_metrics() {
    let sandbox = Sandbox::new();
    sandbox.write("r/metrics.jsonl", "{\"step\":4}\n{\"step\":5}\n{\"step\":6}\n{\"st");
    let (job, [mut worker]) = start(&sandbox, "");
    worker.tell(json!({"type": "log", "step": 0, "values": {"parameters": 7}}));
    worker.tell(json!({"type": "log", "step": 6, "values": {}}));
    worker.step(6);
    worker.tell(json!({"type": "log", "step": 7, "values": {}}));
    sandbox.write("exit", "");
    job.finish().exits(0);
    assert_eq!(
        sandbox
            .json_lines("r/metrics.jsonl")
            .iter()
            .map(|report| &report["step"])
            .collect::<Vec<_>>(),
        [4, 5, 0, 6, 7]
    );
}

#[test]
fn a_save_that_is_never_confirmed_is_pointed_out() {
    let sandbox = Sandbox::new();
    let (job, [mut worker]) = start(&sandbox, "--checkpoint-every 10ms");
    let step = (1..).find(|&step| worker.step(step) == "save").unwrap();
    sandbox.write("exit", "");
    job.finish().exits(0).says_once(&format!("rank 0 never said that it saved step {step}"));
}

#[test]
fn no_sequence_of_messages_brings_an_agent_down() {
    for seed in 0..60 {
        let (sandbox, mut dice) = (Sandbox::new(), fastrand::Rng::with_seed(seed));
        let (job, mut workers) = start::<2>(&sandbox, "--checkpoint-every 1ms");
        for _ in 0..20 {
            let mut number = || dice.choice([0, 1, 2, u32::MAX.into(), u64::MAX - 1, u64::MAX]);
            let mut message = json!({
                "step": number(), "total": number(), "seconds": number().map(|all| all as u32),
                "values": {"step": "x", "": 1e308, "deep": [[{}]], "loss": number()},
                "version": 1, "name": "\u{1b}", "key": "k", "value": "v", "message": "m",
                "background": dice.bool(),
            });
            let kinds = "begin begin step step log log log log phase phase put put fail get saved";
            message["type"] = dice.choice(Vec::from_iter(kinds.split(' '))).into();
            let mut line = format!("{message}\n").into_bytes();
            if dice.u8(..30) == 0 {
                let at = dice.usize(..line.len());
                line[at] = dice.u8(..);
            }
            let _ = workers[dice.usize(..2)].0.get_mut().write_all(&line);
        }
        sandbox.write("exit", "");
        let done = job.finish();
        let is_explained = done.code == Some(1) && done.stderr.contains("error: ");
        assert!(done.code == Some(0) || is_explained, "seed {seed}: {done:?}");
    }
}
