//! `ddpl run` on programs that know nothing of ddpl.

use std::collections::HashMap;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use nix::sys::signal::Signal;

use crate::support::{IDLE, Running, Sandbox, Start, is_alive, signal, wait_for};

#[test]
fn workers_get_torchruns_environment() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.ddpl("run --master-port 4321 env");
    let done = command
        .envs([("CUDA_VISIBLE_DEVICES", "4,7"), ("RANK", "9"), ("DDPL_TOKEN", "secret")])
        .start()
        .finish()
        .exits(0);
    let env: HashMap<_, _> =
        done.stdout.lines().filter_map(|line| line.strip_prefix("[1] ")?.split_once('=')).collect();
    let expected = "RANK=1 LOCAL_RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 GROUP_RANK=0 GROUP_WORLD_SIZE=1 ROLE_NAME=default ROLE_RANK=1 \
        ROLE_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=4321 TORCHELASTIC_USE_AGENT_STORE=False TORCHELASTIC_RESTART_COUNT=0 \
        TORCH_NCCL_ASYNC_ERROR_HANDLING=1 CUDA_VISIBLE_DEVICES=4,7 DDPL_GPU=1 DDPL_RUN_NUMBER=1";
    for (name, value) in expected.split(' ').map(|pair| pair.split_once('=').unwrap()) {
        assert_eq!(env.get(name), Some(&value), "{name}");
    }
    assert!(
        ["TORCHELASTIC_RUN_ID", "OMP_NUM_THREADS", "DDPL_SOCKET", "DDPL_RUN_DIR"]
            .iter()
            .all(|name| env.contains_key(name))
    );
    assert!(!done.stdout.contains("secret"));
    let mut left = sandbox.names_in("");
    // Compilers' caches are meant to stay.
    left.retain(|it| !it.starts_with("ddpl-user-"));
    assert_eq!(left, ["bin", "c.toml"], "temporary directories are left");
}

#[test]
fn python_is_chosen_by_the_file_and_arguments_pass_untouched() {
    let sandbox = Sandbox::new();
    sandbox.write("script", "");
    sandbox.write("package/__main__.py", "");
    sandbox.write("marked", "import os");
    std::fs::set_permissions(sandbox.path("marked"), PermissionsExt::from_mode(0o755)).unwrap();
    std::os::unix::fs::symlink("/bin/echo", sandbox.path("bin/python3")).unwrap();
    for (words, expected) in [
        ("run a.py --lead x -m", "-u a.py --lead x -m"),
        ("run script -- -h", "-u script -- -h"),
        ("run -m a.b -c", "-u -m a.b -c"),
        ("run package", "-u package"),
        ("run marked", "-u marked"),
    ] {
        assert_eq!(sandbox.run(words).exits(0).stdout, format!("[0] {expected}\n"));
    }
    sandbox
        .run("run --no-python script")
        .exits(2)
        .says_once("could not start `./script`: Permission denied");
    sandbox.run("run --nproc-per-node 3 missing").exits(2).says_once("could not start `missing`");
}

#[test]
fn output_is_whole_lines_and_is_kept_for_each_rank_and_run() {
    let sandbox = Sandbox::new();
    let script = "printf a$RANK; sleep 0.1; echo b; echo problem >&2; printf unfinished";
    for run in 1..=2 {
        let done = sandbox
            .shell("--nproc-per-node 2 --run-dir r", script)
            .start()
            .finish()
            .exits(0)
            .says_once("[1] problem\n");
        assert_eq!(done.sorted_lines(), ["[0] a0b", "[0] unfinished", "[1] a1b", "[1] unfinished"]);
        let log = sandbox.text(&format!("r/logs/run-{run}/rank-1.log"));
        assert!(
            ["a1b\n", "problem\n", "unfinished\n"].iter().all(|line| log.contains(line)),
            "{log}"
        );
    }
}

