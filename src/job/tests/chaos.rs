//! Random jobs, with random faults at random moments.
//!
//! `SEEDS=100000 cargo test --release --lib job::tests::chaos` runs more of them. With `SEED=N` it
//! runs one, and a failure prints its whole trace and not just the end.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use ddpl_shared::error::node_fault::NodeFault;
use ddpl_shared::run_dir::events::{RunEvent, RunOutcome};
use ddpl_shared::run_dir::time_request::TimeRequest;
use rayon::prelude::*;

use super::network::{Message, Route, SimulatedNetwork};
use super::scenario::Scenario;
use super::slurm::{BatchScript, VERSIONS};
use super::world::{Bug, COMPLETING, World};
use crate::cluster::slurm::controller::{JobState, JobStatus};
use crate::cluster::slurm::preemption::{PreemptMode, PreemptRules};
use crate::cluster::slurm::submitted::Submitted;
use crate::job::failure;
use crate::job::layout::{Nproc, TaskResources};
use crate::job::leader::LeaderInput;
use crate::job::options::{JobOptions, RequeueMode};
use crate::job::protocol::ProcessState;
use crate::job::signal::Signal;
use ddpl_shared::run_dir::kept::{KeepRules, ScoreRule};

const QUICK_SEEDS: u64 = 3000;
const MAX_NODES: usize = 8;
const TRACE_LINES_SHOWN: usize = 100;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Returns whether it was a fault, and not just a reason to stop.
fn disturb(world: &mut World) -> bool {
    let agents = world.exit_codes.len();
    let (agent, follower) =
        (world.network.below(agents), 1 + world.network.below(agents.max(2) - 1));
    let victim = world
        .workers
        .len()
        .checked_sub(1 + world.network.below(world.starts.last().map_or(1, |start| start.1)));
    let is_running = world.slurm.phase == JobState::Running;
    let kind = world.network.below(30);
    match (kind, victim) {
        (0, _) => world.signal(agent, Signal::USR1),
        (1, _) => world.signal_all(Signal::USR1),
        (2, _) => world.signal_all(Signal::TERM),
        (3..=6, _) if !world.has_job => {}
        (3, _) => world.cancel(),
        (4, _) => {
            world.slurm.preempted = true;
            world.signal_all(Signal::TERM);
        }
        (5, _) if is_running => {
            let (requeues, request) = (world.earlier_requeues + 1, world.slurm.request);
            world.slurm = JobStatus { requeues, request, ..COMPLETING };
            world.signal_all(Signal::TERM);
        }
        (6, _) => world.is_squeue_silent = !world.is_squeue_silent,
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
        (17..=19, _) if agents == 1 => {}
        (17, _) => world.network.cut(Route::Up(follower)),
        (18, _) => world.network.cut(Route::Down(follower)),
        (19, _) => {
            [Route::Up, Route::Down].into_iter().for_each(|way| world.network.cut(way(follower)))
        }
        (20 | 21, _) => world.heal(),
        (22, _) => world.is_disk_full = !world.is_disk_full,
        (23, _) => world.save_time = world.network.up_to(seconds(100)),
        (26 | 27, Some(worker)) => {
            let fault = world.network.pick(&[NodeFault::Gpu, NodeFault::Storage]);
            world.exit_with(
                worker,
                failure::WorkerStatus::Code(1),
                failure::Symptom { node_fault: Some(fault), ..Default::default() },
            );
        }
        (28, _) => world.deliver(Message::Leader(LeaderInput::Cancel)),
        (29, _) => world.memory.is_short = true,
        (24, _) => world.is_controller_down = !world.is_controller_down,
        (25, _) => world.cancels_before_scontrol = true,
        _ => {}
    }
    kind > 6
}

