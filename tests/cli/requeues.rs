//! A batch script that does not start its commands after a requeue as it did before.

use std::process::Command;

use nix::sys::signal::Signal;

use crate::step::Step;
use crate::support::{Finished, IDLE, Sandbox, Start};

/// It saves on the notice, and finishes when it finds that save.
fn with_worker() -> Sandbox {
    let sandbox = Sandbox::new();
    let save = r#"trap 'echo "$SEED$1" >$DDPL_RUN_DIR/saved; exit 75' USR1"#;
    let script = format!("cat $DDPL_RUN_DIR/saved 2>&- && exit; {save}; echo ready >&2; {IDLE}");
    sandbox.write("w.sh", script);
    sandbox
}

fn stop(mut command: Command) {
    let job = command.start();
    job.wait_for_stderr("ready");
    job.signal(Signal::SIGUSR1);
    job.finish().exits(75);
}

fn finish(mut command: Command) -> Finished {
    command.start().finish()
}

#[test]
fn steps_find_their_directories_whatever_their_numbers() {
    let (sandbox, job) = (with_worker(), Step::new(1));
    let step = |argument: &str, seed: &str, step, requeues| {
        let mut task = job.again(sandbox.ddpl(&format!("run sh w.sh {argument}")), step, requeues);
        task.env("SEED", seed);
        task
    };
    let steps = [("a", ""), ("b", ""), ("c", "1"), ("c", "2")];
    for (number, (argument, seed)) in (0..).zip(steps) {
        stop(step(argument, seed, number, 0));
    }
    for (number, (argument, seed)) in (0..).zip(steps.into_iter().rev()) {
        let resumed = finish(step(argument, seed, number, 1)).exits(0);
        assert_eq!(resumed.stdout, format!("[0] {seed}{argument}\n"));
    }
    // Its number is that of a directory which another step has by now.
    let (sandbox, job) = (with_worker(), Step::new(1));
    stop(job.again(sandbox.ddpl("run sh w.sh"), 1, 0));
    finish(job.again(sandbox.ddpl("run sh w.sh"), 0, 1)).exits(0);
    stop(job.again(sandbox.ddpl("run sh w.sh"), 1, 1));
    assert!(sandbox.names_in("ddpl-runs").contains(&format!("{}.1-1", job.job)));
}

#[test]
fn a_command_that_differs_after_a_requeue_does_not_start_afresh() {
    for (before, after, step, complaint) in [
        ("sh w.sh monday", "sh w.sh tuesday", 0, "`argument 2` differs"),
        ("sh w.sh monday", "sh w.sh tuesday", 1, "unfinished work in ddpl-runs/"),
        ("--run-dir monday sh w.sh", "--run-dir tuesday sh w.sh", 0, "unfinished work in monday"),
    ] {
        let (sandbox, job) = (with_worker(), Step::new(1));
        let run = |words, step, requeues| {
            job.again(sandbox.ddpl(&format!("run {words}")), step, requeues)
        };
        stop(run(before, 0, 0));
        finish(run(after, step, 1)).exits(2).says_once(complaint);
        finish(run("true", 5, 1)).exits(0);
        finish(run(before, 2, 1)).exits(0);
        assert!(sandbox.names_in("ddpl-runs").iter().all(|name| !name.starts_with('.')));
    }
}

#[test]
fn one_srun_for_each_node_gets_the_advice_to_use_one() {
    let (sandbox, job) = (Sandbox::new(), Step::new(1));
    for flags in ["--nnodes 2 --node-rank 0", "--nnodes 1:2 --node-rank 1", "--node-rank 1"] {
        let command = sandbox.ddpl(&format!("run {flags} --master-addr 127.0.0.1 true"));
        finish(job.again(command, 0, 0)).exits(2).says_once("with one srun");
    }
}

#[test]
fn the_run_directory_is_filled_in_for_any_program() {
    let sandbox = Sandbox::new();
    let script = "run_dir=own; echo {run_dir} ${run_dir}";
    let done = finish(sandbox.shell("--run-dir r --log-dir {run_dir}/l --tee 1", script)).exits(0);
    assert_eq!(done.stdout, format!("[0] {} own\n", sandbox.path("r").display()));
    assert_eq!(sandbox.names_in("r/l").len(), 1);
    let script =
        sandbox.run("submit --dry-run --name n -e {run_dir}/e -- run true").exits(0).stdout;
    assert!(script.contains(&format!("--error={}", sandbox.path("ddpl-runs/n/e").display())));
}
