//! Random faults at random moments. `SEEDS=100000 cargo test --release chaos` runs more of them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::network::{Route, SimulatedNetwork};
use super::world::{AGENTS, Bug, COMPLETING, World};
use crate::cluster::slurm::controller::{JobState, JobStatus};
use crate::job::failure;
use crate::job::protocol::ProcessState;
use crate::job::signal::Signal;
use crate::record::events::RunOutcome;

const QUICK_SEEDS: u64 = 3000;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Returns whether it was a fault, and not just a reason to stop.
fn disturb(world: &mut World) -> bool {
    let (agent, follower) = (world.network.below(AGENTS), 1 + world.network.below(AGENTS - 1));
    let victim = world.workers.len().checked_sub(1 + world.network.below(4));
    let is_running = world.slurm.phase == JobState::Running;
    let kind = world.network.below(24);
    match (kind, victim) {
        (0, _) => world.signal(agent, Signal::USR1),
        (1, _) => world.signal_all(Signal::USR1),
        (2, _) => world.signal_all(Signal::TERM),
        (3, _) => world.cancel(),
        (4, _) => {
            world.slurm.preempted = true;
            world.signal_all(Signal::TERM);
        }
        (5, _) if is_running => {
            world.slurm = JobStatus { requeues: 1, ..COMPLETING };
            world.signal_all(Signal::TERM);
        }
        (6, _) => world.is_slurm_silent = !world.is_slurm_silent,
        (7, _) => world.signal(agent, Signal::INT),
        (8..=11, Some(worker)) => world.exit(worker, failure::WorkerStatus::Signal(Signal::KILL)),
        (12, Some(worker)) => {
            let code = world.network.pick(&[1, 1, 2]);
            world.exit(worker, failure::WorkerStatus::Code(code));
        }
        (13 | 14, Some(worker)) => {
            let state = world.network.pick(&[
                ProcessState::Ordinary,
                ProcessState::Stopped,
                ProcessState::InKernel,
            ]);
            world.freeze(worker, state);
        }
        (15, _) => world.kill_agent(agent, false),
        (16, _) => world.kill_agent(agent, true),
        (17, _) => world.network.cut(Route::Up(follower)),
        (18, _) => world.network.cut(Route::Down(follower)),
        (19, _) => {
            [Route::Up, Route::Down].into_iter().for_each(|way| world.network.cut(way(follower)))
        }
        (20 | 21, _) => world.heal(),
        (22, _) => world.is_disk_full = !world.is_disk_full,
        (23, _) => world.save_time = world.network.up_to(seconds(100)),
        _ => {}
    }
    kind > 6
}

fn play(seed: u64, bug: Option<Bug>) -> World {
    let mut dice = SimulatedNetwork::new(!seed, std::time::Instant::now());
    let mut world = World::new(seed, |settings| {
        settings.agent_nodes = dice.pick(&[[0, 1, 2], [0, 1, 2], [0, 1, 1], [0, 0, 1]]).into();
        settings.nodes.truncate(settings.agent_nodes[AGENTS - 1] + 1);
        settings.options.max_restarts = dice.pick(&[0, 1, 3]);
        settings.options.nodes = dice.pick(&[None, Some(1), Some(2)]).map(|least| least..=3);
        settings.options.checkpoint_every = seconds(dice.pick(&[1, 5, 600]));
        settings.options.hang_timeout = seconds(20);
        settings.options.exit_timeout = seconds(120);
    });
    world.bug = bug;
    world.end = seconds(dice.pick(&[60, 240]));
    world.total_steps = dice.pick(&[10, 60, u64::MAX]);
    world.saves_in_background = dice.pick(&[false, true]);
    world.waits_for_kill = dice.pick(&[false, true]);
    world.network.longest_delay = Duration::from_millis(dice.pick(&[1, 50, 900]));
    let mut has_faults = false;
    for _ in 0..dice.below(7) {
        let longest = dice.pick(&[0, 1, 3, 12]);
        world.run(dice.up_to(seconds(longest)));
        has_faults |= disturb(&mut world);
    }
    world.play_out();
    if !has_faults {
        let is_clean = world.conclusion.as_ref().is_none_or(|end| end.error.is_none())
            && !world.exit_codes[1..].iter().any(|&code| code != world.exit_codes[0])
            && world.starts.len() <= 1;
        let has_finished_a_rank =
            world.workers.iter().any(|worker| worker.step == world.total_steps);
        let is_kept = has_finished_a_rank || !world.is_over() || world.has_lost_no_step();
        world.violations.extend((!is_clean).then_some("a false alarm"));
        world.violations.extend((!is_kept).then_some("a stop lost steps"));
    }
    world
}

#[test]
fn chaos_breaks_no_rule() {
    let seeds = std::env::var("SEEDS").map_or(QUICK_SEEDS, |count| count.parse().unwrap());
    let mut seen = BTreeMap::<String, u64>::new();
    for seed in 0..seeds {
        let world = play(seed, None);
        assert_eq!(world.violations, [""; 0], "seed {seed}: {:.2000}", world.warnings.join("\n"));
        let outcome = world.conclusion.map(|end| end.outcome);
        let mut count = |what: String| *seen.entry(what).or_default() += 1;
        count(outcome.map_or("no conclusion".into(), |outcome: RunOutcome| format!("{outcome:?}")));
        for pair in world.starts.windows(2) {
            count(if pair[1].1 < pair[0].1 { "shrinks" } else { "restarts" }.into());
        }
    }
    println!("{seen:?}");
    assert!(seen.len() >= 7, "some ways to go were never taken: {seen:?}");
}

#[test]
fn each_planted_bug_is_caught() {
    for (bug, violation) in [
        (Bug::RequeuesTwice, "requeued twice"),
        (Bug::RequeuesWithoutIncomplete, "a cancelled job came back"),
        (Bug::HoldHidesTheHighestStep, "ranks saved different steps"),
        (Bug::LeaseRenewsItself, "two groups were alive"),
        (Bug::RestartsBeforeWorkersAreGone, "two groups were alive"),
        (Bug::NeverKills, "an agent exited before its workers"),
        (Bug::WaitsForScontrolForEver, "the job neither ended nor went on"),
    ] {
        let is_caught = |seed| play(seed, Some(bug)).violations.contains(&violation);
        assert!((0..10 * QUICK_SEEDS).any(is_caught), "{bug:?}");
    }
}