fn scenario(dice: &mut SimulatedNetwork) -> Scenario {
    let Scenario { mut settings, tasks: usual, .. } = Scenario::default();
    let (nodes, most_tasks) = (1 + dice.below(MAX_NODES), dice.pick(&[1, 1, 2, 3]));
    settings.nodes = (0..nodes).map(|node| format!("n{node}")).collect();
    settings.agent_nodes.clear();
    let mut tasks = Vec::new();
    for node in 0..nodes {
        // Fewer workers than tasks leaves an agent with none.
        let nproc = [Nproc::Auto, Nproc::Count(1), Nproc::Count(2), Nproc::Count(4)];
        let failed_check = (dice.below(60) == 0).then(Default::default);
        let task =
            TaskResources { nproc: Some(dice.pick(&nproc)), failed_check, ..usual[0].clone() };
        tasks.resize(tasks.len() + 1 + dice.below(most_tasks), task);
        settings.agent_nodes.resize(tasks.len(), node);
    }
    let least_nodes = 1 + dice.below(nodes);
    let (auto, always, never) = (RequeueMode::Auto, RequeueMode::Always, RequeueMode::Never);
    settings.options = JobOptions {
        nproc: Nproc::Auto,
        nodes: dice.pick(&[None, Some(1..=nodes), Some(least_nodes..=nodes)]),
        join_timeout: seconds(dice.pick(&[5, 300])),
        node_timeout: seconds(dice.pick(&[6, 6, 60])),
        keep: KeepRules {
            newest: None,
            every: dice.pick(&[None, None, Some(1), Some(50)]),
            best: (dice.below(4) == 0).then(|| ScoreRule { name: "loss".into(), is_max: false }),
        },
        lead: dice.pick(&[None, None, Some(seconds(20)), Some(seconds(600))]),
        checkpoint_every: seconds(dice.pick(&[1, 5, 600])),
        copy_every: dice.pick(&[None, Some(seconds(1))]),
        exit_timeout: seconds(dice.pick(&[60, 120])),
        hang_timeout: seconds(dice.pick(&[20, 90])),
        is_hang_fatal: dice.below(4) > 0,
        max_restarts: dice.pick(&[0, 1, 3]),
        notice: dice.pick(&[Signal::USR1, Signal::USR2]),
        requeue: dice.pick(&[auto, auto, auto, always, never]),
        max_requeues: dice.pick(&[None, None, None, Some(0), Some(1)]),
        is_chained: dice.below(10) == 0,
        expects_channel: dice.below(5) > 0,
        finds_checkpoint: dice.below(8) == 0,
    };
    if let Some(job) = &mut settings.job {
        job.requeues = dice.pick(&[0, 0, 1]);
    }
    settings.history.idle_runs = dice.pick(&[0, 0, 0, 2]);
    settings.history.highest_saved =
        dice.pick(&[None, None, Some(30)]).filter(|_| settings.options.expects_channel);
    settings.job.take_if(|_| dice.below(8) == 0);
    Scenario { settings, tasks, is_traced: false }
}

/// All of it follows from the seed, so tracing it again gives the same.
fn play(seed: u64, bug: Option<Bug>, is_traced: bool) -> World {
    let dice = &mut SimulatedNetwork::new(!seed, Instant::now());
    let mut world = World::of(seed, Scenario { is_traced, ..scenario(dice) });
    world.bug = bug;
    if catch_unwind(AssertUnwindSafe(|| play_in(&mut world, dice))).is_err() {
        world.violations.push("an assertion failed");
    }
    world.collect_traces();
    world
}

fn play_in(world: &mut World, dice: &mut SimulatedNetwork) {
    world.end = seconds(dice.pick(&[60, 240]));
    world.total_steps = dice.pick(&[10, 60, u64::MAX]);
    world.saves_in_background = dice.pick(&[false, true]);
    world.memory.is_used = world.options.expects_channel && dice.pick(&[false, true]);
    world.waits_for_kill = dice.pick(&[false, true]);
    world.network.longest_delay = Duration::from_millis(dice.pick(&[1, 50, 900]));
    world.rules = PreemptRules {
        version: dice.pick(&VERSIONS),
        preempt_mode: dice.pick(&[PreemptMode::Requeue, PreemptMode::Requeue, PreemptMode::Other]),
        is_at_requeue_limit: dice.below(4) == 0,
    };
    world.slurm.may_requeue = dice.below(10) > 0;
    world.script =
        dice.pick(&[BatchScript::Nothing, BatchScript::Concludes, BatchScript::Concludes]);
    if world.options.is_chained {
        (world.script, world.slurm.may_requeue) = (BatchScript::Concludes, false);
    }
    let (limit, time_min) = (world.end.as_secs() as u32 / 60, dice.pick(&[None, Some(1)]));
    world.slurm.request = Some(TimeRequest { limit, time_min });
    world.submitted = Submitted {
        limit: Some(if time_min.is_some() { dice.pick(&[limit, 600]) } else { limit }),
        is_auto: dice.below(3) == 0,
        signal_ahead: dice.pick(&[0, 60]),
        is_only_work: dice.below(3) > 0,
    };
    world.refuses_updates = dice.below(5) == 0;
    let mut has_faults = !world.unfit.is_empty();
    for _ in 0..dice.below(7) {
        let longest = dice.pick(&[0, 1, 3, 12]);
        world.run(dice.up_to(seconds(longest)));
        has_faults |= disturb(world);
    }
    world.play_out();
    if !has_faults {
        let is_refusal = |text: &str| {
            text.contains("saved no new step")
                || !world.allows_requeue_after(world.earlier_requeues)
                    && text.contains("not requeued")
        };
        let is_clean = world
            .conclusion
            .as_ref()
            .and_then(|end| end.error.as_ref())
            .is_none_or(|error| is_refusal(&error.text()))
            && (!world.is_over()
                || world.exit_codes.iter().all(|&code| code == world.exit_codes[0]))
            && world.starts.len() <= 1;
        let has_finished_a_rank =
            world.workers.iter().any(|worker| worker.step == world.total_steps);
        let is_kept = has_finished_a_rank
            || !world.options.expects_channel
            || !world.is_over()
            || world.has_lost_no_step();
        world.violations.extend((!is_clean).then_some("a false alarm"));
        world.violations.extend((!is_kept).then_some("a stop lost steps"));
    }
}

