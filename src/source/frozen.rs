//! Running from a frozen copy. A program keeps the project's own paths, so that it finds its data and
//! writes where it would have. `_frozen.py` has Python read the copies of files that have changed. Any
//! other program can only be given their paths.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf, absolute};
use std::time::SystemTime;
use std::{fs, io};

use ddpl_shared::error::{Context, Result};

use super::{arguments, tree};

#[derive(Clone, Debug)]
pub struct FrozenSource {
    pub directory: PathBuf,
    /// The files whose copies the command names, each with the time of that copy.
    replaced: Vec<(PathBuf, Option<SystemTime>)>,
}

pub(super) fn in_copy(copy: &Path, absolute: &Path) -> PathBuf {
    copy.join("tree").join(absolute.strip_prefix("/").unwrap_or(absolute))
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().ok()?.modified().ok()
}

fn differ(one: &Path, other: &Path) -> bool {
    fs::read(one).ok() != fs::read(other).ok()
}

impl FrozenSource {
    pub fn open(directory: &Path) -> Result<Self> {
        let found = fs::read_dir(directory.join("tree")).and_then(|_| directory.canonicalize());
        let directory = found
            .or_input(format_args!("cannot read the frozen source in {}", directory.display()))
            .map_err(|error| error.help("submit it again"))?;
        Ok(Self { directory, replaced: Vec::new() })
    }

    /// Finds the copy of a file, which may itself be gone by now.
    pub fn copy_of(&self, path: &Path) -> Option<PathBuf> {
        let parent = absolute(path).ok()?.parent()?.to_owned();
        let as_named = parent.canonicalize().unwrap_or(parent).join(path.file_name()?);
        // Python looks for modules beside the target of a link.
        let places = path.canonicalize().into_iter().chain([as_named]);
        // The copies of earlier releases have links to what is not frozen.
        places.map(|place| in_copy(&self.directory, &place)).find(|frozen| {
            frozen
                .canonicalize()
                .is_ok_and(|real| real.is_file() && real.starts_with(&self.directory))
        })
    }

    pub fn original_of(&self, copy: &Path) -> PathBuf {
        copy.strip_prefix(self.directory.join("tree"))
            .map_or(copy.into(), |rest| Path::new("/").join(rest))
    }

    /// One script may source or include another beside it, so all come from the same place.
    fn has_changed_scripts(&self, directory: &Path) -> bool {
        let mut entries = fs::read_dir(directory).into_iter().flatten().flatten();
        entries.any(|entry| match (entry.file_type(), entry.path()) {
            (Ok(kind), path) if kind.is_dir() => self.has_changed_scripts(&path),
            (_, path) => tree::is_script(&path) && differ(&path, &self.original_of(&path)),
        })
    }

    /// For a program that is not Python: names the copies of it and of its configs, where they differ.
    pub fn redirect(&mut self, command: &mut [OsString]) {
        let has_changed_scripts = self.has_changed_scripts(&self.directory.join("tree"));
        for (at, word) in command.iter_mut().enumerate() {
            let (flag, path) = arguments::path_in(word);
            let is_run = tree::is_script(path) || (at == 0 && path.components().count() > 1);
            let is_source = is_run || tree::is_code(path) || tree::is_config(path);
            let Some(copy) = self.copy_of(path).filter(|_| is_source) else { continue };
            if (is_run && has_changed_scripts) || differ(path, &copy) {
                self.replaced.push((path.into(), modified(&copy)));
                *word = [flag, copy.as_os_str()].join(OsStr::new(""));
            }
        }
    }

    pub fn replaced(&self) -> impl Iterator<Item = &Path> {
        self.replaced.iter().map(|(path, _)| path.as_path())
    }

    /// A file that the program has written was an output, and belongs where the user had named it.
    pub fn deliver_outputs(&self) -> io::Result<()> {
        for (path, time) in self.replaced.iter().filter(|(path, _)| tree::is_config(path)) {
            if let Some(copy) = self.copy_of(path).filter(|copy| modified(copy) != *time) {
                fs::copy(copy, path)?;
            }
        }
        Ok(())
    }
}