#[test]
fn a_flood_of_output_arrives_complete() {
    let done = Sandbox::new()
        .shell("--nproc-per-node 3", "yes 0123456789012345678901234567890$RANK | head -n 400000")
        .start()
        .finish()
        .exits(0);
    for rank in 0..3 {
        let line = format!("[{rank}] 0123456789012345678901234567890{rank}");
        assert_eq!(done.stdout.lines().filter(|found| *found == line).count(), 400_000);
    }
}

#[test]
fn a_stalled_or_closed_stdout_does_not_hold_up_a_stop() {
    for is_closed in [false, true] {
        let sandbox = Sandbox::new();
        let script = format!(
            "trap 'echo > saved; exit' USR1; yes 0123456789 | head -n 3000000; echo > up; {IDLE}"
        );
        let mut child = sandbox
            .shell("--run-dir r", &script)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let _unread = child.stdout.take().filter(|_| !is_closed);
        let job = Running::adopt(child);
        sandbox.line("up");
        job.signal(Signal::SIGUSR1);
        job.finish().exits(75);
        assert_eq!(sandbox.text("saved"), "\n");
        assert_eq!(sandbox.read("r/logs/run-1/rank-0.log").len(), 33_000_000);
    }
}

/// Each rank leaves a descendant that has escaped its group, its session and its parent.
const WITH_DAEMON: &str = "(setsid sh -c 'trap \"\" TERM; echo $$ > daemon$RANK; exec sleep 120' &); echo $$ > worker$RANK";

fn family(sandbox: &Sandbox, ranks: usize) -> Vec<i32> {
    (0..ranks)
        .flat_map(|rank| ["daemon", "worker"].map(|name| sandbox.pid(&format!("{name}{rank}"))))
        .collect()
}

#[test]
fn a_failure_ends_every_worker_and_is_reported_last() {
    let sandbox = Sandbox::new();
    let script = format!(
        "{WITH_DAEMON}; [ $RANK = 0 ] && trap '' TERM; trap 'echo first >&2; echo last words >&2; exit 7' USR2; echo > up$RANK; {IDLE}"
    );
    let job = sandbox.shell("--nproc-per-node 3", &script).start();
    let pids = family(&sandbox, 3);
    (0..3).for_each(|rank| drop(sandbox.line(&format!("up{rank}"))));
    signal(pids[3], Signal::SIGUSR2);
    let done = job.finish().exits(1).says_once("error: rank 1 on ");
    assert!(
        done.stderr.ends_with(
            "exited with status 7\n  its last lines of stderr:\n  | first\n  | last words\n"
        ),
        "{}",
        done.stderr
    );
    assert!(!pids.into_iter().any(is_alive));
}

#[test]
fn a_death_by_signal_is_a_failure_when_the_job_is_not_stopping() {
    let sandbox = Sandbox::new();
    for name in ["TERM", "SEGV", "KILL"] {
        let script = format!("ulimit -c 0; [ $RANK = 1 ] && kill -{name} $$; {IDLE}");
        sandbox
            .shell("--nproc-per-node 2", &script)
            .start()
            .finish()
            .exits(1)
            .says_once(&format!("was killed by SIG{name}"));
    }
    sandbox.shell("", "exit 2").start().finish().exits(2);
}

#[test]
fn what_a_crashed_worker_leaves_gets_term_before_kill() {
    let sandbox = Sandbox::new();
    let script = format!(
        "(trap 'echo TERM > told; exit' TERM; echo > up; {IDLE}) & until [ -s up ]; do sleep 0.05; done; kill -KILL $$"
    );
    sandbox.shell("", &script).start().finish().exits(1);
    assert_eq!(sandbox.text("told"), "TERM\n");
}

#[test]
fn nothing_outlives_an_agent_that_gets_sigkill() {
    let sandbox = Sandbox::new();
    let job = sandbox.shell("--nproc-per-node 2", &format!("{WITH_DAEMON}; {IDLE}")).start();
    let pids = family(&sandbox, 2);
    job.signal(Signal::SIGKILL);
    wait_for("the workers' trees to go", || (!pids.iter().copied().any(is_alive)).then_some(()));
}

