//! Naming, publishing and pruning checkpoints, for every kind of save: the trainer's, those from
//! memory, and those that a script writes itself.
//!
//! Without ddpl a script falls back on `_standalone.py`. Both are held to `publishing.json` in the
//! tests' fixtures.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::files::{self, PARTIAL_PREFIX, sync_directory};
use super::kept::{Mark, Marks};
use super::{RunDir, claim, names};

/// This follows the prefix of all hidden names, and marks a checkpoint that is being removed.
const PRUNED: &str = "pruned-";
pub const DEFAULT_KEEP: usize = 3;

/// The checkpoints `step-N` and a suffix in one directory.
pub struct CheckpointSeries {
    pub directory: PathBuf,
    pub suffix: OsString,
    pub keep: usize,
    /// A second save of a step is `step-N.1`. Otherwise it replaces the first.
    pub numbers_repeats: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ListedCheckpoint {
    pub step: u64,
    repeat: u64,
    pub path: PathBuf,
}

impl ListedCheckpoint {
    /// Takes it out of the series, unless the user has pinned it just now.
    pub fn retire(&self, run_dir: &RunDir) -> io::Result<()> {
        let hidden = hide(&self.path)?;
        if Marks::read(run_dir).is_ok_and(|marks| !marks.has(Mark::Pinned, self.step)) {
            // NFS keeps a file for as long as it is open on this node. The next save tries again.
            let _ = files::remove(&hidden);
            return Ok(());
        }
        fs::rename(hidden, &self.path)
    }
}

/// Half of a directory that is being removed would pass for a checkpoint.
fn hide(path: &Path) -> io::Result<PathBuf> {
    let draw = getrandom::u64().map_err(io::Error::other)?;
    let hidden = path.with_file_name(format!("{PARTIAL_PREFIX}{PRUNED}{draw:x}"));
    fs::rename(path, &hidden).map(|()| hidden)
}

/// The run whose claim must still hold.
#[derive(Clone)]
pub struct Publisher {
    pub run_dir: RunDir,
    pub run: u32,
}

impl CheckpointSeries {
    pub fn of_resume(run_dir: &RunDir, keep: usize) -> Self {
        Self { directory: run_dir.checkpoints(), suffix: "".into(), keep, numbers_repeats: true }
    }

    pub fn of_trainer(run_dir: &RunDir, keep: usize) -> Self {
        let suffix = ".safetensors".into();
        Self { directory: run_dir.checkpoints(), suffix, keep, numbers_repeats: false }
    }

    /// Lists the checkpoints by step, the oldest first.
    pub fn list(&self) -> io::Result<Vec<ListedCheckpoint>> {
        let names = names::list(&self.directory)?;
        let mut found = Vec::from_iter(names.iter().filter_map(|name| self.parse(name)));
        found.sort();
        Ok(found)
    }

    fn parse(&self, name: &OsStr) -> Option<ListedCheckpoint> {
        let stem = name.as_encoded_bytes().strip_suffix(self.suffix.as_encoded_bytes())?;
        let numbers = str::from_utf8(stem).ok()?.strip_prefix("step-")?;
        let (step, repeat) =
            numbers.split_once('.').filter(|_| self.numbers_repeats).unwrap_or((numbers, "0"));
        let number = |digits: &str| digits.parse().ok().filter(|_| !digits.starts_with('+'));
        let path = self.directory.join(name);
        Some(ListedCheckpoint { step: number(step)?, repeat: number(repeat)?, path })
    }

    pub fn path(&self, step: u64, repeat: u64) -> PathBuf {
        let mut name = OsString::from(format!("step-{step}"));
        if repeat > 0 {
            name.push(format!(".{repeat}"));
        }
        name.push(&self.suffix);
        self.directory.join(name)
    }

    /// Makes a checkpoint of `partial`, which is whole, synced and in this directory, and then
    /// removes the oldest that have no mark. The save is done even if that fails, and then this returns a warning.
    pub fn publish(&self, partial: &Path, step: u64, by: &Publisher) -> io::Result<Option<String>> {
        // A later step is damaged, or from work that was given up. It must not push out this one.
        let mut older = self.list()?;
        older.retain(|checkpoint| checkpoint.step <= step);
        let same = older.last().filter(|checkpoint| checkpoint.step == step);
        let repeat =
            same.filter(|_| self.numbers_repeats).map(|same| same.repeat.saturating_add(1));
        let whole = self.path(step, repeat.unwrap_or(0));
        older.retain(|checkpoint| checkpoint.path != whole);

        claim::check(&by.run_dir, by.run)?;
        // A rename replaces only a file by a file.
        if whole.is_dir() || (partial.is_dir() && whole.exists()) {
            let replaced = hide(&whole)?;
            fs::rename(partial, &whole).inspect_err(|_| _ = fs::rename(replaced, &whole))?;
        } else {
            fs::rename(partial, &whole)?;
        }
        sync_directory(&self.directory)?;
        Ok(self.prune(&older, step, &by.run_dir).err().map(|why| why.to_string()))
    }