fn describe_failure(seed: u64, bug: Option<Bug>, lines_shown: usize) -> String {
    let World { violations, warnings, mut trace, .. } = play(seed, bug, true);
    trace.retain(|line| !line.contains("\"Ping\"") && !line.contains("\"Pong\""));
    let trace = trace[trace.len().saturating_sub(lines_shown)..].join("\n");
    let warnings = warnings.join("\n");
    format!("SEED={seed}: {violations:?}\n{warnings:.2000}\nthe trace, without pings:\n{trace}")
}

#[test]
fn chaos_breaks_no_rule() {
    let variable = |name| std::env::var(name).ok().map(|number| number.parse().unwrap());
    if let Some(seed) = variable("SEED") {
        let is_sound = play(seed, None, false).violations.is_empty();
        return assert!(is_sound, "{}", describe_failure(seed, None, usize::MAX));
    }
    let seen = Mutex::new(BTreeMap::<String, u64>::new());
    (0..variable("SEEDS").unwrap_or(QUICK_SEEDS)).into_par_iter().for_each(|seed| {
        let world = play(seed, None, false);
        assert!(world.violations.is_empty(), "{}", describe_failure(seed, None, TRACE_LINES_SHOWN));
        let outcome = world.conclusion.map(|end| end.outcome);
        let count = |what: String| *seen.lock().unwrap().entry(what).or_default() += 1;
        count(outcome.map_or("no conclusion".into(), |outcome: RunOutcome| format!("{outcome:?}")));
        count(format!("{} node(s)", world.nodes));
        for pair in world.starts.windows(2) {
            count(if pair[1].1 < pair[0].1 { "shrinks" } else { "restarts" }.into());
        }
        world.bad_nodes.iter().for_each(|_| count("bad nodes".into()));
        world.history.is_requeued_on_exit.then(|| count("requeued on exit".into()));
        let is_request = |event| matches!(event, &RunEvent::TimeRequested(_));
        world.events.iter().any(is_request).then(|| count("asked for another time".into()));
        world.record.is_taken_over.then(|| count("taken over".into()));
    });
    let seen = seen.into_inner().unwrap();
    println!("{seen:?}");
    assert!(seen.len() >= 11 + MAX_NODES, "some ways to go were never taken: {seen:?}");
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
        (Bug::IgnoresSlurmsVersion, "a finished job will run again"),
        (Bug::HasOneSlot, "a torn copy was published"),
        (Bug::TrustsSrunsStatus, "a job that could go on was lost"),
    ] {
        let is_caught = |seed| play(seed, Some(bug), false).violations.contains(&violation);
        assert!((0..10 * QUICK_SEEDS).any(is_caught), "{bug:?}");
    }
}

#[test]
fn a_failure_shows_its_seed_and_its_trace() {
    let bug = Some(Bug::NeverKills);
    let seed = (0..).find(|&seed| !play(seed, bug, false).violations.is_empty()).unwrap();
    let report = describe_failure(seed, bug, usize::MAX);
    assert!(report.starts_with(&format!("SEED={seed}: [\"an agent exited before its workers")));
    for part in ["leader: {\"format\"", "agent 0: {\"ns\"", "\"Kill\""] {
        assert!(report.contains(part), "{part}");
    }
}
