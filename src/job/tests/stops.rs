//! Each way of stopping, through the leader and three agents.

use std::time::Duration;

use super::world::{COMPLETING, LIMIT, MINUTE, RUNNING, World};
use crate::cluster::slurm::controller::JobStatus;
use crate::job::leader::LeaderSettings;
use crate::job::options::RequeueMode;
use crate::job::signal::Signal;

#[test]
fn ranks_save_the_same_steps_whenever_and_wherever_the_notice_comes() {
    for seed in 0..500 {
        let mut world =
            World::new(seed, |settings| settings.options.checkpoint_every = Duration::from_secs(3));
        world.saves_in_background = seed % 2 == 0;
        let moment = world.network.up_to(Duration::from_secs(20));
        world.run(moment).signal(seed as usize % 3, Signal::USR1);
        let moment = world.network.up_to(Duration::from_secs(3));
        world.run(moment).signal_all(Signal::USR2);
        assert_eq!(world.finish(), (75, 1), "seed {seed}");
        assert!(!world.requeues[0].1, "seed {seed}: requeued before the workers were gone");
        assert!(world.has_lost_no_step());
    }
}

#[test]
fn the_stop_begins_early_enough_for_a_long_evaluation() {
    for minutes in 3..=7 {
        let mut world = World::new(minutes.into(), |_| {});
        world.evaluation_time = minutes * MINUTE;
        assert_eq!(world.finish(), (75, 1), "{minutes} minutes");
        assert!(!world.requeues[0].1 && world.has_lost_no_step(), "{minutes} minutes");
    }
}

#[test]
fn a_term_means_what_slurm_says() {
    for (slurm, expected) in [
        (Some(JobStatus { preempted: true, ..RUNNING }), (75, 1)),
        (Some(JobStatus { requeues: 1, ..COMPLETING }), (75, 0)),
        (Some(COMPLETING), (143, 0)),
        (Some(JobStatus { preempted: true, ..COMPLETING }), (143, 0)),
        (Some(JobStatus { hit_time_limit: true, ..COMPLETING }), (143, 0)),
        (Some(RUNNING), (143, 0)),
        (None, (143, 0)),
    ] {
        for seed in 0..20 {
            let mut world = World::after_a_minute(seed, |_| {});
            (world.slurm, world.is_squeue_silent) = (slurm.unwrap_or(RUNNING), slurm.is_none());
            world.signal_all(Signal::TERM);
            world.run(Duration::from_secs(1)).signal_all(Signal::TERM);
            assert_eq!(world.finish(), expected, "{slurm:?}");
            assert!(world.has_lost_no_step());
        }
    }
}

#[test]
fn a_term_close_to_the_limit_is_a_warning_even_if_slurm_is_silent() {
    for is_silent in [false, true] {
        let mut world = World::new(0, |_| {});
        world.run(LIMIT - 5 * MINUTE).is_squeue_silent = is_silent;
        world.signal_all(Signal::TERM);
        assert_eq!(world.finish(), (75, 1));
    }
}

#[test]
fn a_query_that_fails_is_repeated() {
    let mut world = World::after_a_minute(0, |_| {});
    (world.slurm.preempted, world.is_squeue_silent) = (true, true);
    world.signal_all(Signal::TERM);
    world.run(Duration::from_secs(10)).is_squeue_silent = false;
    assert_eq!(world.finish(), (75, 1));
}

#[test]
fn a_cancel_at_any_moment_of_a_stop_is_final() {
    for seed in 0..200 {
        let mut world = World::after_a_minute(seed, |_| {});
        world.signal_all(Signal::USR1);
        let moment = world.network.up_to(Duration::from_secs(15));
        if world.run(moment).requeues.is_empty() {
            world.cancel();
            assert_eq!(world.finish().0, 143, "seed {seed}");
            assert!(world.has_lost_no_step());
        }
    }
}

#[test]
fn the_timer_follows_a_limit_that_is_changed() {
    let mut world = World::after_a_minute(0, |_| {});
    world.end = LIMIT / 3;
    world.run(LIMIT / 3 - 3 * MINUTE - Duration::from_secs(1));
    assert_eq!(world.workers[0].written.len(), 1, "only the periodic save so far");
    assert_eq!(world.finish(), (75, 1));
    assert!(world.requeues[0].0 < world.end);
    assert!(world.has_lost_no_step());
}

#[test]
fn an_inherited_restart_count_is_corrected_by_slurm() {
    let mut world = World::new(0, |settings| settings.job.as_mut().unwrap().requeues = 100);
    (world.slurm.requeues, world.earlier_requeues) = (0, 0);
    assert_eq!(world.finish(), (75, 1));
}

#[test]
fn a_save_that_outlasts_the_limit_does_not_cost_the_requeue() {
    let mut world = World::new(0, |settings| settings.options.checkpoint_every = 2 * LIMIT);
    world.save_time = 5 * MINUTE;
    assert_eq!(world.finish(), (75, 1));
    let (when, were_workers_alive) = world.requeues[0];
    assert!(were_workers_alive && (LIMIT - MINUTE..LIMIT).contains(&when));
}

#[test]
fn a_save_that_takes_minutes_is_waited_for() {
    for uses_channel in [true, false] {
        let mut world =
            World::after_a_minute(0, |settings| settings.options.expects_channel = uses_channel);
        world.save_time = Duration::from_secs(125);
        world.signal_all(Signal::USR1);
        assert_eq!(world.finish(), (75, 1));
        let (when, were_workers_alive) = world.requeues[0];
        assert!(!were_workers_alive && when > MINUTE + world.save_time);
        assert!(world.warnings.is_empty() && (!uses_channel || world.has_lost_no_step()));
    }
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
    let stop = |adjust: fn(&mut LeaderSettings)| {
        let mut world = World::after_a_minute(0, adjust);
        world.signal_all(Signal::USR1);
        world.finish()
    };
    assert_eq!(stop(|settings| settings.options.requeue = RequeueMode::Never), (1, 0));
    assert_eq!(stop(|settings| settings.options.max_requeues = Some(0)), (1, 0));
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
