//! The leader's thread that packs the cache whenever it has grown and settled. A run may be killed
//! at any time, so its end is too late.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ddpl_shared::run_dir::files;

use super::listing::{self, Listing};
use super::{CompileCache, archive};
use crate::launch::background::{self, BackgroundResult, BackgroundTasks};

const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A pause is this many times as long as the work before it, which takes a core from the workers.
const PAUSE_PER_WORK: u32 = 50;
/// It is well within Slurm's `KillWait`.
const END_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Packer {
    /// Dropping it has the thread do its last work.
    keep_alive: Sender<()>,
    is_finished: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Packer {
    /// Call it once the run directory is this run's.
    pub fn start(cache: CompileCache, background: BackgroundTasks) -> Option<Self> {
        let ((keep_alive, alive), is_finished) = (channel(), Arc::<AtomicBool>::default());
        let flag = is_finished.clone();
        let work = move || watch(cache, &alive, || !flag.load(Ordering::Relaxed), &background);
        let thread = thread::Builder::new().name("packer".into()).spawn(work).ok()?;
        Some(Self { keep_alive, is_finished, thread })
    }

    /// Packs what is new, or removes the archives of a job that has finished.
    pub fn end(self, is_finished: bool, is_interrupted: impl Fn() -> bool) {
        self.is_finished.store(is_finished, Ordering::Relaxed);
        drop(self.keep_alive);
        background::within_unless(END_TIMEOUT, is_interrupted, move || self.thread.join());
    }
}

fn watch(
    CompileCache { directory, archive, mut packed }: CompileCache,
    alive: &Receiver<()>,
    is_wanted: impl Fn() -> bool,
    background: &BackgroundTasks,
) {
    let Some(archives) = archive.parent() else { return };
    let (mut before, mut pause, mut has_warned) = (Listing::new(), SHORTEST_PAUSE, false);
    loop {
        let is_last = alive.recv_timeout(pause) != Err(RecvTimeoutError::Timeout);
        if !is_wanted() {
            let _ = files::remove(archives);
            return;
        }
        let (start, now) = (Instant::now(), listing::list(&directory));
        let mut least = SHORTEST_PAUSE;
        if (is_last || now == before) && !now.is_subset(&packed) {
            files::remove_partial(archives);
            match archive::pack(&directory, &now, &archive, &is_wanted) {
                Ok(true) => packed = now.clone(),
                Ok(false) => {}
                Err(why) => {
                    least = LONGEST_PAUSE;
                    if !std::mem::replace(&mut has_warned, true) {
                        background.send(BackgroundResult::Warning(format!(
                            "cannot write {}, so another node may compile afresh: {why}",
                            archive.display()
                        )));
                    }
                }
            }
        }
        if is_last {
            return;
        }
        (before, pause) = (now, (start.elapsed() * PAUSE_PER_WORK).clamp(least, LONGEST_PAUSE));
    }
}
