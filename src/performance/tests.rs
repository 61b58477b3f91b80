//! The monitor, given made-up samples.

use std::time::Duration;

use ddpl_shared::system::job_memory::MemoryUse;

use super::monitor::Monitor;
use super::sample::{GpuSample, ProcessUse, Sample, StepWindow, Throttle};
use crate::record::performance::{FindingKind, PerformanceRecord, StepSplit};

const RANKS_ON_NODE: u32 = 4;

/// `own` gives a rank's part of each step in one second. All wait for the slowest.
fn watch(
    ranks: u32,
    seconds: u32,
    mut own: impl FnMut(u32, u32) -> f64,
    adjust: impl Fn(&mut Sample),
) -> PerformanceRecord {
    let mut monitor = Monitor::new(None);
    monitor.workers_start(0.0, 1);
    for at in 0..seconds {
        let owns = Vec::from_iter((0..ranks).map(|rank| (rank, own(at, rank))));
        let total = owns.iter().map(|&(_, own)| own).fold(0.0, f64::max);
        for (node, owns) in owns.chunks(RANKS_ON_NODE as usize).enumerate() {
            let window = |&(rank, own): &(u32, f64)| {
                let split = StepSplit {
                    steps: 10,
                    work: 10.0 * own,
                    data: 0.0,
                    peers: 10.0 * (total - own),
                };
                let peers = total - own;
                (rank, StepWindow { count: 10, split, own, peers, ..StepWindow::default() })
            };
            let used =
                ProcessUse { cpus: (0, 8), running: 1.0, runnable: 1.0, ..ProcessUse::default() };
            let gpu = |&(rank, _): &(u32, f64)| {
                let name = (rank % RANKS_ON_NODE).to_string();
                GpuSample {
                    uuid: name.clone(),
                    name,
                    busy: Some(0.7),
                    processes: 1,
                    ..GpuSample::default()
                }
            };
            let mut sample = Sample {
                generation: 1,
                host: format!("n{node}"),
                seconds: 1.0,
                steps: owns.iter().map(window).collect(),
                processes: owns.iter().map(|&(rank, _)| (rank, used)).collect(),
                memory: Some(MemoryUse { used: 1 << 30, limit: 8 << 30 }),
                gpus: owns.iter().map(gpu).collect(),
            };
            adjust(&mut sample);
            monitor.hear(at.into(), sample);
        }
        monitor.tick(at.into());
    }
    monitor.record(Duration::from_secs(3600))
}

#[track_caller]
fn only(record: &PerformanceRecord, kind: FindingKind) -> &str {
    assert_eq!(
        Vec::from_iter(record.findings.iter().map(|finding| finding.kind)),
        [kind],
        "{:?}",
        record.findings
    );
    &record.findings[0].evidence
}

#[test]
fn noise_and_bursts_make_no_rank_slow() {
    for seed in 0..100 {
        let mut dice = fastrand::Rng::with_seed(seed);
        let own = |at, rank| 0.1 + 0.03 * dice.f64() + f64::from(rank == 0 && at % 20 < 5);
        assert_eq!(watch(2 + seed as u32 % 7, 300, own, |_| {}).findings, [], "seed {seed}");
    }
}

#[test]
fn a_slow_rank_or_node_is_named_even_if_it_begins_late() {
    let record = watch(8, 30, |_, rank| if rank == 5 { 0.13 } else { 0.1 }, |_| {});
    let evidence = "rank 5 on n1 keeps the others waiting: a step's own part takes 130ms there, and 100ms elsewhere";
    assert_eq!(
        (only(&record, FindingKind::SlowRank), &record.slow_ranks[..]),
        (evidence, &[5][..])
    );
    let record = watch(8, 9000, |at, rank| if rank > 3 && at > 8900 { 0.3 } else { 0.1 }, |_| {});
    assert!(only(&record, FindingKind::SlowRank).starts_with("the node n1 (ranks 4-7) keeps"));
}

#[test]
fn ranks_that_do_not_wait_for_one_another_are_not_compared() {
    let apart =
        |sample: &mut Sample| sample.steps.iter_mut().for_each(|(_, window)| window.peers = 0.0);
    assert_eq!(watch(2, 30, |_, rank| 0.1 + f64::from(rank), apart).findings, []);
}

#[test]
fn a_wait_for_data_gets_its_cause_unless_the_gpus_stay_busy() {
    let found = |running, in_loaders, busy| {
        watch(
            2,
            30,
            |_, _| 0.1,
            |sample| {
                for (_, window) in &mut sample.steps {
                    (window.split.data, window.loader_workers) = (1.0, Some(2));
                }
                for (_, used) in &mut sample.processes {
                    (used.running, used.runnable, used.runnable_in_leaves) =
                        (running, running, in_loaders);
                }
                sample.gpus.iter_mut().for_each(|gpu| gpu.busy = Some(busy));
            },
        )
    };
    for (running, in_loaders, cause) in [
        (3.9, 2.0, "CPUs are short"),
        (2.5, 1.9, "loader workers are short"),
        (1.0, 0.2, "file system"),
    ] {
        let record = found(running, in_loaders, 0.4);
        let evidence = only(&record, FindingKind::DataWait);
        assert!(evidence.contains(cause) && evidence.contains("GPUs 60% idle"), "{evidence}");
    }
    assert_eq!(found(2.5, 1.9, 0.95).findings, []);
}

#[test]
fn a_power_cap_counts_only_if_it_costs_much_speed() {
    let capped = |speed| {
        let cap = |sample: &mut Sample| {
            sample.gpus[0].throttle = Some(Throttle::PowerCap);
            sample.gpus[0].speed = Some(speed);
        };
        watch(1, 30, |_, _| 0.1, cap)
    };
    assert_eq!(capped(0.85).findings, []);
    assert!(only(&capped(0.4), FindingKind::ThrottledGpu).contains("to 40% of its clock"));
}

#[test]
fn the_record_stays_small_with_many_ranks_and_a_long_run() {
    for (ranks, seconds) in [(4096, 20), (4, 100_000)] {
        let record = watch(
            ranks,
            seconds,
            |at, rank| 0.1 + f64::from(rank % 3 / 2) + 1e-7 * f64::from(at),
            |_| {},
        );
        assert!(serde_json::to_vec(&record).unwrap().len() < 48 << 10);
        assert_eq!(
            (record.steps, record.ranks.last().unwrap().last),
            (10 * u64::from(seconds), ranks - 1)
        );
        let counted: u64 = record.timeline.moments.iter().map(|moment| moment.split.steps).sum();
        assert_eq!(counted, record.steps * u64::from(ranks));
    }
}
