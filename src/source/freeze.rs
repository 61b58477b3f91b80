//! Making the copy of the source for `submit --freeze`. It has each file at its absolute path below
//! `tree/`, and no link, so that whoever copies a run directory gets only the run.

use std::ffi::OsStr;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::{fs, io};

use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::run_dir::files;

use super::frozen::in_copy;
use super::snapshot::CodeSnapshot;
use super::tree;

const MAX_BYTES: u64 = 100 << 20;
const MAX_FILES: usize = 20_000;
const MAX_ENTRIES: usize = 500_000;
const LARGE_FILES_SHOWN: usize = 5;

pub struct FreezePlan {
    program: Option<PathBuf>,
    roots: Vec<PathBuf>,
    files: Vec<(PathBuf, u64)>,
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
        // A repository may hold a data set of small files, which is then left where it is.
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
        // A file's own mode need not keep others out, if a directory above it or its group did.
        files::create_private_directories(&copy.join("tree"))?;
        for (path, _) in &self.files {
            let frozen = in_copy(copy, path);
            files::create_private_directories(frozen.parent().unwrap_or(copy))?;
            let modified = path.metadata()?.modified()?;
            fs::copy(path, &frozen)?;
            // It only spares the job a comparison.
            let _ = File::open(frozen).and_then(|file| file.set_modified(modified));
        }
        let roots =
            Vec::from_iter(self.roots.iter().map(|root| root.as_os_str())).join(OsStr::new("\0"));
        fs::write(copy.join("roots"), roots.as_encoded_bytes())?;
        CodeSnapshot::of(self.program.as_deref(), &self.files).write(copy)
    }
}
