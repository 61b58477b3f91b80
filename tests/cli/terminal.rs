//! What changes when ddpl runs on a terminal.

use std::fs::File;
use std::io::{BufRead, BufReader};

use nix::pty::openpty;
use nix::sys::signal::Signal;

use crate::support::{Running, Sandbox, Start};

const ENDLESS: &str = "train c.toml --set train.steps=4000000000";

#[test]
fn progress_is_a_bar_on_a_terminal() {
    let (sandbox, terminal) = (Sandbox::new(), openpty(None, None).unwrap());
    let screen = || terminal.slave.try_clone().unwrap();
    let job =
        Running::adopt(sandbox.ddpl(ENDLESS).stdout(screen()).stderr(screen()).spawn().unwrap());
    drop(terminal.slave);
    let mut drawn = BufReader::new(File::from(terminal.master))
        .split(b'\r')
        .map_while(Result::ok)
        .map(|bytes| String::from_utf8(bytes).unwrap());
    let bar = drawn.by_ref().take(100_000).find(|text| text.contains("images/s")).unwrap();
    assert!(
        bar.contains(" ] step ")
            && bar.contains(" left")
            && bar.contains("/4000000000, loss ")
            && !bar.contains('\n'),
        "{bar:?}"
    );
    job.signal(Signal::SIGINT);
    let last = drawn.find(|text| text.contains("stopped by")).unwrap();
    assert_eq!(last.trim_start_matches("\x1b[K").trim_start(), "ddpl: stopped by SIGINT");
    job.finish().exits(130);
}

#[test]
fn progress_is_timed_lines_in_a_log() {
    let sandbox = Sandbox::new();
    let job = sandbox.ddpl(ENDLESS).start();
    job.wait_for_stderr(" left\n");
    job.signal(Signal::SIGINT);
    let log = job.finish().exits(130).stderr;
    assert!(
        log.lines().all(|line| line.starts_with("ddpl 2")) && !log.contains(['\r', '\x1b']),
        "{log}"
    );
}

#[test]
fn a_shell_of_srun_pty_does_not_wait_for_the_other_tasks() {
    let (sandbox, terminal) = (Sandbox::new(), openpty(None, None).unwrap());
    let typed = |nodes| {
        let mut command = sandbox.ddpl("plan");
        command.stdin(terminal.slave.try_clone().unwrap()).envs([
            ("SLURM_JOB_ID", "20"),
            ("SLURM_STEP_ID", "0"),
            ("SLURM_PTY_PORT", "38067"),
            ("SLURM_TASK_PID", "1"),
            ("SLURMD_NODENAME", "gpu01"),
            ("SLURM_JOB_NUM_NODES", nodes),
        ]);
        command.start().finish()
    };
    typed("1").exits(0).says_once("tasks_per_node   1\n");
    typed("2").exits(2).says_once("srun --overlap ddpl");
}