#[test]
fn nothing_outlives_a_keeper_that_gets_sigkill() {
    let sandbox = Sandbox::new();
    let job = sandbox
        .shell("--nproc-per-node 2", &format!("echo $PPID > keeper$RANK; {WITH_DAEMON}; {IDLE}"))
        .start();
    let pids = family(&sandbox, 2);
    signal(sandbox.pid("keeper1"), Signal::SIGKILL);
    job.finish().exits(1).says_once("lost the ddpl process that watched it");
    assert!(!pids.into_iter().any(is_alive));
}

#[test]
fn nothing_outlives_a_job_that_finishes() {
    let sandbox = Sandbox::new();
    sandbox
        .shell("", &format!("{WITH_DAEMON}; until [ -s daemon0 ]; do sleep 0.05; done"))
        .start()
        .finish()
        .exits(0);
    assert!(!family(&sandbox, 1).into_iter().any(is_alive));
}

#[test]
fn the_notice_waits_until_the_worker_has_a_handler() {
    let sandbox = Sandbox::new();
    let script = format!(
        "echo > up; until [ -e go ]; do sleep 0.05; done; sleep 0.5; trap 'echo saved; exit' USR2; {IDLE}"
    );
    let job = sandbox.shell("--nproc-per-node 2 --notice-signal USR2", &script).start();
    sandbox.line("up");
    job.signal(Signal::SIGUSR1);
    job.wait_for_stderr("stopping: got SIGUSR1");
    sandbox.write("go", "");
    assert_eq!(job.finish().exits(75).sorted_lines(), ["[0] saved", "[1] saved"]);
}

#[test]
fn a_worker_without_a_handler_is_left_to_finish() {
    let sandbox = Sandbox::new();
    let job =
        sandbox.shell("", "echo > up; until [ -e go ]; do sleep 0.05; done; sleep 0.5").start();
    sandbox.line("up");
    job.signal(Signal::SIGUSR1);
    job.wait_for_stderr("no worker handles SIGUSR1 so far");
    sandbox.write("go", "");
    job.finish().exits(0);
}

#[test]
fn a_notice_that_reaches_the_worker_directly_is_not_sent_again() {
    let sandbox = Sandbox::new();
    let script = format!(
        "trap 'echo saving; sleep 1; done=1' USR1; echo $PPID > keeper; echo $$ > worker; {}",
        IDLE.replace("sleep 0.05", "sleep 0.05; [ $done ] && exit 0")
    );
    let job = sandbox.shell("", &script).start();
    // As Slurm does when it tracks processes by their parents.
    [sandbox.pid("worker"), sandbox.pid("keeper")]
        .into_iter()
        .rev()
        .for_each(|pid| signal(pid, Signal::SIGUSR1));
    job.signal(Signal::SIGUSR1);
    job.finish().exits(75).says_once("saving");
}

#[test]
fn term_and_int_end_workers_that_cannot_save() {
    // ddpl rightly ignores a hang-up if the tests run under nohup.
    #[allow(unsafe_code)]
    // SAFETY: no handler is installed.
    unsafe { nix::sys::signal::signal(Signal::SIGHUP, nix::sys::signal::SigHandler::SigDfl) }
        .unwrap();
    for (stop, code, trap) in [
        (Signal::SIGTERM, 143, ":"),
        (Signal::SIGINT, 130, ":"),
        (Signal::SIGHUP, 129, ":"),
        (Signal::SIGTERM, 143, "trap '' TERM"),
    ] {
        let sandbox = Sandbox::new();
        let job = sandbox.shell("", &format!("{trap}; echo $$ > worker; exec sleep 120")).start();
        let worker = sandbox.pid("worker");
        job.signal(stop);
        assert!(!job.finish().exits(code).stderr.contains("error"));
        assert!(!is_alive(worker));
    }
}