    fn prune(&self, older: &[ListedCheckpoint], newest: u64, run_dir: &RunDir) -> io::Result<()> {
        let prefix = format!("{PARTIAL_PREFIX}{PRUNED}");
        for name in names::list(&self.directory).unwrap_or_default() {
            if name.as_encoded_bytes().starts_with(prefix.as_bytes()) {
                let _ = files::remove(&self.directory.join(name));
            }
        }
        let explain = |what: &str, path: &Path, why| {
            io::Error::other(format!("cannot {what} {}: {why}", path.display()))
        };
        let marks = Marks::read(run_dir).map_err(|why| explain("list", &run_dir.kept(), why))?;
        let best = marks.best_among(older.iter().map(|checkpoint| checkpoint.step).chain([newest]));
        let surplus = &older[..older.len().saturating_sub(self.keep.saturating_sub(1))];
        let mut result = Ok(());
        for checkpoint in surplus {
            if marks.reasons_to_keep(checkpoint.step, best).is_empty()
                && let Err(why) = checkpoint.retire(run_dir)
                && why.kind() != io::ErrorKind::NotFound
            {
                result = Err(explain("remove the old checkpoint", &checkpoint.path, why));
            }
        }
        result
    }

    /// Moves the files of one rank's directory into that of another.
    pub fn merge(&self, part: &Path, target: &Path) -> io::Result<()> {
        if !names::exists(part)? {
            let directory = self.directory.display();
            return Err(io::Error::other(format!("the ranks do not all see the same {directory}")));
        }
        for name in names::list(part)? {
            let (from, to) = (part.join(&name), target.join(&name));
            if from.symlink_metadata()?.is_dir() && to.is_dir() {
                self.merge(&from, &to)?;
            } else {
                fs::rename(from, to)?;
            }
        }
        let _ = fs::remove_dir(part);
        sync_directory(target)
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Deserialize)]
    struct Case {
        about: String,
        suffix: String,
        keep: usize,
        numbers_repeats: bool,
        /// A name that ends with a slash is a directory's.
        before: Vec<String>,
        step: u64,
        is_directory: bool,
        /// Of the run directory. The save is run 1's.
        claims: Vec<u32>,
        #[serde(default)]
        marks: Vec<String>,
        /// Absent if the save is refused.
        published: Option<String>,
        after: Vec<String>,
    }

    fn make(directory: &Path, name: &str, text: &str) {
        let path = directory.join(name);
        if name.ends_with('/') {
            fs::create_dir(&path).unwrap();
            fs::write(path.join(text), "").unwrap();
        } else {
            fs::write(path, text).unwrap();
        }
    }

    #[test]
    fn publishes_and_prunes_as_the_shared_cases_say() {
        let cases = include_str!("../../../../tests/fixtures/publishing.json");
        for case in serde_json::from_str::<Vec<Case>>(cases).unwrap() {
            let home = tempfile::tempdir().unwrap();
            let run_dir = RunDir::new(home.path().into());
            let directory = run_dir.checkpoints();
            fs::create_dir(&directory).unwrap();
            for claim in &case.claims {
                files::append(&run_dir.claims().join(claim.to_string())).unwrap();
            }
            for mark in &case.marks {
                files::append(&run_dir.kept().join(mark)).unwrap();
            }
            for name in &case.before {
                make(&directory, name, "old");
            }
            make(&directory, if case.is_directory { "partial/" } else { "partial" }, "new");
            let Case { keep, numbers_repeats, about, .. } = case;
            let series =
                CheckpointSeries { directory, suffix: case.suffix.into(), keep, numbers_repeats };
            let partial = series.directory.join("partial");
            let result = series.publish(&partial, case.step, &Publisher { run_dir, run: 1 });
            assert_eq!(result.ok(), case.published.as_ref().map(|_| None), "{about}");

            let mut left = names::list(&series.directory).unwrap();
            left.sort();
            assert_eq!(left, Vec::from_iter(case.after.iter().map(OsString::from)), "{about}");
            match case.published.map(|name| series.directory.join(name)) {
                Some(new) if case.is_directory => assert_eq!(names::list(&new).unwrap(), ["new"]),
                Some(new) => assert_eq!(fs::read_to_string(new).unwrap(), "new"),
                None => {}
            }
        }
    }
}
