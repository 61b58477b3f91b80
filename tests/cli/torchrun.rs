//! Command lines that were written for torchrun.

use std::collections::HashMap;

use crate::support::{Finished, Sandbox, Start};

const TALK: &str = "echo out$RANK; echo err$RANK >&2";

fn environment(done: &Finished, rank: u32) -> HashMap<&str, &str> {
    let prefix = format!("[{rank}] ");
    done.stdout.lines().filter_map(|line| line.strip_prefix(&prefix)?.split_once('=')).collect()
}

#[track_caller]
fn assert_has(done: &Finished, rank: u32, expected: &str) {
    for (name, value) in expected.split(' ').map(|pair| pair.split_once('=').unwrap()) {
        assert_eq!(environment(done, rank).get(name), Some(&value), "{name}");
    }
}

#[test]
fn flags_may_have_underscores_be_repeated_or_come_from_variables() {
    let sandbox = Sandbox::new();
    let expected =
        "WORLD_SIZE=2 MASTER_ADDR=::1 MASTER_PORT=29400 TORCHELASTIC_RUN_ID=x ROLE_NAME=r";
    for flags in [
        "--nnodes=1:4 --nproc_per_node 5 --nproc_per_node=2 --rdzv_endpoint [::1]:29400 --rdzv_id x --role r",
        "--nnode 1 --nproc 2 --node_rank 0 --master_addr=[::1] --master_port 29400 --rdzv-id=x --role=r",
        "--nproc-per-node 2 --local-addr ::1 --master-port 29400 --rdzv-id x --role r --monitor_interval 5",
    ] {
        assert_has(&sandbox.run(&format!("run {flags} --no_python env")).exits(0), 1, expected);
    }
    let mut command = sandbox.ddpl("run --role r env");
    command.envs([
        ("PET_NPROC_PER_NODE", "2"),
        ("PET_RDZV_ENDPOINT", "[::1]:29400"),
        ("PET_RDZV_ID", "x"),
    ]);
    command.envs([("PET_ROLE", "loses"), ("PET_STANDALONE", "0"), ("PET_NO_PYTHON", "1")]);
    assert_has(&command.start().finish().exits(0), 1, expected);
}

#[test]
fn only_a_static_endpoint_is_where_the_workers_meet() {
    for flags in ["--rdzv-backend c10d", "--standalone"] {
        let done =
            Sandbox::new().run(&format!("run {flags} --rdzv-endpoint elsewhere:1 --master-addr elsewhere --master-port 1 env")).exits(0);
        assert_has(&done, 0, "MASTER_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo");
        assert_ne!(environment(&done, 0)["MASTER_PORT"], "1");
    }
}

#[test]
fn what_cannot_be_done_is_said() {
    let sandbox = Sandbox::new();
    sandbox
        .run("run --nnodes 2 true")
        .exits(2)
        .says_once("--nnodes is 2, but ddpl runs on 1 node(s)");
    sandbox.run("run --nnodes 3:2 true").exits(2).says_once("MIN:MAX");
    sandbox.run("run --logs-specs mine true").exits(2).says_once("Python plugin");
    sandbox.run("run -r 4 true").exits(2).says_once("3 (both)");
    sandbox.run("run -m --no-python x").exits(2).says_once("exclude each other");
}

#[test]
fn the_older_launcher_passes_the_local_rank_first() {
    let sandbox = Sandbox::new();
    std::os::unix::fs::symlink("/bin/echo", sandbox.path("bin/python3")).unwrap();
    for (words, expected) in [
        ("a.py --use-env", "-u a.py --local-rank=1 --use-env"),
        ("-m a.b", "-u -m a.b --local-rank=1"),
        ("--use_env a.py x", "-u a.py x"),
    ] {
        let done = sandbox.run(&format!("launch --nproc_per_node=2 {words}")).exits(0);
        assert_eq!(done.sorted_lines()[1], format!("[1] {expected}"));
    }
}

#[test]
fn a_virtual_local_rank_sees_one_gpu() {
    let sandbox = Sandbox::new();
    let done = sandbox
        .ddpl("run --virtual-local-rank env")
        .env("CUDA_VISIBLE_DEVICES", "4,7")
        .start()
        .finish();
    assert_has(&done, 1, "RANK=1 LOCAL_RANK=0 CUDA_VISIBLE_DEVICES=7 DDPL_GPU=0");
}

#[test]
fn streams_are_redirected_teed_and_filtered() {
    let sandbox = Sandbox::new();
    let flags = "--nproc-per-node 3 --rdzv-id id --log-dir l -r 3 -t 0:1,1:3,2:3 --local-ranks-filter 0,1 \
        --log-line-prefix-template ${role_name}/${local_rank}/${other}:";
    let done = sandbox.shell(flags, TALK).start().finish().exits(0);
    assert_eq!(done.sorted_lines(), ["default/0/${other}:out0", "default/1/${other}:out1"]);
    let errors: Vec<_> = done.stderr.lines().filter(|line| line.contains(":err")).collect();
    assert_eq!(errors, ["default/1/${other}:err1"]);
    for rank in 0..3 {
        let text = |file| sandbox.text(&format!("l/id_0/attempt_0/{rank}/{file}.log"));
        assert_eq!(
            [text("stdout"), text("stderr")],
            [format!("out{rank}\n"), format!("err{rank}\n")]
        );
    }
}

#[test]
fn output_that_is_redirected_nowhere_is_not_lost() {
    let sandbox = Sandbox::new();
    let done = sandbox.shell("-r 1", TALK).start().finish().exits(0);
    let (_, logs) = done.stderr.trim_end().split_once("the redirected output is in ").unwrap();
    assert_eq!(done.stdout, "");
    assert!(sandbox.text(&format!("{logs}/rank-0.log")).contains("out0\n"));
}

#[test]
fn slurms_variables_describe_the_worker_unless_they_are_kept() {
    let sandbox = Sandbox::new();
    let task = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n1 SLURM_STEP_TASKS_PER_NODE=1 \
        SLURM_NODEID=0 SLURM_LOCALID=0 SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_STEP_NUM_TASKS=1 SLURM_GTIDS=0";
    let run = |flags| {
        let mut command = sandbox.ddpl(&format!("run --nproc-per-node 2 {flags} env"));
        command
            .envs(task.split(' ').map(|pair| pair.split_once('=').unwrap()))
            .start()
            .finish()
            .exits(0)
    };
    assert_has(&run("--keep-slurm-env"), 1, task);
    let done = run("");
    assert_has(&done, 1, "SLURM_PROCID=1 SLURM_LOCALID=1 SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2");
    assert_has(&done, 1, "SLURM_STEP_TASKS_PER_NODE=2 SLURM_GTIDS=0,1");
    assert!(!environment(&done, 1).contains_key("SLURM_NTASKS_PER_NODE"));
}
