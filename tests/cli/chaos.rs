//! Random kills of a real training job's processes.

use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::step::Step;
use crate::support::{ENDLESS, Running, Sandbox, Start, wait_for};

const KILLS: usize = 200;
const TRAIN: &str = "train c.toml --set train.device=cpu --max-restarts 1000";

fn launch(sandbox: &Sandbox, options: &str) -> [Running; 2] {
    let step = Step::new(2);
    [0, 1].map(|node| step.task(sandbox.ddpl(&format!("{TRAIN} {options}")), node).start())
}

fn is_saving(sandbox: &Sandbox) -> bool {
    sandbox.names_in("r/checkpoints").iter().any(|name| name.starts_with(".ddpl-partial"))
}

#[test]
fn two_hundred_kills_change_no_bit() {
    let (sandbox, mut dice) = (Sandbox::new(), fastrand::Rng::with_seed(1));
    let endless = format!("--run-dir r --checkpoint-every 5ms {ENDLESS}");
    let count = |event| sandbox.events("r", event).len();
    let (mut agents, mut starts, mut kills_in_saves) = (launch(&sandbox, &endless), 0, 0);
    for _ in 0..KILLS {
        starts = wait_for("a start", || Some(count("workers_started")).filter(|&now| now > starts));
        let trainers = wait_for("trainers", || (0..4).map(|rank| sandbox.trainer(rank)).collect());
        let (trainers, keepers): (Vec<_>, _) = (trainers, sandbox.processes("worker-keeper"));
        let victim = match dice.u8(..20) {
            0 | 1 => agents[0].pid(),
            2 => agents[1].pid(),
            3 | 4 => dice.choice(keepers).unwrap(),
            5..=10 => trainers[0],
            _ => dice.choice(trainers).unwrap(),
        };
        if dice.bool() {
            sleep(Duration::from_millis(dice.u64(..40)));
        } else {
            // A file that the last kill left is gone by the time of a new save.
            let saves = count("saved");
            wait_for("a save", || (count("saved") > saves).then_some(()));
            kills_in_saves += usize::from((0..100_000).any(|_| is_saving(&sandbox)));
        }
        kill(Pid::from_raw(victim), Signal::SIGKILL).unwrap();
        if agents.iter().any(|agent| agent.pid() == victim) {
            for code in agents.map(|agent| agent.finish().code) {
                assert!(matches!(code, None | Some(75)), "{code:?}");
            }
            wait_for("every process to go", || sandbox.processes("").is_empty().then_some(()));
            starts = count("workers_started");
            agents = launch(&sandbox, &endless);
        }
    }
    assert!(kills_in_saves > KILLS / 4, "{kills_in_saves}");
    wait_for("a start", || (count("workers_started") > starts).then_some(()));
    agents[0].signal(Signal::SIGINT);
    agents.into_iter().for_each(|agent| drop(agent.finish().exits(130)));

    let saved = sandbox.events("r", "saved").pop().unwrap()["step"].as_u64().unwrap();
    for run_dir in ["r", "unbroken"] {
        let options = format!("--run-dir {run_dir} --set train.steps={}", saved + 40);
        launch(&sandbox, &options).into_iter().for_each(|agent| drop(agent.finish().exits(0)));
    }
    println!("{saved} steps, {} runs, {kills_in_saves} kills in saves", count("run_started"));
    assert!(sandbox.read("r/model.safetensors") == sandbox.read("unbroken/model.safetensors"));
    assert!(sandbox.reported_steps("r").is_sorted_by(|a, b| a < b));
    assert!(sandbox.processes("").is_empty() && !is_saving(&sandbox));
}
