//! Whether the job runs again: on each version of Slurm, and whoever is left to act.

use std::time::Duration;

use super::network::Route;
use super::slurm::{BatchScript, VERSIONS};
use super::world::{COMPLETING, LIMIT, MINUTE, World};
use crate::cluster::slurm::controller::JobStatus;
use crate::cluster::slurm::preemption::PreemptMode;
use crate::job::leader::LeaderSettings;
use crate::job::options::RequeueMode;
use crate::job::signal::Signal;

fn preempted(version: (u8, u8), adjust: fn(&mut LeaderSettings)) -> World {
    let mut world = World::after_a_minute(0, adjust);
    (world.rules.version, world.slurm.preempted) = (version, true);
    world.script = BatchScript::Concludes;
    world.signal_all(Signal::TERM);
    world
}

fn has_warned(world: &World, text: &str) -> bool {
    world.warnings.iter().any(|warning| warning.contains(text))
}

#[test]
fn a_preempted_job_comes_back_once_on_every_version() {
    for (version, calls) in VERSIONS.into_iter().zip([1, 1, 0, 0, 0, 1]) {
        let mut world = preempted(version, |_| {});
        assert_eq!(world.finish(), (75, calls), "{version:?}");
        assert_eq!(world.history.is_requeued_on_exit, calls == 0);
        assert!(!world.history.has_stale_mark && world.warnings.is_empty());
    }
}

#[test]
fn where_only_scontrol_brings_it_back_the_user_is_warned() {
    let mut world = preempted((24, 11), |_| {});
    world.rules.preempt_mode = PreemptMode::Other;
    assert!(world.finish() == (75, 1) && has_warned(&world, "afterok"));

    let mut world = preempted((24, 11), |_| {});
    world.rules.is_at_requeue_limit = true;
    assert!(world.finish() == (75, 1) && has_warned(&world, "scontrol release 1"));
}

#[test]
fn slurm_does_not_requeue_against_the_options_either() {
    for version in VERSIONS {
        let mut world =
            preempted(version, |settings| settings.options.requeue = RequeueMode::Never);
        assert_eq!((world.finish(), world.history.is_requeued_on_exit), ((1, 0), false));
    }
}

#[test]
fn a_follower_that_is_cut_off_obeys_the_options_with_any_script() {
    let options: [fn(&mut LeaderSettings); 2] = [
        |settings| settings.options.requeue = RequeueMode::Never,
        |settings| settings.options.max_requeues = Some(0),
    ];
    for script in [BatchScript::Nothing, BatchScript::Concludes] {
        for adjust in options {
            let mut world = World::after_a_minute(0, adjust);
            world.script = script;
            [Route::Up(2), Route::Down(2)].into_iter().for_each(|route| world.network.cut(route));
            assert_eq!((world.finish(), world.history.script_code), ((1, 0), Some(1)));
        }
    }
}

#[test]
fn a_job_that_shrinks_and_finishes_completes() {
    for version in VERSIONS {
        let mut world = World::after_a_minute(0, |settings| settings.options.nodes = Some(2..=3));
        (world.rules.version, world.script, world.total_steps) =
            (version, BatchScript::Concludes, 300);
        world.kill_agent(1, true);
        assert_eq!((world.finish(), world.history.script_code), ((0, 0), Some(0)));
    }
}

#[test]
fn a_killed_leader_is_requeued_once_unless_the_user_had_stopped_it() {
    for (signal, requeues) in [(None, 1), (Some(Signal::INT), 0)] {
        for script in [BatchScript::Nothing, BatchScript::Concludes] {
            let mut world = World::after_a_minute(0, |_| {});
            (world.script, world.save_time) = (script, MINUTE);
            if let Some(signal) = signal {
                world.signal_all(signal);
            }
            world.run(Duration::from_secs(2)).kill_agent(0, false);
            world.play_out();
            assert_eq!((world.requeues.len(), &world.violations[..]), (requeues, &[][..]));
        }
    }
}

#[test]
fn a_controller_that_is_down_at_the_limit_is_tried_until_it_is_back() {
    for (is_too_late, expected) in [(false, (75, 1)), (true, (143, 0))] {
        let mut world = World::after_a_minute(0, |_| {});
        world.is_controller_down = true;
        assert!(world.run(2 * LIMIT).conclusion.is_none() && has_warned(&world, "does not answer"));
        if is_too_late {
            world.slurm = JobStatus { hit_time_limit: true, ..COMPLETING };
            world.signal_all(Signal::TERM);
            world.run(MINUTE);
        }
        world.is_controller_down = false;
        assert_eq!(world.finish(), expected);
        assert!(world.has_lost_no_step());
    }
}
