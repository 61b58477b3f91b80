//! parent.json: the checkpoint of another run from which this one has branched.

use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{RunDir, files};
use crate::error::{Context, Error, Result};

pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Parent {
    pub format: u32,
    pub run_dir: PathBuf,
    pub step: u64,
    /// A checksum of the `--from` that chose it. That may name another by now, as `@best` does.
    pub asked: u32,
    /// It is false while the branch is being made.
    pub is_whole: bool,
}

impl Parent {
    pub fn read(run_dir: &RunDir) -> Result<Option<Self>> {
        let attempt = format!("cannot read {}", run_dir.parent().display());
        let bytes = files::read_if_present(&run_dir.parent()).or_input(&attempt)?;
        let parent = bytes.map(|bytes| serde_json::from_slice::<Self>(&bytes)).transpose();
        match parent.or_input(&attempt)? {
            Some(newer) if newer.format > FORMAT => {
                Err(Error::input(format_args!("{run_dir} was written by a newer ddpl"))
                    .help("upgrade ddpl"))
            }
            parent => Ok(parent),
        }
    }

    pub fn write(&self, run_dir: &RunDir) -> io::Result<()> {
        files::publish(&run_dir.parent(), &serde_json::to_vec_pretty(self)?)
    }
}
