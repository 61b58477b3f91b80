//! The time that a job asks for, over several runs.

use std::time::{Duration, UNIX_EPOCH};

use ddpl_shared::run_dir::events::{History, RunEvent};
use ddpl_shared::run_dir::time_request::TimeRequest;

use super::world::{MINUTE, World};
use crate::cluster::slurm::ArrayPlace;
use crate::cluster::slurm::controller::JobState;
use crate::cluster::slurm::submitted::Submitted;
use crate::job::signal::Signal;

/// What lasts from one run to the next.
struct Job {
    request: TimeRequest,
    submitted: Submitted,
    max_requeues: Option<u32>,
    events: Vec<RunEvent>,
    requeues: u32,
    saved: u64,
    warnings: Vec<String>,
}

impl Job {
    fn new(limit: u32, time_min: Option<u32>) -> Self {
        let submitted = Submitted { limit: Some(limit), is_only_work: true, ..Default::default() };
        let (max_requeues, events, requeues, saved, warnings) = Default::default();
        let request = TimeRequest { limit, time_min };
        Self { request, submitted, max_requeues, events, requeues, saved, warnings }
    }

    /// Plays a run in a gap of so many minutes, if any, and returns its exit code.
    fn run(&mut self, gap: Option<u32>, play: impl FnOnce(&mut World)) -> u8 {
        self.request.limit = gap.unwrap_or(self.request.limit);
        let events = self.events.iter().map(|event| (UNIX_EPOCH, event.clone()));
        let mut world = World::new(self.requeues.into(), |settings| {
            settings.history = History::of(events, Some("1"));
            settings.options.max_requeues = self.max_requeues;
            settings.job.as_mut().unwrap().requeues = self.requeues;
        });
        (world.end, world.checkpoint) = (MINUTE * self.request.limit, self.saved);
        (world.slurm.request, world.submitted) = (Some(self.request), self.submitted);
        play(&mut world);
        let (code, _) = world.finish();
        self.events.push(RunEvent::RunStarted {
            version: String::new(),
            job: Some("1".into()),
            element: None,
            requeues: self.requeues,
            nodes: Vec::new(),
        });
        self.events.append(&mut world.events);
        self.warnings.append(&mut world.warnings);
        (self.request, self.saved) = (world.slurm.request.unwrap(), world.checkpoint);
        self.requeues += 1;
        code
    }

    fn asks(&self) -> (u32, Option<u32>) {
        (self.request.limit, self.request.time_min)
    }
}

fn stop_early(world: &mut World) {
    world.run(MINUTE).signal_all(Signal::USR1);
}

#[test]
fn a_job_asks_for_its_whole_limit_after_a_gap_whoever_requeues_it() {
    let mut job = Job::new(600, Some(2));
    job.run(Some(3), |_| {});
    assert_eq!(job.asks(), (600, Some(2)));
    job.run(Some(5), |world| {
        world.run(MINUTE).save_time = 10 * MINUTE;
        (world.slurm.phase, world.slurm.requeues) = (JobState::Completing, 2);
        world.signal_all(Signal::TERM);
        let request = world.run(Duration::from_secs(5)).slurm.request;
        assert_eq!(request.unwrap().limit, 600, "it must not wait for the save");
    });
    // Slurm has requeued it with no process left to ask, so one run keeps the gap's length.
    (job.request.limit, job.requeues) = (4, job.requeues + 1);
    job.run(None, |_| {});
    assert_eq!((job.asks(), &job.warnings[..]), ((600, Some(2)), &[][..]));
}

#[test]
fn a_limit_that_someone_has_changed_stays() {
    let mut job = Job::new(600, None);
    job.run(None, stop_early);
    job.run(Some(30), stop_early);
    assert_eq!(job.asks(), (30, None));
}

#[test]
fn short_runs_count_by_their_share_of_the_limit() {
    let mut job = Job::new(6, Some(1));
    job.max_requeues = Some(1);
    let codes = [2; 6].map(|gap| job.run(Some(gap), |_| {}));
    assert_eq!(codes, [75, 75, 75, 75, 75, 1]);
}

