//! What each kind of fault leads to.

use std::time::Duration;

use ddpl_shared::channel::Request;

use super::network::Route;
use super::world::{LIMIT, MINUTE, World};
use crate::job::failure::{Failure, WorkerStatus};
use crate::job::leader::LeaderSettings;
use crate::job::protocol::{ExitKind, Order, ProcessState, Report, WorkerOrder, WorkerReport};
use crate::job::signal::Signal;

const SECOND: Duration = Duration::from_secs(1);

fn crash(world: &mut World, rank: u32, code: i32) {
    world.exit(world.of_rank(rank), WorkerStatus::Code(code));
}

fn sizes(world: &World) -> Vec<usize> {
    world.starts.iter().map(|&(_, workers)| workers).collect()
}

#[test]
fn a_crash_ends_the_job_unless_it_was_stopping_anyway() {
    for (is_stopping, code, expected) in [(false, 1, (1, 0)), (true, 1, (75, 1)), (true, 2, (2, 0))]
    {
        let mut world = World::after_a_minute(0, |_| {});
        world.save_time = MINUTE;
        if is_stopping {
            world.signal_all(Signal::USR1);
        }
        crash(world.run(5 * SECOND), 3, code);
        assert_eq!(world.finish(), expected);
        assert!(world.error().starts_with("rank 3 on n1 exited"));
    }
}

#[test]
fn a_kill_is_reported_and_not_the_exits_that_it_causes() {
    for seed in 0..50 {
        let mut world = World::after_a_minute(seed, |_| {});
        crash(&mut world, 0, 1);
        world.exit(world.of_rank(5), WorkerStatus::Signal(Signal::KILL));
        assert_eq!(world.finish(), (1, 0));
        assert!(world.error().starts_with("rank 5 on n2 was killed"), "seed {seed}");
    }
}

#[test]
fn restarts_are_counted_for_the_whole_job() {
    let mut world = World::after_a_minute(0, |settings| settings.options.max_restarts = 2);
    for rank in [0, 3, 5] {
        crash(&mut world, rank, 1);
        world.run(MINUTE);
    }
    assert_eq!((world.finish(), sizes(&world)), ((1, 0), vec![6; 3]));
    assert!(world.error().starts_with("rank 5") && world.error().ends_with("(after 2 restart(s))"));
}

#[test]
fn a_late_message_from_an_earlier_generation_changes_nothing() {
    let mut world = World::after_a_minute(0, |settings| settings.options.max_restarts = 3);
    crash(&mut world, 0, 1);
    world.run(MINUTE);
    let failure = WorkerReport::Failed(Failure::new(2, WorkerStatus::Code(1)));
    for report in [failure, WorkerReport::Done] {
        world.report(1, Report::Workers(1, report));
    }
    world.order(2, Order::Workers(1, WorkerOrder::Abort));
    assert_eq!((world.finish(), world.starts.len()), ((75, 1), 2));
    assert!(world.has_lost_no_step());
}

#[test]
fn only_what_may_pass_is_retried() {
    for (code, transient, starts) in [(2, None, 1), (1, Some(false), 1), (1, Some(true), 2)] {
        let mut world = World::after_a_minute(0, |settings| settings.options.max_restarts = 3);
        if let Some(transient) = transient {
            world.ask(
                world.of_rank(2),
                Request::Fail { message: "why".into(), transient, node_fault: None },
            );
        }
        crash(&mut world, 2, code);
        assert_eq!(world.run(MINUTE).starts.len(), starts);
    }
}

#[test]
fn a_stop_during_a_restart_wins() {
    for (signal, expected) in [(Signal::USR1, (75, 1)), (Signal::INT, (130, 0))] {
        let mut world = World::after_a_minute(0, |settings| settings.options.max_restarts = 3);
        world.waits_for_kill = true;
        crash(&mut world, 2, 1);
        world.run(SECOND / 2).signal(0, signal);
        assert_eq!((world.finish(), world.starts.len()), (expected, 1));
    }
}

#[test]
fn processes_that_will_not_die_cost_the_allocation() {
    let mut world = World::after_a_minute(0, |settings| settings.options.max_restarts = 3);
    world.freeze(world.of_rank(4), ProcessState::InKernel);
    crash(&mut world, 0, 1);
    assert_eq!((world.finish(), world.starts.len()), ((75, 1), 1));
}

#[test]
fn a_silent_node_means_a_requeue_or_a_smaller_job() {
    for (least_nodes, expected) in [(None, &[6][..]), (Some(3), &[6]), (Some(2), &[6, 4])] {
        let mut world = World::after_a_minute(0, |settings| {
            settings.options.nodes = least_nodes.map(|least| least..=3)
        });
        world.kill_agent(1, true);
        assert_eq!((world.finish(), &sizes(&world)[..]), ((75, 1), expected));
        let acted = world.starts.get(1).map_or(world.requeues[0].0, |start| start.0) - MINUTE;
        // This Slurm never finds the node down.
        let wait = 7 * MINUTE * u32::from(expected.len() == 1);
        assert!((62 * SECOND..68 * SECOND).contains(&(acted - wait)), "{acted:?}");
    }
}

#[test]
fn nodes_that_are_lost_after_their_ranks_finished_cost_nothing() {
    let mut world = World::after_a_minute(0, |settings| settings.options.nodes = Some(2..=3));
    world.network.longest_delay = Duration::ZERO;
    let finish = |world: &mut World, rank: u32| {
        let finished = WorkerReport::Exited(rank, ExitKind::Finished);
        world.report(rank as usize / 2, Report::Workers(1, finished));
    };
    (2..6).for_each(|rank| finish(&mut world, rank));
    world.run(SECOND).kill_agent(2, false);
    (0..2).for_each(|rank| finish(&mut world, rank));
    world.run(SECOND).kill_agent(1, false);
    assert_eq!((world.finish(), world.starts.len()), ((0, 0), 1));
}

