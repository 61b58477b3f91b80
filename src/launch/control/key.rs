//! The job's key: `DDPL_TOKEN`, or a file in the run directory that only the user can read.

use std::path::PathBuf;
use std::{env, io};

use ddpl_shared::run_dir::{RunDir, files};
use sha2::{Digest, Sha512};
use tempfile::TempPath;

pub const TOKEN_VARIABLE: &str = "DDPL_TOKEN";
pub const KEY_HELP: &str = "give every node the same secret in DDPL_TOKEN, or a run directory that they all share\n  `openssl rand -hex 32` makes such a secret";

pub struct Key(pub [u8; 64]);

/// The leader's greeting gives this random name. No follower can have looked for the file before
/// it existed, so NFS has no "not found" to remember.
pub type KeyName = [u8; 16];

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

pub fn path(run_dir: &RunDir, name: &KeyName) -> PathBuf {
    run_dir.keys().join(hex::encode(name))
}

impl Key {
    fn from_token() -> Option<Self> {
        let token = env::var_os(TOKEN_VARIABLE).filter(|token| !token.is_empty())?;
        Some(Self(Sha512::digest(token.as_encoded_bytes()).into()))
    }

    /// The file, if there is one, lasts as long as the returned path.
    pub fn publish(run_dir: &RunDir, name: &KeyName) -> io::Result<(Self, Option<TempPath>)> {
        if let Some(key) = Self::from_token() {
            return Ok((key, None));
        }
        let (key, path) = (Self(random()?), path(run_dir, name));
        files::write_private(&path, &key.0)?;
        Ok((key, Some(TempPath::try_from_path(path)?)))
    }

    pub fn read(run_dir: &RunDir, name: &KeyName) -> io::Result<Self> {
        let invalid = |_| io::Error::from(io::ErrorKind::InvalidData);
        let from_file = || {
            let bytes = files::read_if_present(&path(run_dir, name))?;
            bytes.ok_or(io::ErrorKind::NotFound)?.try_into().map(Self).map_err(invalid)
        };
        Self::from_token().map_or_else(from_file, Ok)
    }
}