#[test]
fn a_second_term_forces_nothing_and_a_second_ctrl_c_kills() {
    for (stop, code, saves) in [(Signal::SIGTERM, 143, true), (Signal::SIGINT, 130, false)] {
        let sandbox = Sandbox::new();
        let save =
            format!("echo > saving; sleep {}; echo saved; exit", if saves { 3 } else { 120 });
        let job = sandbox.shell("", &format!("trap '{save}' USR1; echo > up; {IDLE}")).start();
        sandbox.line("up");
        job.signal(stop);
        sandbox.line("saving");
        job.signal(stop);
        assert_eq!(job.finish().exits(code).stdout.contains("saved"), saves);
    }
}

#[test]
fn a_run_directory_with_results_refuses_another_command() {
    let sandbox = Sandbox::new();
    sandbox.run("run --run-dir r mistyped").exits(2);
    sandbox.shell("--run-dir r", "echo > $DDPL_RUN_DIR/result").start().finish().exits(0);
    sandbox.run("run --run-dir r true").exits(2).says_once("`program` was");
    sandbox.run("run --run-dir r --allow-changes true").exits(0);
}

#[test]
fn a_notice_that_misses_the_agent_still_stops_the_job() {
    let script =
        format!("trap 'echo > $DDPL_RUN_DIR/saved; exit 0' USR1; kill -USR1 $PPID $$; {IDLE}");
    Sandbox::new().shell("", &script).start().finish().exits(75).says_once("pass --run-dir");
}

#[test]
fn a_crash_that_the_clean_up_causes_is_not_the_first_cause() {
    let script = format!(
        "[ $RANK = 0 ] || {{ trap 'kill -9 $$' TERM; echo > up; {IDLE}; }}; until [ -e up ]; do sleep 0.05; done; exit 3"
    );
    Sandbox::new()
        .shell("--nproc-per-node 2", &script)
        .start()
        .finish()
        .exits(1)
        .says_once("exited with status 3");
}

#[test]
fn a_rank_that_outstays_the_others_is_named() {
    let script = format!("[ $RANK = 1 ] || {{ {IDLE}; }}");
    let done =
        Sandbox::new().shell("--nproc-per-node 3 --exit-timeout 1s", &script).start().finish();
    let report = done.exits(1).stderr;
    assert!(report.contains("error: ranks 0, 2 on"), "{report}");
    assert!(report.contains("had not exited 1.0s after rank 1"), "{report}");
}

#[test]
fn a_single_workers_prompt_is_shown_at_once_and_ddpl_starts_a_line_of_its_own() {
    let sandbox = Sandbox::new();
    let job = sandbox.shell("", &format!("printf 'one\\n(Pdb) ' >&2; {IDLE}")).start();
    job.wait_for_stderr("[0] one\n[0] (Pdb) ");
    job.signal(Signal::SIGINT);
    assert!(job.finish().stderr.starts_with("[0] one\n[0] (Pdb) \nddpl "));
}

#[test]
fn one_of_several_workers_bars_becomes_whole_lines_in_a_log() {
    let sandbox = Sandbox::new();
    let script = "[ $RANK = 0 ] && exit; printf '\\r0%%' >&2; until [ -e go ]; do sleep 0.05; done; \
        printf '\\r50%%' >&2; sleep 0.1; printf '\\r100%%\\nnext\\n' >&2";
    let job = sandbox.shell("--nproc-per-node 2", script).start();
    job.wait_for_stderr("[1] 0%\n");
    sandbox.write("go", "");
    assert_eq!(job.finish().exits(0).stderr, "[1] 0%\n[1] 100%\n[1] next\n");
}

/// Slurm signals a task's processes one by one, children first.
#[test]
fn a_worker_that_saves_and_exits_before_its_keeper_is_signalled_has_not_finished() {
    let sandbox = Sandbox::new();
    let script =
        format!("trap '(sleep 0.05; kill -USR1 $PPID) & exit 0' USR1; kill -USR1 $$; {IDLE}");
    sandbox.shell("", &script).start().finish().exits(75);
    sandbox.shell("", "trap 'exit 3' USR1; exit 0").start().finish().exits(0);
}
