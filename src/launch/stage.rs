//! `--stage`: a data set on the node's own disk, for as long as the run lasts.

use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, IsTerminal, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use nix::sys::statvfs::statvfs;
use sha2::{Digest, Sha256};

use super::{AgentContext, local_disk};
use crate::error::{Context, Result};
use crate::job::signal::Signal;
use crate::procfs;

const PREFIX: &str = "stage-";
/// A link can make a directory its own descendant.
const MAX_DEPTH: usize = 40;

#[derive(Clone, Copy, PartialEq)]
enum StageKind {
    Copy,
    Tar,
    TarGz,
    Zip,
}

pub struct StagedData {
    /// What the workers are told.
    pub path: PathBuf,
    directory: PathBuf,
    /// Held by the task that has made it, and removes it.
    lock: Option<File>,
}

/// Signals are held until the loop runs, and a cancelled job must not copy on.
struct Interruptible<R>(R, u32);

fn check_signals() -> io::Result<()> {
    let pending = procfs::pending_signals(std::process::id() as i32);
    // Without a terminal, INT may be a mere warning.
    match pending.contains(Signal::TERM.0)
        || (pending.contains(Signal::INT.0) && io::stdin().is_terminal())
    {
        true => Err(io::Error::other("stopped")),
        false => Ok(()),
    }
}

impl<R: Read> Read for Interruptible<R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.1 = (self.1 + 1) % 64;
        if self.1 == 0 {
            check_signals()?;
        }
        self.0.read(bytes)
    }
}

impl<R: Seek> Seek for Interruptible<R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}

impl StageKind {
    fn of(source: &Path) -> Self {
        let name = source.to_string_lossy().to_lowercase();
        let endings = [
            (".tar", Self::Tar),
            (".tar.gz", Self::TarGz),
            (".tgz", Self::TarGz),
            (".zip", Self::Zip),
        ];
        endings
            .into_iter()
            .find(|(ending, _)| name.ends_with(ending) && source.is_file())
            .map_or(Self::Copy, |it| it.1)
    }
}

fn open(path: &Path) -> io::Result<BufReader<Interruptible<File>>> {
    Ok(BufReader::with_capacity(1 << 20, Interruptible(File::open(path)?, 0)))
}

/// Calls `visit` with each directory and file, relative to `source`. Links are followed.
fn walk(
    source: &Path,
    inner: &Path,
    visit: &mut impl FnMut(&Path, &fs::Metadata) -> io::Result<()>,
) -> io::Result<()> {
    let path = PathBuf::from_iter(source.components().chain(inner.components()));
    let named =
        |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
    let found = path.metadata().map_err(named)?;
    if inner.components().count() > MAX_DEPTH {
        return Err(named(io::Error::other("a link leads back to its own directory")));
    }
    visit(inner, &found).map_err(named)?;
    let entries = found.is_dir().then(|| fs::read_dir(&path)).transpose().map_err(named)?;
    entries
        .into_iter()
        .flatten()
        .try_for_each(|entry| walk(source, &inner.join(entry?.file_name()), visit))
}

/// At least so many, for what gzip has packed.
fn bytes_needed(source: &Path, kind: StageKind) -> io::Result<u64> {
    if kind == StageKind::Zip {
        return Ok(zip::ZipArchive::new(open(source)?)?.decompressed_size().unwrap_or(0) as u64);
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
        StageKind::Tar => tar::Archive::new(open(source)?).unpack(target),
        StageKind::TarGz => tar::Archive::new(MultiGzDecoder::new(open(source)?)).unpack(target),
        StageKind::Zip => Ok(zip::ZipArchive::new(open(source)?)?.extract(target)?),
        StageKind::Copy => walk(source, "".as_ref(), &mut |inner, found| {
            let [from, to] = [source, target]
                .map(|it| PathBuf::from_iter(it.components().chain(inner.components())));
            check_signals()?;
            match found.is_dir() {
                true => fs::create_dir(to),
                false if found.is_file() => fs::copy(from, to).map(drop),
                false => Ok(()),
            }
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
        entries.filter(|it| it.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()))
    {
        if let Some(_lock) = File::open(entry.path()).ok().filter(|it| it.try_lock().is_ok()) {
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
            .map_err(|it| it.help("set TMPDIR to a local disk"))?;
        let of_run =
            hex::encode(&Sha256::digest(run_dir.path().as_os_str().as_encoded_bytes())[..8]);
        let directory = base.join(format!("{PREFIX}{}-{of_run}", placement.host()));
        let name = source.file_name().filter(|_| StageKind::of(source) == StageKind::Copy);
        Ok(Self { path: directory.join(name.unwrap_or("data".as_ref())), directory, lock: None })
    }

    /// For the first task of a node. Returns what is wrong with this node, and fails if the source
    /// is at fault. After a signal that ends the job it returns nothing, and no worker will start.
    pub(super) fn fill(&mut self, source: &Path, host: &str) -> Result<Option<String>> {
        let (kind, base) =
            (StageKind::of(source), self.directory.parent().unwrap_or(&self.directory).to_owned());
        if let Err(why) = self.claim(&base, host) {
            return Ok(Some(format!("cannot make {}: {why}", self.directory.display())));
        }
        let free = statvfs(&base)
            .map_or(u64::MAX, |it| it.blocks_available().saturating_mul(it.fragment_size()));
        let no_room = |needed: String| {
            Some(format!(
                "too little room in {}: {} needs {needed}, and {} MiB are free\n\
                 help: set TMPDIR to a larger local disk, or ask for one with --tmp",
                base.display(),
                source.display(),
                free >> 20
            ))
        };
        let copied = bytes_needed(source, kind).and_then(|needed| match needed > free {
            true => Ok(no_room(format!("{} MiB", needed.div_ceil(1 << 20)))),
            false => copy(source, kind, &self.path).map(|()| None),
        });
        match copied {
            Err(_) if check_signals().is_err() => Ok(None),
            Err(why)
                if [ErrorKind::StorageFull, ErrorKind::QuotaExceeded].contains(&why.kind()) =>
            {
                Ok(no_room("more".into()))
            }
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
