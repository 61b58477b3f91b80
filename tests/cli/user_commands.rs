//! `--on-checkpoint` and `--on-end`

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::support::{ENDLESS, Sandbox, Start};

#[test]
fn each_milestone_gets_the_command_once_with_its_path_as_text() {
    let sandbox = Sandbox::new();
    let name = "a b'c\"$(echo d)`e`;{step}";
    for steps in [25, 25, 40] {
        let mut train =
            sandbox.ddpl(&format!("train c.toml --set train.steps={steps} --keep-every 10"));
        let command = "test -s {checkpoint} && test -s '{checkpoint}' && echo {step} >> steps";
        train.args(["--run-dir", name, "--on-checkpoint", command]);
        train.args(["--on-end", r#"echo "{outcome} {step} {run_dir}" >> ends"#]);
        assert!(!train.start().finish().exits(0).stderr.contains("warning"));
    }
    assert_eq!(sandbox.text("steps"), "10\n20\n30\n40\n");
    let ends =
        [25, 25, 40].map(|step| format!("finished {step} {}\n", sandbox.path(name).display()));
    assert_eq!(sandbox.text("ends"), ends.concat());
}

#[test]
fn a_failure_is_reported_without_the_commands_text_and_changes_no_outcome() {
    let sandbox = Sandbox::new();
    let mut train = sandbox.ddpl("train c.toml --run-dir r --keep-every 40");
    train.args(["--on-checkpoint", "exit 3 # secret", "--on-end", "exit 4 # secret"]);
    let done = train.start().finish().exits(0);
    assert!(!done.stderr.contains("secret") && !sandbox.text("r/events.jsonl").contains("secret"));
    done.says_once("--on-checkpoint for step 40 failed (exit status: 3)")
        .says_once("--on-end failed");
    sandbox.run("status r").says_once("; 1 failed before it");
}

#[test]
fn a_command_that_hangs_delays_neither_a_save_nor_a_stop() {
    let sandbox = Sandbox::new();
    let train = |length: &str, command| {
        let mut train =
            sandbox.ddpl(&format!("train c.toml {length} --run-dir r --keep-every 100"));
        train.args(["--on-checkpoint", command]).start()
    };
    let first = train(ENDLESS, "echo {step} >> steps; sleep 600");
    first.wait_for_stderr("saved step 300");
    first.signal(Signal::SIGUSR1);
    let start = Instant::now();
    first.finish().exits(75).says_once("for step 100 was cut off");
    assert!(start.elapsed() < Duration::from_secs(60));

    let last = sandbox.json("status r")["saved_step"].as_u64().unwrap();
    train(&format!("--set train.steps={last}"), "echo {step} >> steps").finish().exits(0);
    let expected = (100..=last).step_by(100).map(|step| format!("{step}\n"));
    assert_eq!(sandbox.text("steps"), String::from_iter(expected));
}

#[test]
fn the_end_is_told_however_the_job_fails() {
    let sandbox = Sandbox::new();
    sandbox.write("bad.toml", "[");
    for (words, told) in [
        ("train bad.toml", "failed 2"),
        ("train c.toml --from nowhere", "failed 2"),
        ("train c.toml --set optimizer.lr=1e38", "failed 1"),
    ] {
        let mut command = sandbox.ddpl(words);
        command
            .args(["--on-end", "echo told: {outcome} {exit_code}"])
            .start()
            .finish()
            .says_once(&format!("told: {told}"));
    }
}

#[test]
fn ctrl_c_ends_the_wait_for_each_command() {
    let sandbox = Sandbox::new();
    let mut train = sandbox.ddpl("train c.toml --keep-every 64");
    let job = train.args(["--on-checkpoint", "sleep 600", "--on-end", "sleep 600"]).start();
    for option in ["--on-checkpoint", "--on-end"] {
        job.wait_for_stderr(&format!("for {option}"));
        job.signal(Signal::SIGINT);
    }
    job.finish().exits(0).says_once("--on-end was cut off");
}
