//! Milestones, bests and divergence, through the leader and three agents.

use std::time::Duration;

use ddpl_shared::error::ErrorKind;
use ddpl_shared::run_dir::kept::{KeepRules, ScoreRule};

use super::world::{MINUTE, World};
use crate::job::failure::WorkerStatus;
use crate::job::leader::MarkChange;
use crate::job::signal::Signal;

const STEPS: u64 = 300;

/// Periodic saves and copies get in the way of those that are kept.
fn keeping(seed: u64) -> World {
    let mut world = World::new(seed, |settings| {
        let best = seed.is_multiple_of(2).then(|| ScoreRule { name: "loss".into(), is_max: false });
        settings.options.keep = KeepRules { newest: None, every: Some(20), best };
        settings.options.checkpoint_every = Duration::from_secs([2, 600][seed as usize % 5 / 3]);
        settings.options.copy_every = Some(Duration::from_secs(1));
        settings.options.max_restarts = 3;
    });
    (world.total_steps, world.memory.is_used) = (STEPS + 1, seed % 4 < 2);
    world.save_time = Duration::from_secs([1, 20][seed as usize % 3 / 2]);
    world
}

/// The milestones and the bests, as the marks stand at the end.
fn marked(world: &World) -> [Vec<u64>; 2] {
    let [mut milestones, mut bests] = [Vec::new(), Vec::new()];
    for (step, change) in &world.marks {
        bests.retain(|best| best != step);
        if let MarkChange::Keep { is_milestone, best } = change {
            milestones.extend((*is_milestone && !milestones.contains(step)).then_some(*step));
            bests.extend(best.as_ref().map(|best| best.step));
        }
    }
    bests.sort();
    [milestones, bests]
}

#[test]
fn every_milestone_and_best_is_saved_at_its_very_step() {
    for seed in 0..120 {
        let mut world = keeping(seed);
        if seed >= 60 {
            let moment = world.network.up_to(2 * MINUTE);
            let victim = world.run(Duration::from_secs(5) + moment).of_rank(seed as u32 % 6);
            world.exit(victim, WorkerStatus::Code(1));
        }
        assert_eq!(world.finish(), (0, 0), "seed {seed}");
        let mut lowest = f64::INFINITY;
        let improves = |step: &u64| {
            let loss = (world.loss)(*step).filter(|&loss| loss < lowest && seed.is_multiple_of(2));
            loss.inspect(|&loss| lowest = loss).is_some()
        };
        let bests = Vec::from_iter((1..=STEPS + 1).filter(improves));
        let expected = [Vec::from_iter((20..=STEPS).step_by(20)), bests];
        assert_eq!(marked(&world), expected, "seed {seed}");
        for step in expected.concat().into_iter().filter(|&step| step <= STEPS) {
            let writers = world.workers.iter().filter(|worker| worker.written.contains(&step));
            let is_saved = world.memory.published.contains(&step) || writers.count() >= 6;
            assert!(is_saved, "seed {seed}: step {step}");
        }
    }
}

#[test]
fn a_milestone_does_not_wait_long_for_a_save_in_the_background() {
    let mut world = keeping(3);
    (world.saves_in_background, world.save_time) = (true, MINUTE);
    assert_eq!(world.finish(), (0, 0));
    assert!(world.elapsed() < 10 * MINUTE && marked(&world)[0].len() > 2);
}

#[test]
fn a_best_that_could_not_be_saved_is_none() {
    let mut world = keeping(2);
    world.is_disk_full = true;
    assert_eq!(world.finish(), (0, 0));
    assert!(marked(&world)[1].iter().all(|&step| step > STEPS));
}

#[test]
fn a_divergence_ends_the_job_for_good_whatever_else_happens() {
    for seed in (0..200).filter(|seed| seed % 4 < 2) {
        let mut world = keeping(seed);
        world.memory.diverges_at = Some(50);
        while world.workers.first().is_none_or(|worker| worker.step < 52) && !world.is_over() {
            world.run(Duration::from_millis(500));
        }
        match seed / 4 % 3 {
            0 => world.signal_all(Signal::USR1),
            1 => world.exit(0, WorkerStatus::Code(1)),
            _ => {}
        }
        assert_eq!(world.finish(), (1, 0), "seed {seed}");
        let error = world.conclusion.as_ref().and_then(|end| end.error.as_ref());
        assert_eq!(error.map(|error| error.kind), Some(ErrorKind::Diverged), "seed {seed}");
        assert!(world.memory.published.iter().all(|&step| step < 50), "seed {seed}");
    }
}
