//! `--stage`: a data set on the node's own disk, for as long as the run lasts.

mod interruptible;
mod member_path;
mod pax_sparse;
mod tar_archive;
mod zip_archive;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use ddpl_shared::error::{Context, Result};
use ddpl_shared::run_dir::files;
use nix::sys::statvfs::statvfs;
use sha2::{Digest, Sha256};

pub(super) use self::interruptible::check_signals;
use super::{AgentContext, local_disk};

const PREFIX: &str = "stage-";
/// A link can make a directory its own descendant.
const MAX_DEPTH: usize = 40;

#[derive(Clone, Copy, PartialEq)]
enum StageKind {
    Copy,
    Tar,
    Zip,
}

pub struct StagedData {
    /// What the workers are told.
    pub path: PathBuf,
    directory: PathBuf,
    /// The task that has made the directory holds this, and removes the directory.
    lock: Option<File>,
}

impl StageKind {
    fn of(source: &Path) -> Self {
        let name = source.to_string_lossy().to_lowercase();
        match name.rsplit_once('.').filter(|_| source.is_file()) {
            Some((_, "tar" | "tgz")) => Self::Tar,
            Some((stem, "gz")) if stem.ends_with(".tar") => Self::Tar,
            Some((_, "zip")) => Self::Zip,
            _ => Self::Copy,
        }
    }
}

/// Keeps the error's kind, and gives all of its causes.
fn about(path: &Path, error: io::Error) -> io::Error {
    let causes =
        std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
    let text = Vec::from_iter(causes.map(ToString::to_string)).join(": ");
    io::Error::new(error.kind(), format!("{}: {text}", path.display()))
}

/// Calls `visit` with each directory and file, relative to `source`. Links are followed.
fn walk(
    source: &Path,
    inner: &Path,
    visit: &mut impl FnMut(&Path, &fs::Metadata) -> io::Result<()>,
) -> io::Result<()> {
    let path = PathBuf::from_iter(source.components().chain(inner.components()));
    let named = |error| about(&path, error);
    let found = path.metadata().map_err(named)?;
    if inner.components().count() > MAX_DEPTH {
        return Err(named(io::Error::other("a link leads back to its own directory")));
    }
    visit(inner, &found).map_err(named)?;
    if found.is_dir() {
        for entry in fs::read_dir(&path).map_err(named)? {
            walk(source, &inner.join(entry?.file_name()), visit)?;
        }
    }
    Ok(())
}

/// What gzip has packed needs more than this says.
fn bytes_needed(source: &Path, kind: StageKind) -> io::Result<u64> {
    if kind == StageKind::Zip {
        return zip_archive::unpacked_size(source);
    }
    let mut bytes = 0;
    walk(source, "".as_ref(), &mut |_, found| {
        bytes += found.len();
        Ok(())
    })?;
    Ok(bytes)
}

fn copy(source: &Path, kind: StageKind, target: &Path) -> io::Result<()> {
    match kind {
        StageKind::Tar => tar_archive::unpack(source, target),
        StageKind::Zip => zip_archive::unpack(source, target),
        StageKind::Copy => walk(source, "".as_ref(), &mut |inner, found| {
            let [from, to] = [source, target]
                .map(|root| PathBuf::from_iter(root.components().chain(inner.components())));
            check_signals()?;
            if found.is_dir() {
                fs::create_dir(to)?;
            } else if found.is_file() {
                fs::copy(from, to)?;
            }
            Ok(())
        }),
    }
}

/// An archive may have directories that cannot be written to.
fn remove(directory: &Path) {
    if fs::remove_dir_all(directory).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
    {
        let _ = std::process::Command::new("chmod").args(["-R", "u+rwX"]).arg(directory).status();
        let _ = fs::remove_dir_all(directory);
    }
}

/// What killed jobs have left on this node.
fn remove_abandoned(base: &Path, prefix: &str) {
    let entries = fs::read_dir(base).into_iter().flatten().flatten();
    for entry in
        entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()))
    {
        if let Some(_lock) = File::open(entry.path()).ok().filter(|file| file.try_lock().is_ok()) {
            remove(&entry.path());
        }
    }
}

pub fn check(source: &Path) -> Result<()> {
    source.metadata().map(drop).or_input(format_args!("cannot stage {}", source.display()))
}

impl StagedData {
    /// All of a node's tasks derive the same place.
    pub(super) fn locate(
        AgentContext { placement, run_dir, .. }: AgentContext,
        source: &Path,
    ) -> Result<Self> {
        let base = local_disk::find()
            .or_input("cannot stage the data")
            .map_err(|error| error.help("set TMPDIR to a local disk"))?;
        let of_run =
            hex::encode(&Sha256::digest(run_dir.path().as_os_str().as_encoded_bytes())[..8]);
        let directory = base.join(format!("{PREFIX}{}-{of_run}", placement.host()));
        let name = source.file_name().filter(|_| StageKind::of(source) == StageKind::Copy);
        Ok(Self { path: directory.join(name.unwrap_or("data".as_ref())), directory, lock: None })
    }

    /// A node's first task calls it. Returns what is wrong with this node, and fails if the source
    /// is at fault. After a signal that ends the job it returns nothing, and no worker will start.
    pub(super) fn fill(&mut self, source: &Path, host: &str) -> Result<Option<String>> {
        let (kind, base) =
            (StageKind::of(source), self.directory.parent().unwrap_or(&self.directory).to_owned());
        if let Err(why) = self.claim(&base, host) {
            return Ok(Some(format!("cannot make {}: {why}", self.directory.display())));
        }
        let free = statvfs(&base)
            .map_or(u64::MAX, |disk| disk.blocks_available().saturating_mul(disk.fragment_size()));
        let no_room = |needed: String| {
            Some(format!(
                "too little room in {}: {} needs {needed}, and {} MiB are free\n\
                 help: set TMPDIR to a larger local disk, or ask for one with --tmp",
                base.display(),
                source.display(),
                free >> 20
            ))
        };
        let copied = bytes_needed(source, kind).and_then(|needed| {
            if needed > free {
                return Ok(no_room(format!("{} MiB", needed.div_ceil(1 << 20))));
            }
            copy(source, kind, &self.path).map(|()| None)
        });
        match copied {
            Err(_) if check_signals().is_err() => Ok(None),
            Err(why) if files::is_lack_of_room(&why) => Ok(no_room("more".into())),
            copied => copied.or_input(format_args!("cannot copy or unpack {}", source.display())),
        }
    }

    /// Jobs on one node take turns, so that none finds a new directory unlocked.
    fn claim(&mut self, base: &Path, host: &str) -> io::Result<()> {
        let turn = File::open(base)?;
        turn.lock()?;
        remove_abandoned(base, &format!("{PREFIX}{host}-"));
        fs::create_dir(&self.directory)?;
        Ok(self.lock.insert(File::open(&self.directory)?).try_lock()?)
    }
}

impl Drop for StagedData {
    fn drop(&mut self) {
        if self.lock.is_some() {
            remove(&self.directory);
        }
    }
}