#[test]
fn a_gap_that_saved_nothing_is_no_failure_and_is_not_taken_again() {
    let mut job = Job::new(16, Some(1));
    let mut gaps = Vec::new();
    while job.run(job.request.time_min, |world| world.is_disk_full = true) == 75 {
        gaps.push(job.request.time_min.unwrap());
    }
    assert_eq!(gaps, [2, 4, 8, 16, 16, 16]);
}

#[test]
fn a_job_that_the_site_keeps_in_a_useless_gap_ends_soon() {
    let mut job = Job::new(600, Some(2));
    let useless = |world: &mut World| (world.is_disk_full, world.refuses_updates) = (true, true);
    assert_eq!([2; 3].map(|gap| job.run(Some(gap), useless)), [75, 75, 1]);
}

#[test]
fn auto_keeps_start_up_and_saves_to_a_fiftieth_of_a_run() {
    for save in [1, 20, 900] {
        let mut job = Job::new(600, None);
        job.submitted.is_auto = true;
        job.run(None, |world| {
            world.save_time = Duration::from_secs(save);
            stop_early(world)
        });
        let took = job.events.iter().find_map(|event| match event {
            RunEvent::Saved { seconds, .. } => Some(*seconds),
            _ => None,
        });
        // The first step ends within 2 s, and the lead is 2 minutes.
        let gap_for = |cost: f64| ((50.0 * cost / 60.0).ceil() as u32 + 2).min(600);
        let expected = gap_for(took.unwrap())..=gap_for(took.unwrap() + 2.0);
        assert!(expected.contains(&job.request.time_min.unwrap()), "{save}: {:?}", job.asks());
    }
}

#[test]
fn auto_gives_no_gap_to_a_job_that_has_not_saved() {
    let mut job = Job::new(600, None);
    job.submitted.is_auto = true;
    job.run(None, |world| {
        world.is_disk_full = true;
        stop_early(world)
    });
    assert_eq!(job.asks(), (600, None));
}

#[test]
fn the_last_run_asks_for_what_is_left_and_a_short_forecast_costs_one_requeue() {
    // A step takes over half a second, so 20 to 30 minutes are left after the first.
    let with_total = |world: &mut World| world.total_steps = 2500;
    let first_run = |is_only_work| {
        let mut job = Job::new(600, Some(120));
        job.submitted.is_only_work = is_only_work;
        job.run(None, |world| {
            with_total(world);
            stop_early(world)
        });
        job
    };
    assert_eq!(first_run(false).asks(), (600, Some(120)));
    let mut job = first_run(true);
    assert!((35..=50).contains(&job.request.limit), "{:?}", job.asks());
    assert_eq!(job.request.time_min, Some(job.request.limit));
    assert_eq!(first_run(true).run(None, with_total), 0);

    let slower =
        |world: &mut World| (world.total_steps, world.evaluation_time) = (2500, 2 * MINUTE);
    assert_eq!((job.run(None, slower), job.asks()), (75, (600, Some(120))));
}

#[test]
fn a_refusal_is_told_once_and_leaves_the_job_as_it_was() {
    let mut job = Job::new(600, Some(2));
    let codes = [3; 3].map(|gap| job.run(Some(gap), |world| world.refuses_updates = true));
    assert_eq!((codes, job.asks(), job.warnings.len()), ([75; 3], (3, Some(2)), 1));
}

#[test]
fn a_large_sweep_stays_within_slurms_default_rate_of_calls() {
    let mut calls = Vec::new();
    for before in 0..200 {
        let mut world = World::new(before.into(), |settings| {
            settings.job.as_mut().unwrap().place_in_array = Some(ArrayPlace { before, count: 200 });
            settings.options.expects_channel = false;
        });
        world.end = 40 * MINUTE;
        (world.slurm.request, world.submitted.limit) =
            (Some(TimeRequest { limit: 40, time_min: Some(5) }), Some(600));
        assert_eq!(world.finish(), (75, 1));
        // Slurm's own srun is what holds up their start, and it keeps trying.
        calls.extend(world.calls.into_iter().filter(|&at| at > 5 * MINUTE));
    }
    calls.sort();
    let (mut tokens, mut last) = (30.0, Duration::ZERO);
    for at in calls {
        tokens = f64::min(30.0, tokens + 2.0 * (at - last).as_secs_f64()) - 1.0;
        assert!(tokens >= 0.0, "a call at {at:?} was over the limit");
        last = at;
    }
}
