//! `code.json` and `code.diff`: what a run's source held, so that a later run can say what has changed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use ddpl_shared::run_dir::{RunDir, files};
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
    /// The parts that could not be had, each with the reason.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub missing: BTreeMap<String, String>,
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
        let mut snapshot = Self::of(program, &Vec::from_iter(tree.files.into_iter().chain(code)));
        if !tree.is_whole {
            let why = format!("only the first {MAX_ENTRIES} names were looked at");
            snapshot.missing.insert("files".into(), why);
        }
        snapshot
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
        let mut missing = BTreeMap::new();
        let mut ask = |part: &str, git: fn(&Path) -> io::Result<String>| {
            let answer = git(top.as_deref()?);
            answer.map_err(|why| missing.insert(part.into(), why.to_string())).ok()
        };
        let commit = ask("commit", git::commit);
        let diff = commit.as_ref().and_then(|_| ask("diff", git::uncommitted_diff));
        let diff = diff.filter(|diff| !diff.is_empty());
        Self { format: FORMAT, command: Vec::new(), commit, files: files.collect(), missing, diff }
    }

    /// For a frozen copy that has lost its record.
    pub fn lost() -> Self {
        let missing =
            ["commit", "diff", "files"].map(|part| (part.into(), "its record is gone".into()));
        Self { missing: missing.into(), ..Self::without_source() }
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
            files::write_private(&directory.join(DIFF), diff.as_bytes())?;
        }
        let record = format!("{:#}\n", serde_json::json!(self));
        files::write_private(&directory.join(RECORD), record.as_bytes())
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
