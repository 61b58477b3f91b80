//! Starting a generation's keepers. A thread does it, since a new process waits for the shared disk:
//! it inherits the agent's open files, and NFS writes them back before it lets go of them.

use std::ffi::OsString;
use std::io::{self, PipeWriter, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::{fs, thread};

use ddpl_shared::run_dir::names;

use super::environment::SpawnContext;
use super::keeper::{self, KeeperReport};
use super::warm::WarmPython;
use crate::job::agent::WorkerExit;
use crate::launch::json_socket::send_with_files;

pub(super) struct KeeperStart {
    pub command: Command,
    /// The worker's own command.
    pub words: Vec<OsString>,
    pub cpus: Vec<usize>,
    /// A request to the warm Python is written here.
    pub request_file: PathBuf,
    pub stdin: OwnedFd,
    pub stdout: PipeWriter,
    pub stderr: PipeWriter,
    /// The keeper's end.
    pub socket: UnixStream,
}

pub(super) fn start_all(
    context: &SpawnContext,
    keepers: Vec<KeeperStart>,
    warm: Option<&WarmPython>,
) -> io::Result<()> {
    let warm = warm.map(WarmPython::requests).transpose()?;
    let directories = [context.run_dir.path().into(), context.run_dir.checkpoints()];
    let checkpoint = context.start.checkpoint.clone().map(PathBuf::from);
    thread::Builder::new().name("starter".into()).spawn(move || {
        // NFS then forgets which names were missing, which the last workers may have asked it.
        for directory in directories {
            let _ = fs::read_dir(directory).map(|mut entries| entries.next());
        }
        // A script that does not find it may start from nothing.
        let unseen = checkpoint.and_then(|path| names::await_path(&path).err());
        for mut keeper in keepers {
            let started = match &unseen {
                Some(why) => Err(WorkerExit::not_started("from its checkpoint", why)),
                // A warm Python that refuses has said why.
                None if warm.as_ref().is_some_and(|warm| keeper.fork(warm).is_ok()) => Ok(()),
                None => {
                    let command = keeper.command.stdin(keeper.stdin);
                    let process = command.stdout(keeper.stdout).stderr(keeper.stderr).spawn();
                    process.map(drop).map_err(|why| WorkerExit::not_started("its keeper", &why))
                }
            };
            if let Err(exit) = started {
                let report = KeeperReport::Exited(exit);
                let _ = writeln!(keeper.socket, "{}", serde_json::json!(report));
            }
        }
    })?;
    Ok(())
}

impl KeeperStart {
    /// Has the warm Python start a worker, and then its keeper. It does not wait.
    fn fork(&self, warm: &UnixStream) -> io::Result<()> {
        let request = serde_json::json!({
            "binary": format!("/proc/{}/exe", std::process::id()),
            "keeper_name": keeper::NAME.to_string_lossy(),
            "words": self.words,
            "environment": Vec::from_iter(self.command.get_envs()),
            "cpus": self.cpus,
        });
        // In a file, so that many requests fit in the socket while it is busy with an import.
        fs::write(&self.request_file, request.to_string())?;
        let Self { stdin, stdout, stderr, socket, .. } = self;
        let files = [stdin.as_raw_fd(), stdout.as_raw_fd(), stderr.as_raw_fd(), socket.as_raw_fd()];
        send_with_files(warm, &self.request_file, &files).map(drop)
    }
}
