//! How `ddpl stacks` reaches a leader, and gets its answer: through files that only the job's owner
//! can make count, and read.

use std::path::{Path, PathBuf};
use std::{fs, io};

use ddpl_shared::run_dir::{RunDir, files};

const OWNER_ONLY: u32 = 0o600;

/// It removes its files when it is dropped.
pub struct StackRequest(PathBuf);

fn prefix(run: u32) -> String {
    format!("stacks-{run}-")
}

fn answer_path(request: &Path) -> PathBuf {
    request.with_extension("answer")
}

/// A listing shows what NFS would still deny to a look-up by name.
fn listed(directory: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}

impl StackRequest {
    pub fn make(run_dir: &RunDir, run: u32) -> io::Result<Self> {
        let id = getrandom::u64().map_err(io::Error::other)?;
        let path = run_dir.claims().join(format!("{}{id:x}.request", prefix(run)));
        files::stage(&path, b"", OWNER_ONLY)?.persist(&path)?;
        Ok(Self(path))
    }

    pub fn answer(&self) -> Option<String> {
        let answer = answer_path(&self.0);
        listed(answer.parent()?).find(|entry| entry.path() == answer)?;
        fs::read_to_string(answer).ok()
    }
}

impl Drop for StackRequest {
    fn drop(&mut self) {
        for path in [&self.0, &answer_path(&self.0)] {
            let _ = fs::remove_file(path);
        }
    }
}

pub fn pending(run_dir: &RunDir, run: u32) -> Vec<PathBuf> {
    let is_request = |entry: &fs::DirEntry| {
        let is_named = entry
            .file_name()
            .to_str()
            .is_some_and(|name| name.starts_with(&prefix(run)) && name.ends_with(".request"));
        // A link could lead to any file of the owner's.
        is_named
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && files::is_this_users(&entry.path())
    };
    listed(&run_dir.claims()).filter(is_request).map(|entry| entry.path()).collect()
}

pub fn answer_all(run_dir: &RunDir, run: u32, text: &str) -> io::Result<()> {
    for request in pending(run_dir, run) {
        let _ = fs::remove_file(&request);
        files::stage(&request, text.as_bytes(), OWNER_ONLY)?.persist(answer_path(&request))?;
    }
    Ok(())
}
