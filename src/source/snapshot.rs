//! `code.json` and `code.diff`: what a run's source held, so that a later run can say what has changed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use ddpl_shared::run_dir::RunDir;
use serde::{Deserialize, Serialize};

use super::{git, tree};

const FORMAT: u32 = 1;
const RECORD: &str = "code.json";
const DIFF: &str = "code.diff";
/// The job's GPUs wait while a run looks.
const MAX_ENTRIES: usize = 20_000;
const MAX_HASHED_BYTES: u64 = 1 << 20;
const MAX_FILES_SHOWN: usize = 10;

#[derive(Default, Serialize, Deserialize)]
pub struct CodeSnapshot {
    format: u32,
    pub command: Vec<String>,
    pub commit: Option<String>,
    /// Each file's fingerprint. A path below the working directory is relative to it.
    files: BTreeMap<String, String>,
    #[serde(skip)]
    diff: Option<String>,
}

fn fingerprint(path: &Path, size: u64) -> Option<String> {
    let checksum = if size > MAX_HASHED_BYTES { 0 } else { crc32c::crc32c(&fs::read(path).ok()?) };
    Some(format!("{size}-{checksum:08x}"))
}

impl CodeSnapshot {
    pub fn observe(program: Option<&Path>) -> Self {
        let tree = tree::find(&tree::roots(program, &[]), MAX_ENTRIES);
        let code = tree.tracked.into_iter().filter(|(path, _)| tree::is_code(path));
        Self::of(program, &Vec::from_iter(tree.files.into_iter().chain(code)))
    }

    pub(super) fn of(program: Option<&Path>, files: &[(PathBuf, u64)]) -> Self {
        let here = std::env::current_dir().unwrap_or_default();
        // A script's results are often JSON.
        let code =
            files.iter().filter(|(path, _)| path.extension().is_none_or(|ending| ending != "json"));
        let files = code.filter_map(|(path, size)| {
            let name = path.strip_prefix(&here).unwrap_or(path).to_string_lossy();
            Some((name.into(), fingerprint(path, *size)?))
        });
        let of_program = program
            .filter(|path| tree::is_code(path))
            .and_then(|path| git::top(&path.canonicalize().ok()?));
        let top = of_program.or_else(|| git::top(&here));
        let commit = top.as_deref().and_then(git::commit);
        let diff = top.as_deref().filter(|_| commit.is_some()).and_then(git::uncommitted_diff);
        Self { format: FORMAT, command: Vec::new(), commit, files: files.collect(), diff }
    }

    /// The built-in trainer's code is ddpl's own.
    pub fn without_source() -> Self {
        Self { format: FORMAT, ..Self::default() }
    }

    pub fn read(directory: &Path) -> Option<Self> {
        let read: Self = serde_json::from_slice(&fs::read(directory.join(RECORD)).ok()?).ok()?;
        Some(Self { diff: fs::read_to_string(directory.join(DIFF)).ok(), ..read })
    }

    /// Finds the latest snapshot of an earlier run.
    pub fn before(run_dir: &RunDir, run: u32) -> Option<Self> {
        (1..run).rev().take(100).find_map(|earlier| Self::read(&run_dir.logs(earlier)))
    }

    pub fn write(&self, directory: &Path) -> io::Result<()> {
        if let Some(diff) = &self.diff {
            fs::write(directory.join(DIFF), diff)?;
        }
        fs::write(directory.join(RECORD), format!("{:#}\n", serde_json::json!(self)))
    }

    /// A new file counts only if it is Python, since scripts write configs too.
    pub fn changed_since(&self, earlier: &Self) -> Vec<String> {
        let altered = earlier.files.iter().filter(|&(name, old)| self.files.get(name) != Some(old));
        let added = self
            .files
            .iter()
            .filter(|(name, _)| name.ends_with(".py") && !earlier.files.contains_key(*name));
        altered.chain(added).map(|(name, _)| name.clone()).collect()
    }
}

pub fn name_files(files: &[String]) -> String {
    let (shown, rest) = files.split_at(files.len().min(MAX_FILES_SHOWN));
    let shown = shown.join(", ");
    if rest.is_empty() { shown } else { format!("{shown} and {} more", rest.len()) }
}
