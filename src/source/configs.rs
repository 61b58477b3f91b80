//! The configs that are part of an experiment: files that were there when it began, and that its
//! program reads and does not write. `logs/configs/` has a copy of each. `_configs.py` notes those that
//! Python reads in the project, and `NamedConfigs` those that the command names, in any language.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf, absolute};
use std::sync::{Mutex, PoisonError};
use std::{env, fs, io};

use ddpl_shared::error::Result;
use ddpl_shared::run_dir::{RunDir, files, names};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};

use super::frozen::FrozenSource;
use super::{arguments, tree};
use crate::record::experiment::{self, Experiment};

/// A larger file is data.
pub const MAX_BYTES: u64 = 1 << 20;
/// An entry's name is one of these, and the config's path.
const READ: &str = "read-";
const WRITTEN: &str = "written-";
/// A file that is newer than this entry was made by the job.
const BEGUN: &str = "begun";

/// The path is relative if it is below the working directory, so that a project can move.
fn entry_name(kind: &str, config: &Path) -> io::Result<OsString> {
    let mut plain = PathBuf::new();
    for part in absolute(config)?.components() {
        if part == Component::ParentDir { _ = plain.pop() } else { plain.push(part) }
    }
    let name = plain.strip_prefix(env::current_dir()?).unwrap_or(&plain).to_string_lossy();
    Ok(format!("{kind}{}", name.replace('%', "%25").replace('/', "%2F")).into())
}

fn as_read_by_job(config: &Path, frozen: Option<&FrozenSource>) -> PathBuf {
    frozen.and_then(|frozen| frozen.copy_of(config)).unwrap_or(config.into())
}

/// Each config that differs now, with its copy. One that is gone is for the program to miss.
fn changed(run_dir: &RunDir, frozen: Option<&FrozenSource>) -> Vec<(String, PathBuf)> {
    let entries = names::list(&run_dir.configs()).unwrap_or_default();
    let changed = entries.iter().filter_map(|entry| {
        let name = entry.to_str()?.strip_prefix(READ)?;
        let config = name.replace("%2F", "/").replace("%25", "%");
        let now = fs::read(as_read_by_job(config.as_ref(), frozen)).ok()?;
        let is_output = entries.contains(&format!("{WRITTEN}{name}").into());
        let copy = run_dir.configs().join(entry);
        (!is_output && fs::read(&copy).ok()? != now).then_some((config, copy))
    });
    changed.collect()
}

/// Returns the configs that have changed under an experiment with results, which is an error unless allowed.
pub fn check(
    run_dir: &RunDir,
    frozen: Option<&FrozenSource>,
    allow_changes: bool,
) -> Result<Vec<String>> {
    let changed = changed(run_dir, frozen);
    if changed.is_empty() || Experiment::owner(run_dir)?.is_none() {
        return Ok(Vec::new());
    }
    if allow_changes {
        return Ok(changed.into_iter().map(|(config, _)| config).collect());
    }
    let tell = |(config, copy): (String, PathBuf)| {
        format!("{config} has changed; what the job had read is in {}", RunDir::new(copy))
    };
    Err(experiment::refusal(run_dir, changed.into_iter().map(tell).collect()))
}

/// The caller must hold the claim. With `is_new`, the configs are whatever this run reads.
pub fn begin(run_dir: &RunDir, is_new: bool) -> io::Result<()> {
    let directory = run_dir.configs();
    if is_new {
        let entries = names::list(&directory).unwrap_or_default();
        for entry in
            entries.iter().filter(|entry| !entry.as_bytes().starts_with(WRITTEN.as_bytes()))
        {
            files::remove(&directory.join(entry))?;
        }
    }
    files::create_private_directories(&directory)?;
    files::append(&directory.join(BEGUN)).map(drop)
}

/// `words` are a program and its arguments. The first Python file among them is code, and no config.
pub fn named_by(words: &[OsString]) -> Vec<PathBuf> {
    let mut has_script = words.iter().any(|word| word == "-m");
    let paths = words.iter().map(|word| arguments::path_in(word).1).filter(|path| {
        let is_python = path.extension() == Some(OsStr::new("py"));
        tree::is_config(path) || (is_python && std::mem::replace(&mut has_script, true))
    });
    paths.map(PathBuf::from).collect()
}

/// Learns from the kernel which of them a program on this node reads, before it has written to it.
pub struct NamedConfigs {
    inotify: Inotify,
    /// Those that nothing has touched yet, each with the path and the contents of its copy to be.
    untouched: Mutex<Vec<(WatchDescriptor, PathBuf, Vec<u8>)>>,
}

impl NamedConfigs {
    pub fn watch(
        run_dir: &RunDir,
        named: &[PathBuf],
        frozen: Option<&FrozenSource>,
    ) -> Option<Self> {
        named.first()?;
        let begun = run_dir.configs().join(BEGUN).metadata().ok()?.modified().ok()?;
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok()?;
        let uses =
            AddWatchFlags::IN_ACCESS | AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_DELETE_SELF;
        let mut untouched = Vec::new();
        for config in named {
            let (source, copy) = (as_read_by_job(config, frozen), entry_name(READ, config).ok()?);
            let is_old = |file: fs::Metadata| {
                file.is_file()
                    && file.len() <= MAX_BYTES
                    && file.modified().is_ok_and(|time| time <= begun)
            };
            let copy = run_dir.configs().join(copy);
            if source.metadata().is_ok_and(is_old)
                && !copy.exists()
                && let Ok(contents) = fs::read(&source)
            {
                let watches = [&source, config].map(|path| inotify.add_watch(path, uses));
                untouched.extend(
                    watches
                        .into_iter()
                        .flatten()
                        .map(|watch| (watch, copy.clone(), contents.clone())),
                );
            }
        }
        Some(Self { inotify, untouched: Mutex::new(untouched) })
    }

    pub fn note_reads(&self) -> io::Result<()> {
        let mut untouched = self.untouched.lock().unwrap_or_else(PoisonError::into_inner);
        while !untouched.is_empty()
            && let Ok(events) = self.inotify.read_events()
        {
            for event in events {
                let touched = untouched.extract_if(.., |(watch, ..)| *watch == event.wd).last();
                let _ = self.inotify.rm_watch(event.wd);
                if let Some((_, copy, contents)) = touched
                    && event.mask.contains(AddWatchFlags::IN_ACCESS)
                {
                    files::write_private(&copy, &contents)?;
                }
            }
        }
        Ok(())
    }
}
