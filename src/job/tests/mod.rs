//! Each way of stopping, through the leader and three agents.

mod world;

use std::time::Duration;

use self::world::{AGENTS, LIMIT, RUNNING, World};
use super::failure;
use super::leader::Settings;
use super::leader::requeue::Mode;
use super::signal::Signal;
use crate::cluster::slurm::controller::{Phase, Silence, Status};

const MINUTE: Duration = Duration::from_secs(60);
const COMPLETING: Status = Status { phase: Phase::Completing, ..RUNNING };

fn after_a_minute(seed: u64, adjust: impl FnOnce(&mut Settings)) -> World {
    let mut world = World::new(seed, adjust);
    world.run(MINUTE);
    world
}

#[track_caller]
fn assert_no_step_lost(world: &World) {
    assert!(world.saves.iter().all(|saves| *saves == world.saves[0]), "{:?}", world.saves);
    assert_eq!(world.last_steps().map(Some), [world.saves[0].last().copied(); world::RANKS]);
}

#[test]
fn ranks_save_the_same_steps_whenever_and_wherever_the_notice_comes() {
    for seed in 0..500 {
        let mut world =
            World::new(seed, |settings| settings.checkpoint_every = Duration::from_secs(3));
        world.saves_in_background = seed % 2 == 0;
        let moment = world.up_to(Duration::from_secs(20));
        world.run(moment).signal(seed as usize % AGENTS, Signal::USR1);
        let moment = world.up_to(Duration::from_secs(3));
        world.run(moment).signal_all(Signal::USR2);
        assert_eq!(world.finish(), (75, 1), "seed {seed}");
        assert!(!world.requeues[0].1, "seed {seed}: requeued before the workers were gone");
        assert_no_step_lost(&world);
    }
}

#[test]
fn a_term_means_what_slurm_says() {
    let silent = Err(Silence::Failed(String::new()));
    for (slurm, expected) in [
        (Ok(Status { preempted: true, ..RUNNING }), (75, 1)),
        (Ok(Status { requeues: 1, ..COMPLETING }), (75, 0)),
        (Ok(COMPLETING), (143, 0)),
        (Ok(Status { preempted: true, ..COMPLETING }), (143, 0)),
        (Ok(Status { hit_time_limit: true, ..COMPLETING }), (143, 0)),
        (Ok(RUNNING), (143, 0)),
        (silent, (143, 0)),
    ] {
        for seed in 0..20 {
            let mut world = after_a_minute(seed, |_| {});
            world.slurm = slurm.clone();
            world.signal_all(Signal::TERM);
            world.run(Duration::from_secs(1)).signal_all(Signal::TERM);
            assert_eq!(world.finish(), expected, "{slurm:?}");
            assert_no_step_lost(&world);
        }
    }
}

#[test]
fn a_term_close_to_the_limit_is_a_warning_even_if_slurm_is_silent() {
    for slurm in [Ok(RUNNING), Err(Silence::Failed(String::new()))] {
        let mut world = World::new(0, |_| {});
        world.run(LIMIT - 5 * MINUTE).slurm = slurm;
        world.signal_all(Signal::TERM);
        assert_eq!(world.finish(), (75, 1));
    }
}

#[test]
fn a_query_that_fails_is_repeated() {
    let mut world = after_a_minute(0, |_| {});
    world.slurm = Err(Silence::Failed(String::new()));
    world.signal_all(Signal::TERM);
    world.run(Duration::from_secs(10)).slurm = Ok(Status { preempted: true, ..RUNNING });
    assert_eq!(world.finish(), (75, 1));
}

#[test]
fn a_cancel_at_any_moment_of_a_stop_is_final() {
    for seed in 0..200 {
        let mut world = after_a_minute(seed, |_| {});
        world.signal_all(Signal::USR1);
        let moment = world.up_to(Duration::from_secs(15));
        if world.run(moment).requeues.is_empty() {
            world.slurm = Ok(COMPLETING);
            world.signal_all(Signal::TERM);
            assert_eq!(world.finish().0, 143, "seed {seed}");
            assert_no_step_lost(&world);
        }
    }
}

#[test]
fn the_timer_follows_a_limit_that_is_changed() {
    let mut world = after_a_minute(0, |_| {});
    world.end = LIMIT / 3;
    world.run(LIMIT / 3 - 3 * MINUTE - Duration::from_secs(1));
    assert_eq!(world.saves[0].len(), 1, "only the periodic save so far");
    assert_eq!(world.finish(), (75, 1));
    assert!(world.requeues[0].0 < world.end);
    assert_no_step_lost(&world);
}

#[test]
fn an_inherited_restart_count_is_corrected_by_slurm() {
    let mut world = World::new(0, |settings| settings.job.as_mut().unwrap().requeues = 100);
    assert_eq!(world.finish(), (75, 1));
}

#[test]
fn a_save_that_outlasts_the_limit_does_not_cost_the_requeue() {
    let mut world = World::new(0, |settings| settings.checkpoint_every = 2 * LIMIT);
    world.save_time = 5 * MINUTE;
    assert_eq!(world.finish(), (75, 1));
    let (when, were_workers_alive) = world.requeues[0];
    assert!(were_workers_alive && (LIMIT - MINUTE..LIMIT).contains(&when));
}

#[test]
fn a_stop_at_the_last_step_is_no_stop() {
    let mut world = World::new(0, |_| {});
    world.total_steps = 1;
    world.signal_all(Signal::USR1);
    assert_eq!(world.finish(), (0, 0));
}

#[test]
fn requeues_have_limits() {
    let stop = |adjust: fn(&mut Settings)| {
        let mut world = after_a_minute(0, adjust);
        world.signal_all(Signal::USR1);
        world.finish()
    };
    assert_eq!(stop(|settings| settings.policy.mode = Mode::Never), (1, 0));
    assert_eq!(stop(|settings| settings.policy.max_requeues = Some(0)), (1, 0));
    assert_eq!(stop(|settings| settings.history.idle_runs = 2), (75, 1));
    assert_eq!(
        stop(|settings| (settings.history.idle_runs, settings.history.highest_saved) =
            (1, Some(1 << 20))),
        (75, 1)
    );
    assert_eq!(
        stop(|settings| (settings.history.idle_runs, settings.history.highest_saved) =
            (2, Some(1 << 20))),
        (1, 0)
    );
    assert_eq!(stop(|settings| settings.job = None), (75, 0));
}

#[test]
fn a_crash_ends_the_job_unless_it_was_stopping_anyway() {
    for (is_stopping, code, expected) in [(false, 1, (1, 0)), (true, 1, (75, 1)), (true, 2, (2, 0))]
    {
        let mut world = after_a_minute(0, |_| {});
        world.save_time = MINUTE;
        if is_stopping {
            world.signal_all(Signal::USR1);
        }
        world.run(Duration::from_secs(5)).exit(3, failure::Status::Code(code));
        assert_eq!(world.finish(), expected);
        assert!(world.conclusion.unwrap().error.unwrap().text.starts_with("rank 3 on n1 exited"));
    }
}

#[test]
fn a_kill_is_reported_and_not_the_exits_that_it_causes() {
    for seed in 0..50 {
        let mut world = after_a_minute(seed, |_| {});
        world.exit(0, failure::Status::Code(1));
        world.exit(5, failure::Status::Signal(Signal::KILL));
        assert_eq!(world.finish(), (1, 0));
        assert!(
            world.conclusion.unwrap().error.unwrap().text.starts_with("rank 5 on n2 was killed"),
            "seed {seed}"
        );
    }
}
