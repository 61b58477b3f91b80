//! Under MPI nobody is told where the leader is. It says so in the name of a file, which the
//! others find by listing the directory: NFS may remember that a name they asked for was not there.

use std::path::PathBuf;
use std::{fs, io};

use ddpl_shared::run_dir::{files, names};
use tempfile::TempPath;

#[derive(Clone)]
pub struct LeaderAddressFile {
    pub directory: PathBuf,
    pub prefix: String,
}

impl LeaderAddressFile {
    pub fn hosts(&self) -> Vec<String> {
        let names = names::list(&self.directory).unwrap_or_default();
        let names = names.iter().filter_map(|name| name.to_str());
        names.filter_map(|name| name.strip_prefix(&self.prefix)).map(String::from).collect()
    }

    /// The file lasts as long as the returned path.
    pub fn publish(&self) -> io::Result<TempPath> {
        let path = |host: &str| self.directory.join(format!("{}{host}", self.prefix));
        // A leader that was killed leaves its own.
        for stale in self.hosts() {
            let _ = fs::remove_file(path(&stale));
        }
        let own = path(&nix::unistd::gethostname()?.to_string_lossy());
        files::append(&own)?;
        TempPath::try_from_path(own)
    }
}