#[test]
fn the_term_of_kill_on_bad_exit_does_not_cost_the_requeue() {
    let mut world = World::after_a_minute(0, |_| {});
    world.kill_agent(2, false);
    world.signal_all(Signal::TERM);
    assert_eq!(world.finish(), (75, 1));
}

#[test]
fn followers_of_a_silent_leader_leave_with_75() {
    let mut world = World::after_a_minute(0, |_| {});
    world.kill_agent(0, true);
    assert_eq!(world.run(59 * SECOND).exit_codes, [None; 3]);
    assert_eq!(world.run(4 * SECOND).exit_codes, [None, Some(75), Some(75)]);
}

#[test]
fn a_short_cut_is_no_fault() {
    let mut world = World::after_a_minute(0, |_| {});
    [Route::Up(1), Route::Down(1)].into_iter().for_each(|route| world.network.cut(route));
    world.run(58 * SECOND).heal();
    assert_eq!(world.finish(), (75, 1));
    assert!(world.has_lost_no_step() && world.warnings.is_empty());
}

#[test]
fn a_node_that_comes_back_ends_the_wait_for_slurm() {
    let mut world = World::after_a_minute(0, |_| {});
    [Route::Up(1), Route::Down(1)].into_iter().for_each(|route| world.network.cut(route));
    assert!(world.run(2 * MINUTE).requeues.is_empty());
    world.heal();
    assert_eq!(world.run(SECOND).requeues.len(), 1);
}

#[test]
fn a_closed_connection_counts_at_once() {
    let mut world = World::after_a_minute(0, |settings| settings.options.nodes = Some(2..=3));
    world.kill_agent(1, false);
    assert_eq!(sizes(world.run(4 * SECOND)), [6, 4]);
}

#[test]
fn workers_that_crash_of_a_dead_node_before_its_silence_counts_do_not_end_the_job() {
    let mut world = World::after_a_minute(0, |settings| settings.options.nodes = Some(2..=3));
    world.kill_agent(1, true);
    crash(world.run(SECOND), 0, 1);
    assert_eq!(sizes(world.run(2 * MINUTE)), [6, 4]);
}

/// How long after `disturb` the job is reported as hung.
fn minutes_to_report(warm_up: Duration, disturb: impl FnOnce(&mut World)) -> (u64, String) {
    let mut world = World::new(0, |settings: &mut LeaderSettings| {
        (settings.job, settings.options.is_hang_fatal) = (None, false);
        settings.options.checkpoint_every = 2 * MINUTE;
    });
    while world.workers.len() < 6 {
        world.run(SECOND / 1000);
    }
    disturb(world.run(warm_up));
    let start = world.elapsed();
    while !world.warnings.iter().any(|text| text.starts_with("no progress")) && !world.is_over() {
        world.run(SECOND);
    }
    (((world.elapsed() - start).as_secs() + 30) / 60, world.warnings.pop().unwrap())
}

#[test]
fn start_up_saves_and_phases_have_allowances() {
    let freeze = |world: &mut World| {
        (0..6).for_each(|rank| world.freeze(world.of_rank(rank), ProcessState::Ordinary));
    };
    let in_phase = |seconds| {
        move |world: &mut World| {
            world.ask(world.of_rank(3), Request::Phase { name: Some("test".into()), seconds });
            freeze(world);
        }
    };
    for ((minutes, report), expected, place) in [
        (minutes_to_report(MINUTE, freeze), 10, "after step"),
        (minutes_to_report(Duration::ZERO, freeze), 40, "since the start"),
        (minutes_to_report(MINUTE, in_phase(None)), 70, "in the phase `test`"),
        (minutes_to_report(MINUTE, in_phase(Some(300))), 15, "in the phase `test`"),
        (minutes_to_report(MINUTE, |world| world.save_time = LIMIT), 41, "in the save of step"),
    ] {
        assert!(minutes == expected && report.contains(place), "{minutes}: {report}");
    }
}

#[test]
fn a_stopped_rank_is_named_and_the_job_restarted() {
    let mut world = World::after_a_minute(0, |settings| {
        (settings.options.max_restarts, settings.options.hang_timeout) = (1, MINUTE);
    });
    world.freeze(world.of_rank(3), ProcessState::Stopped);
    assert_eq!(world.run(MINUTE + 5 * SECOND).starts.len(), 2);
    assert!(world.warnings[0].starts_with("a signal has stopped rank 3 on n1"));
    assert!(
        world.warnings[1].ends_with("rank 3 on n1 is stopped by a signal"),
        "{:?}",
        world.warnings
    );
}

#[test]
fn saves_that_fail_or_stall_in_the_background_do_not_end_the_run() {
    for (is_disk_full, save_time, warning) in
        [(true, SECOND, "could not save step"), (false, 2 * LIMIT, "for the save of ranks 0-5")]
    {
        let mut world = World::new(0, |_| {});
        (world.is_disk_full, world.save_time, world.saves_in_background) =
            (is_disk_full, save_time, true);
        world.run(LIMIT);
        assert!((LIMIT - 3 * MINUTE..LIMIT).contains(&world.requeues[0].0));
        assert!(world.warnings.iter().any(|text| text.contains(warning)), "{:?}", world.warnings);
        assert_eq!((world.checkpoint, world.starts.len()), (0, 1));
    }
}
