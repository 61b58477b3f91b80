//! `--on-checkpoint`. A thread goes by the marks in the run directory, so each milestone gets the
//! command once, whichever run has saved it.

use std::fs::{self, File};
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ddpl_shared::run_dir::RunDir;
use ddpl_shared::run_dir::kept::{Mark, Marks};

use super::CHECK_INTERVAL;
use crate::checkpoints::{self, Checkpoint};
use crate::launch::background::{BackgroundResult, BackgroundTasks};

/// The next milestone's command waits for this one.
const TIMEOUT: Duration = Duration::from_secs(3600);
/// For the thread to kill a command and say so.
const TIDY_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Ending {
    /// The next run starts the commands that are left.
    puts_off: AtomicBool,
    is_over: AtomicBool,
}

pub struct MilestoneCommands {
    wake: Sender<()>,
    ending: Arc<Ending>,
    thread: JoinHandle<()>,
}

struct Caller {
    line: String,
    run_dir: RunDir,
    ending: Arc<Ending>,
    background: BackgroundTasks,
}

impl MilestoneCommands {
    pub(in crate::launch) fn start(
        line: String,
        run_dir: RunDir,
        background: BackgroundTasks,
    ) -> io::Result<Self> {
        let ((wake, calls), ending) = (channel(), Arc::default());
        let caller = Caller { line, run_dir, ending: Arc::clone(&ending), background };
        let thread =
            thread::Builder::new().name("commands".into()).spawn(|| caller.serve(calls))?;
        Ok(Self { wake, ending, thread })
    }

    pub fn look_for_milestones(&self) {
        let _ = self.wake.send(());
    }

    /// What is running when `is_late` says so is killed.
    pub fn finish(self, is_last_chance: bool, mut is_late: impl FnMut(Duration) -> bool) {
        let start = Instant::now();
        self.ending.puts_off.store(!is_last_chance, Relaxed);
        self.look_for_milestones();
        drop(self.wake);
        let wait_until = |is_over: &mut dyn FnMut() -> bool| {
            while !self.thread.is_finished() && !is_over() {
                thread::sleep(CHECK_INTERVAL / 5);
            }
        };
        wait_until(&mut || is_late(start.elapsed()));
        self.ending.is_over.store(true, Relaxed);
        let deadline = Instant::now() + TIDY_TIMEOUT;
        wait_until(&mut || Instant::now() >= deadline);
    }
}

impl Caller {
    fn serve(self, calls: Receiver<()>) {
        for step in Marks::read(&self.run_dir).unwrap_or_default().steps(Mark::Calling) {
            self.conclude(step, Err("was cut off by the end of an earlier run".into()));
        }
        for () in [()].into_iter().chain(calls) {
            let marks = Marks::read(&self.run_dir).unwrap_or_default();
            let is_due = |checkpoint: &Checkpoint| {
                checkpoint.is(Mark::Milestone) && !marks.has(Mark::Called, checkpoint.step)
            };
            for checkpoint in checkpoints::list(&self.run_dir).into_iter().flatten().filter(is_due)
            {
                self.call(&checkpoint);
            }
        }
    }

    fn call(&self, Checkpoint { step, path, .. }: &Checkpoint) {
        let is_over = || self.ending.is_over.load(Relaxed);
        if self.ending.puts_off.load(Relaxed) {
            return;
        }
        if is_over() {
            return self.report(*step, "was not run, since the job had to end");
        }
        if let Err(why) = File::create_new(Mark::Calling.path(&self.run_dir, *step)) {
            return self
                .report(*step, &format!("was not run, since that cannot be recorded: {why}"));
        }
        let (path, run_dir) = (path.to_string_lossy(), self.run_dir.path().to_string_lossy());
        let values = [("checkpoint", &*path), ("step", &step.to_string()), ("run_dir", &run_dir)];
        self.conclude(*step, super::run(&self.line, &values, |spent| spent > TIMEOUT || is_over()));
    }

    fn conclude(&self, step: u64, result: Result<(), String>) {
        let [calling, called] =
            [Mark::Calling, Mark::Called].map(|mark| mark.path(&self.run_dir, step));
        let _ = fs::rename(calling, called);
        if let Err(why) = result {
            self.report(step, &why);
        }
    }

    fn report(&self, step: u64, why: &str) {
        let message = format!("--on-checkpoint for step {step} {why}");
        self.background.send(BackgroundResult::CommandFailed(message));
    }
}
