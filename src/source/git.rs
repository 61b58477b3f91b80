//! What git says of a directory, where there is a git and a repository.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use ddpl_shared::system::subprocess;

const TIMEOUT: Duration = Duration::from_secs(10);

fn git(directory: &Path, words: &[&str]) -> io::Result<String> {
    let mut command = Command::new("git");
    // Many jobs may ask at once, and must not lock the user's index.
    command
        .current_dir(directory)
        .args(["--no-optional-locks", "-c", "diff.autoRefreshIndex=false"])
        .args(words);
    subprocess::output(command, TIMEOUT)
}

/// Finds the top of the repository without git. A repository of the home directory is not a project's.
pub fn top(directory: &Path) -> Option<PathBuf> {
    let found = directory.ancestors().find(|above| above.join(".git").exists())?;
    (Some(found) != std::env::home_dir().as_deref() || found == directory).then(|| found.into())
}

/// Those below a directory. Outside a repository there are none.
pub fn tracked_files(directory: &Path) -> Vec<PathBuf> {
    let listed = top(directory).and_then(|_| git(directory, &["ls-files", "-z"]).ok());
    listed.unwrap_or_default().split_terminator('\0').map(|name| directory.join(name)).collect()
}

pub fn commit(top: &Path) -> io::Result<String> {
    git(top, &["rev-parse", "HEAD"]).map(|text| text.trim().into())
}

/// A filter for display, as git-crypt's, would put what is encrypted in plain text.
pub fn uncommitted_diff(top: &Path) -> io::Result<String> {
    let plain = ["--no-ext-diff", "--no-textconv", "--no-color", "--submodule=diff"];
    let diff = git(top, &[&["diff"], &plain[..], &["HEAD"]].concat())?;
    if diff.len() as u64 >= subprocess::MAX_OUTPUT_BYTES {
        return Err(io::Error::other("it is too large"));
    }
    Ok(diff)
}
