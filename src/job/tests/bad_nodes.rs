//! Which faults are held against a node, and how the job gets away from it.

use std::time::Duration;

use ddpl_shared::error::node_fault::NodeFault::{self, Gpu, Storage};
use ddpl_shared::run_dir::events::BlamedFailure;

use super::scenario::Scenario;
use super::world::{MINUTE, World};
use crate::job::failure::{Symptom, WorkerStatus};
use crate::job::leader::LeaderSettings;
use crate::job::options::RequeueMode;
use crate::job::protocol::ProcessState;

const SECOND: Duration = Duration::from_secs(1);

/// The ranks fail a few seconds apart.
fn strike(world: &mut World, ranks: &[u32], fault: Option<NodeFault>) {
    for &rank in ranks {
        let symptom = Symptom { node_fault: fault, ..Symptom::default() };
        world.exit_with(world.of_rank(rank), WorkerStatus::Code(1), symptom);
        world.run(4 * SECOND);
    }
    world.run(MINUTE);
}

/// The sizes of its starts, the bad nodes, and the exit code if the run is over.
fn story(world: &World) -> (Vec<usize>, String, Option<u8>) {
    assert_eq!(world.violations, [""; 0]);
    let sizes = world.starts.iter().map(|start| start.1).collect();
    (sizes, world.bad_nodes.join(" "), world.conclusion.as_ref().map(|end| end.code))
}

#[test]
fn a_broken_gpu_costs_its_node_and_not_the_job() {
    let after = |rank, adjust: fn(&mut LeaderSettings)| {
        let mut world = World::after_a_minute(0, adjust);
        strike(&mut world, &[rank], Some(Gpu));
        story(&world)
    };
    assert_eq!(after(3, |_| {}), (vec![6], "n1".into(), Some(75)));
    assert_eq!(
        after(3, |settings| settings.options.nodes = Some(2..=3)),
        (vec![6, 4], "n1".into(), None)
    );
    assert_eq!(
        after(0, |settings| settings.options.nodes = Some(2..=3)),
        (vec![6], "n0".into(), Some(75))
    );
    assert_eq!(
        after(3, |settings| settings.options.requeue = RequeueMode::Never),
        (vec![6], "".into(), Some(1))
    );
    assert_eq!(after(3, |settings| settings.job = None), (vec![6], "".into(), Some(1)));
}

#[test]
fn an_io_error_gets_one_restart() {
    let mut world = World::after_a_minute(0, |settings| settings.options.max_restarts = 3);
    strike(&mut world, &[4], Some(Storage));
    assert_eq!(story(&world), (vec![6, 6], "".into(), None));
    strike(&mut world, &[5], Some(Storage));
    assert_eq!(story(&world), (vec![6, 6], "n2".into(), Some(75)));
}

#[test]
fn a_fault_that_follows_a_rank_to_another_node_clears_the_first() {
    for (earlier_node, earlier_rank, bad, code) in
        [("n7", 3, "", 1), ("n7", 2, "n1", 75), ("n1", 3, "n1", 75)]
    {
        let mut world = World::after_a_minute(0, |settings| {
            let failure =
                BlamedFailure { rank: earlier_rank, gist: String::new(), step: Some(1 << 40) };
            settings.history.suspects.push((earlier_node.into(), failure));
        });
        strike(&mut world, &[3], Some(Gpu));
        assert_eq!(story(&world), (vec![6], bad.into(), Some(code)));
        let is_cleared = world.warnings.iter().any(|text| text.contains("n7 was not to blame"));
        assert_eq!(is_cleared, bad.is_empty());
    }
}

#[test]
fn an_error_on_all_nodes_excludes_none() {
    let mut world = World::after_a_minute(0, |_| {});
    strike(&mut world, &[0, 2, 4], Some(Gpu));
    assert_eq!(story(&world), (vec![6], "".into(), Some(1)));
}

#[test]
fn crashes_count_against_a_node_only_while_the_others_are_sound() {
    for (last, blamed_before, bad, code) in
        [(&[2][..], 0, "n1", 75), (&[2, 4], 0, "", 1), (&[2], 1, "", 1)]
    {
        let mut world = World::after_a_minute(0, |settings| {
            (settings.options.max_restarts, settings.history.fruitless_blames) = (2, blamed_before);
        });
        [&[2], &[3], last].into_iter().for_each(|ranks| strike(&mut world, ranks, None));
        assert_eq!(story(&world), (vec![6; 3], bad.into(), Some(code)));
    }
}

#[test]
fn a_process_that_outlives_kill_points_at_its_node() {
    let mut world = World::after_a_minute(0, |settings| settings.options.nodes = Some(2..=3));
    world.freeze(world.of_rank(4), ProcessState::InKernel);
    strike(&mut world, &[0], None);
    assert_eq!(story(&world), (vec![6, 4], "n2".into(), None));
}

#[test]
fn no_worker_starts_on_a_node_that_fails_its_check() {
    for (failing, least_nodes, expected) in [
        (&[1][..], 2, (vec![4], "n1".into(), None)),
        (&[1], 3, (vec![], "n1".into(), Some(75))),
        (&[0, 1, 2], 2, (vec![], "".into(), Some(1))),
    ] {
        let mut scenario = Scenario::default();
        (scenario.settings.options.nodes, scenario.settings.options.max_restarts) =
            (Some(least_nodes..=3), 3);
        failing
            .iter()
            .for_each(|&node| scenario.tasks[node].failed_check = Some(Default::default()));
        assert_eq!(story(World::of(0, scenario).run(MINUTE)), expected);
    }
}
