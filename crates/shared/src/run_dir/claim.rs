//! One job at a time holds a run directory.
//!
//! `flock` cannot be trusted on Lustre and NFS, and some file systems have no links, but an
//! exclusive create is atomic on all. Run N holds the directory from when it creates `claims/N`
//! until it marks that released or a higher claim appears.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, SystemTime};

use nix::unistd::gethostname;
use serde::{Deserialize, Serialize};

use super::{RunDir, events, files, names};
use crate::error::{Context, Error, Result};
use crate::system::procfs;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(3);
/// A holder that cannot be checked in any other way is dead after this long without a heartbeat.
const SILENCE: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClaimHolder {
    pub job: Option<HolderJob>,
    pub host: String,
    pub pid: i32,
    /// The boot and the namespace in which `pid` has meaning.
    pub pid_space: String,
    /// Tells the holder from a later process with its pid.
    pub start_ticks: u64,
}

/// A run of a scheduler's job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HolderJob {
    pub cluster: String,
    pub id: String,
    pub step: Option<u32>,
    pub requeues: u32,
}

impl ClaimHolder {
    pub fn this_process(host: String, job: Option<HolderJob>) -> Self {
        let pid = std::process::id() as i32;
        Self {
            job,
            host,
            pid,
            pid_space: procfs::pid_space(),
            start_ticks: procfs::stat(pid).map_or(0, |stat| stat.start_ticks),
        }
    }
}

pub struct Claim {
    pub run: u32,
    path: PathBuf,
}

impl Claim {
    /// `ask_scheduler` says whether a job is certainly alive or certainly over, if it can tell. It
    /// is also told whether the job is this user's.
    pub fn acquire(
        run_dir: &RunDir,
        me: &ClaimHolder,
        ask_scheduler: impl Fn(&HolderJob, bool) -> Option<bool>,
    ) -> Result<Self> {
        let attempt = format!("cannot claim {run_dir}");
        names::create_directories(&run_dir.claims()).or_input(&attempt)?;
        // After a purge of the claims, a run must still not take the number of an earlier one.
        let recorded = events::read(run_dir)?.into_iter().map(|(_, run, _)| run).max();
        let used = recorded.unwrap_or(0).max(highest(&run_dir.all_logs(), "run-").unwrap_or(0));
        let mut newest = highest(&run_dir.claims(), "").or_input(&attempt)?;
        loop {
            if let Some(holder) = live_holder(path(run_dir, newest), me, &ask_scheduler) {
                let job = holder.job.map(|job| format!("job {}, ", job.id)).unwrap_or_default();
                return Err(Error::input(format_args!(
                    "{run_dir} is in use by {job}process {} on {}",
                    holder.pid, holder.host
                ))
                .help("wait for that run or stop it, or give this one another --run-dir"));
            }
            newest = newest
                .max(used)
                .checked_add(1)
                .ok_or("no run number is left")
                .or_input(&attempt)?;
            let path = path(run_dir, newest);
            match create(&path, me) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::AlreadyExists => continue,
                Err(error) => return Err(error).or_input(&attempt),
            }
            let beating = path.clone();
            thread::Builder::new()
                .name("heartbeat".into())
                .spawn(move || beat(&beating))
                .or_failed(&attempt)?;
            return Ok(Self { run: newest, path });
        }
    }

    /// What to call when the run is over. It does I/O, so the caller picks the thread.
    pub fn into_release(self) -> impl FnOnce() -> io::Result<()> + Send {
        move || files::append_line(&self.path, b"released\n")
    }
}

fn create(path: &Path, me: &ClaimHolder) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    file.write_all(format!("{}\n", serde_json::json!(me)).as_bytes())
        .and_then(|()| files::write_back(&file))
        .inspect_err(|_| _ = fs::remove_file(path))
}

/// Finds the highest number that follows `prefix` in a directory's names, or 0 if none does.
fn highest(directory: &Path, prefix: &str) -> io::Result<u32> {
    let names = names::list(directory)?;
    let numbers = names.iter().filter_map(|name| name.to_str()?.strip_prefix(prefix)?.parse().ok());
    Ok(numbers.max().unwrap_or(0))
}

pub const LOST: &str = "another job has taken over the run directory";

/// Lists the claims, since this node may remember that the next one was not there.
pub fn is_lost(run_dir: &RunDir, run: u32) -> io::Result<bool> {
    Ok(highest(&run_dir.claims(), "")? > run)
}

/// Fails if a later run has taken the directory over.
pub fn check(run_dir: &RunDir, run: u32) -> io::Result<()> {
    if is_lost(run_dir, run)? { Err(io::Error::other(LOST)) } else { Ok(()) }
}

fn path(run_dir: &RunDir, run: u32) -> PathBuf {
    run_dir.claims().join(run.to_string())
}

fn beat(path: &PathBuf) {
    loop {
        thread::sleep(HEARTBEAT_INTERVAL);
        let _ = File::options()
            .write(true)
            .open(path)
            .and_then(|file| file.set_modified(SystemTime::now()));
    }
}

/// A released claim has a second line, and so is not a JSON value.
fn read(path: &Path) -> Option<ClaimHolder> {
    serde_json::from_slice(&files::read_if_present(path).ok()??).ok()
}

/// Opening the file makes NFS ask the server.
fn modified(path: &Path) -> Option<SystemTime> {
    File::open(path).and_then(|file| file.metadata()?.modified()).ok()
}

