//! A copy of the source for `submit --freeze`. It has each file at its absolute path below `tree/`,
//! and links for all that is around them, so that a path from `__file__` still leads to the data.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use ddpl_shared::error::{Context, Error, Result};

use super::snapshot::CodeSnapshot;
use super::tree;

const MAX_BYTES: u64 = 100 << 20;
const MAX_FILES: usize = 20_000;
const MAX_ENTRIES: usize = 500_000;
const LARGE_FILES_SHOWN: usize = 5;
/// How many directories above the source have links too, unless they are crowded.
const LEVELS_ABOVE: usize = 2;
const MAX_LINKS_ABOVE: usize = 200;
/// Words in a flag whose file is written, or is a name that Hydra looks up.
const NO_INPUTS: [&str; 12] = [
    "o", "out", "output", "outfile", "save", "dump", "write", "log", "result", "results", "name",
    "cn",
];

pub struct FreezePlan {
    program: Option<PathBuf>,
    roots: Vec<PathBuf>,
    files: Vec<(PathBuf, u64)>,
}

fn in_copy(copy: &Path, absolute: &Path) -> PathBuf {
    copy.join("tree").join(absolute.strip_prefix("/").unwrap_or(absolute))
}

fn fits(files: &[(PathBuf, u64)]) -> bool {
    files.len() <= MAX_FILES && files.iter().map(|(_, size)| size).sum::<u64>() <= MAX_BYTES
}

impl FreezePlan {
    pub fn new(program: Option<&Path>, more: &[PathBuf]) -> Result<Self> {
        for directory in more {
            fs::read_dir(directory)
                .or_input(format_args!("cannot freeze {}", directory.display()))?;
        }
        let roots = tree::roots(program, more);
        let tree::SourceTree { mut files, tracked, is_whole } = tree::find(&roots, MAX_ENTRIES);
        // A repository may hold a data set of small files, which the copy then links to.
        let has_room = fits(&[&files[..], &tracked].concat());
        files.extend(tracked.into_iter().filter(|(path, _)| has_room || tree::is_code(path)));
        if is_whole && fits(&files) {
            return Ok(Self { program: program.map(Into::into), roots, files });
        }
        let bytes: u64 = files.iter().map(|(_, size)| size).sum();
        let roots =
            Vec::from_iter(roots.iter().map(|root| root.display().to_string())).join(" and ");
        let error = Error::input(format_args!("the source in {roots} is too large to freeze")).note(format_args!(
            "it has {} files of {} MiB; the limits are {MAX_FILES} files, {} MiB, and {MAX_ENTRIES} names to look at",
            files.len(),
            bytes >> 20,
            MAX_BYTES >> 20
        ));
        files.sort_by_key(|&(_, size)| std::cmp::Reverse(size));
        let largest = files
            .iter()
            .take(LARGE_FILES_SHOWN)
            .map(|(path, size)| format!("{} KiB: {}", size >> 10, path.display()));
        Err(largest.fold(error, Error::note).help("submit from the project's own directory, or move what is no source elsewhere and link to its directory"))
    }

    pub fn copy_to(&self, copy: &Path) -> Result<()> {
        self.write(copy).or_input(format_args!("cannot copy the source to {}", copy.display()))
    }

    fn write(&self, copy: &Path) -> io::Result<()> {
        let is_inside = |path: &&Path| self.roots.iter().any(|root| path.starts_with(root));
        let parents =
            self.files.iter().flat_map(|(path, _)| path.ancestors().skip(1).take_while(is_inside));
        let inside = BTreeSet::from_iter(parents.chain(self.roots.iter().map(PathBuf::as_path)));
        for directory in &inside {
            fs::create_dir_all(in_copy(copy, directory))?;
        }
        // A file's own mode need not keep others out, if a directory above it did.
        for directory in
            inside.iter().copied().chain(self.roots.iter().flat_map(|root| root.ancestors()))
        {
            let copied = in_copy(copy, directory);
            let mode = copied.metadata()?.mode() & (directory.metadata()?.mode() | 0o7700);
            // Some file systems have no modes.
            let _ = fs::set_permissions(copied, fs::Permissions::from_mode(mode));
        }
        for (path, _) in &self.files {
            fs::copy(path, in_copy(copy, path))?;
        }
        let entries = |directory: &Path| fs::read_dir(directory).into_iter().flatten().flatten();
        let above = self.roots.iter().flat_map(|root| root.ancestors().skip(1).take(LEVELS_ABOVE));
        let above = above.filter(|directory| entries(directory).nth(MAX_LINKS_ABOVE).is_none());
        for entry in inside.iter().copied().chain(above).flat_map(entries) {
            let link = in_copy(copy, &entry.path());
            if entry.file_name() != "__pycache__" && link.symlink_metadata().is_err() {
                symlink(entry.path(), link).map_err(|why| {
                    io::Error::other(format!(
                        "--freeze needs symbolic links there, and cannot make one: {why}\n  \
                         help: put the run directory on another file system, or leave out --freeze"
                    ))
                })?;
            }
        }
        let roots =
            Vec::from_iter(self.roots.iter().map(|root| root.as_os_str())).join(OsStr::new("\0"));
        fs::write(copy.join("roots"), roots.as_encoded_bytes())?;
        CodeSnapshot::of(self.program.as_deref(), &self.files).write(copy)
    }
}

/// Finds the copy of a file, which may itself be gone by now.
fn find(copy: &Path, path: &Path) -> Option<PathBuf> {
    let parent = std::path::absolute(path).ok()?.parent()?.to_owned();
    let as_named = parent.canonicalize().unwrap_or(parent).join(path.file_name()?);
    // Python looks for modules beside the target of a link.
    let places = path.canonicalize().into_iter().chain([as_named]);
    // What the copy only links to is not frozen.
    let real_copy = copy.canonicalize().ok()?;
    places.map(|place| in_copy(copy, &place)).find(|frozen| {
        frozen.canonicalize().is_ok_and(|real| real.is_file() && real.starts_with(&real_copy))
    })
}

/// Puts the copies in place of the program, and of the code and configs that its arguments name.
pub fn redirect(copy: &Path, command: &mut [OsString]) {
    let mut before = String::new();
    for (at, word) in command.iter_mut().enumerate() {
        let text = word.to_string_lossy().into_owned();
        let (start, value) = text
            .split_once('=')
            .filter(|_| at > 0)
            .map_or(("", &**word), |(flag, value)| (&text[..=flag.len()], value.as_ref()));
        let flag = if start.is_empty() { &before } else { start };
        let is_no_input =
            flag.split(|c: char| !c.is_alphabetic()).any(|part| NO_INPUTS.contains(&part));
        let path = Path::new(value);
        let is_wanted = tree::is_code(path)
            || path.extension().is_some_and(|ending| ending == "json")
            || (at == 0 && path.components().count() > 1);
        if let Some(frozen) = find(copy, path).filter(|_| is_wanted && !is_no_input) {
            *word = [start.as_ref(), frozen.as_os_str()].join(OsStr::new(""));
        }
        before = if text.starts_with('-') && !text.contains('=') { text } else { String::new() };
    }
}