/// Gives no answer if the holder is on another host or in another namespace, where its pid means
/// something else.
fn is_running_beside(holder: &ClaimHolder, me: &ClaimHolder) -> Option<bool> {
    let is_same = |stat: procfs::Stat| stat.start_ticks == holder.start_ticks && !stat.is_exiting;
    if holder.host != me.host || holder.pid_space != me.pid_space {
        return None;
    }
    Some(procfs::stat(holder.pid).is_some_and(is_same))
}

/// The job of the latest claim, released or not.
pub fn last_job(run_dir: &RunDir) -> Option<HolderJob> {
    let last = path(run_dir, highest(&run_dir.claims(), "").ok()?);
    let text = files::read_if_present(&last).ok()??;
    serde_json::from_slice::<ClaimHolder>(text.split(|&byte| byte == b'\n').next()?).ok()?.job
}

pub fn last_heartbeat(run_dir: &RunDir, run: u32) -> Option<SystemTime> {
    modified(&path(run_dir, run))
}

pub fn is_this_users(run_dir: &RunDir, run: u32) -> bool {
    files::is_this_users(&path(run_dir, run))
}

/// A quick answer, good enough to show. It trusts the clocks.
pub fn seems_held(run_dir: &RunDir, run: u32) -> bool {
    let me =
        ClaimHolder::this_process(gethostname().unwrap_or_default().to_string_lossy().into(), None);
    let is_recent = |at: SystemTime| at.elapsed().unwrap_or_default() < 2 * SILENCE;
    read(&path(run_dir, run)).is_some_and(|holder| {
        is_running_beside(&holder, &me)
            .unwrap_or_else(|| last_heartbeat(run_dir, run).is_some_and(is_recent))
    })
}

fn live_holder(
    path: PathBuf,
    me: &ClaimHolder,
    ask_scheduler: impl Fn(&HolderJob, bool) -> Option<bool>,
) -> Option<ClaimHolder> {
    // Its holder may have created it, and be about to fill it in.
    let is_empty = || files::read_if_present(&path).is_ok_and(|read| read == Some(Vec::new()));
    happens_within(SILENCE, || !is_empty());
    let holder = read(&path)?;
    let by_scheduler = || ask_scheduler(holder.job.as_ref()?, files::is_this_users(&path));
    let known = is_running_beside(&holder, me).or_else(by_scheduler);
    if let Some(alive) = known {
        return alive.then_some(holder);
    }
    // The change may have been its release, so the claim is read again.
    if changes_within(&path, SILENCE) { read(&path) } else { None }
}

/// Waits less than `SILENCE`. It serves the holder's own job, which has other signs of its death
/// and less time.
pub fn has_heartbeat(run_dir: &RunDir, run: u32) -> bool {
    let path = path(run_dir, run);
    read(&path).is_some() && changes_within(&path, 2 * HEARTBEAT_INTERVAL + Duration::from_secs(1))
}

/// Only a change counts, since clocks differ.
fn changes_within(path: &Path, timeout: Duration) -> bool {
    let first = modified(path);
    happens_within(timeout, || modified(path) != first)
}

/// It counts the looks and not the time, since a stall of the disk holds up the holder too.
fn happens_within(timeout: Duration, has_happened: impl Fn() -> bool) -> bool {
    for _ in 0..timeout.as_millis() / POLL_INTERVAL.as_millis() {
        if has_happened() {
            return true;
        }
        thread::sleep(POLL_INTERVAL);
    }
    has_happened()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on(host: &str) -> ClaimHolder {
        ClaimHolder::this_process(
            host.into(),
            Some(HolderJob { cluster: "c".into(), id: "7".into(), step: Some(0), requeues: 0 }),
        )
    }

    #[test]
    fn of_many_at_once_exactly_one_gets_the_directory() {
        let directory = tempfile::tempdir().unwrap();
        let run_dir = RunDir::new(directory.path().into());
        let won = thread::scope(|scope| {
            let racers: Vec<_> = (0..8)
                .map(|_| scope.spawn(|| Claim::acquire(&run_dir, &on("a"), |_, _| None).is_ok()))
                .collect();
            racers.into_iter().map(|racer| racer.join().unwrap()).filter(|&has_won| has_won).count()
        });
        assert_eq!(won, 1);
    }

    #[test]
    fn a_holder_on_another_host_is_judged_by_its_scheduler_or_its_heartbeat() {
        let directory = tempfile::tempdir().unwrap();
        let run_dir = RunDir::new(directory.path().into());
        let first = Claim::acquire(&run_dir, &on("a"), |_, _| None).unwrap();
        let refusal = Claim::acquire(&run_dir, &on("b"), |_, _| None).err().unwrap();
        assert!(refusal.text().contains("is in use by job 7, process"), "{refusal}");
        assert!(check(&run_dir, first.run).is_ok());

        let second = Claim::acquire(&run_dir, &on("b"), |_, _| Some(false)).unwrap();
        assert!(check(&run_dir, first.run).is_err());
        second.into_release()().unwrap();
        assert_eq!(Claim::acquire(&run_dir, &on("c"), |_, _| Some(true)).unwrap().run, 3);
    }

    #[test]
    fn a_silent_holder_is_dead() {
        let directory = tempfile::tempdir().unwrap();
        let run_dir = RunDir::new(directory.path().into());
        files::publish(&path(&run_dir, 4), serde_json::json!(on("a")).to_string().as_bytes())
            .unwrap();
        assert_eq!(Claim::acquire(&run_dir, &on("b"), |_, _| None).unwrap().run, 5);
    }
}
