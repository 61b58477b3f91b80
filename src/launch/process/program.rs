//! What a worker runs, and the environment that tells it who it is.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::Command;

use crate::channel;
use crate::job::layout::{GpuAccess, Seat};
use crate::job::protocol::Start;
use crate::launch::control::TOKEN_VARIABLE;
use crate::record::RunDir;
use crate::subprocess::{self, is_executable, is_on_path};

/// Always the running binary, even after an upgrade has replaced its file.
pub const OWN_BINARY: &str = "/proc/self/exe";

/// Decides how the worker's signals are set when it starts.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Flavour {
    Other,
    Python,
    Trainer,
}

#[derive(Clone, Debug)]
pub struct Program {
    pub flavour: Flavour,
    pub command: Vec<OsString>,
    /// Variables that it gets unless the user has set them.
    pub defaults: Vec<(&'static str, String)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Python {
    Auto,
    Module,
    Never,
}

impl Program {
    /// One of ddpl's own workers.
    pub fn own(arguments: impl IntoIterator<Item = OsString>) -> Self {
        Self {
            flavour: Flavour::Trainer,
            command: [OWN_BINARY.into()].into_iter().chain(arguments).collect(),
            defaults: Vec::new(),
        }
    }

    /// `command` is the user's program and its arguments.
    pub fn of_user(mut command: Vec<OsString>, python: Python) -> Self {
        let path =
            Path::new(command.first().map_or(OsStr::new(""), OsString::as_os_str)).to_owned();
        let is_local_file =
            path.is_file() && (path.components().count() > 1 || !is_on_path(path.as_os_str()));
        let is_script = path.extension().is_some_and(|extension| extension == "py")
            || (is_local_file && !is_executable(&path));
        if python == Python::Module || (python == Python::Auto && is_script) {
            let interpreter = [subprocess::python(), "-u".into()];
            command.splice(
                ..0,
                interpreter.into_iter().chain((python == Python::Module).then(|| "-m".into())),
            );
            return Self { flavour: Flavour::Python, command, defaults: Vec::new() };
        }
        if is_local_file {
            command[0] = Path::new(".").join(&path).into();
        }
        let is_python =
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"));
        Self {
            flavour: if is_python { Flavour::Python } else { Flavour::Other },
            command,
            defaults: Vec::new(),
        }
    }
}

/// What is the same for all of an agent's workers.
pub struct Setting<'a> {
    pub program: &'a Program,
    pub start: &'a Start,
    pub run_dir: &'a RunDir,
    pub run_id: &'a str,
}

impl Setting<'_> {
    /// Sets all that torchrun sets, and the channel's variables.
    pub(super) fn export(&self, command: &mut Command, seat: &Seat, socket: &Path) {
        let Start { master_addr, master_port, run, .. } = self.start;
        let numbers = [
            ("RANK", seat.rank),
            ("WORLD_SIZE", seat.world_size),
            ("LOCAL_RANK", seat.local_rank),
            ("LOCAL_WORLD_SIZE", seat.local_world_size),
            ("GROUP_RANK", seat.group_rank),
            ("GROUP_WORLD_SIZE", seat.groups),
            ("ROLE_RANK", seat.rank),
            ("ROLE_WORLD_SIZE", seat.world_size),
            ("MASTER_PORT", u32::from(*master_port)),
            ("TORCHELASTIC_RESTART_COUNT", 0),
            ("TORCHELASTIC_MAX_RESTARTS", 0),
            (channel::env::RUN_NUMBER, *run),
        ];
        command
            .envs(numbers.map(|(name, number)| (name, number.to_string())))
            .env("ROLE_NAME", "default")
            .env("MASTER_ADDR", master_addr)
            .env("TORCHELASTIC_RUN_ID", self.run_id)
            // Otherwise every rank would wait for a store that nobody hosts.
            .env("TORCHELASTIC_USE_AGENT_STORE", "False")
            .env(
                "TORCHELASTIC_ERROR_FILE",
                self.run_dir.rank_log(*run, seat.rank).with_extension("error.json"),
            )
            .env(channel::env::SOCKET, socket)
            .env(channel::env::RUN_DIR, self.run_dir.path())
            .env_remove(TOKEN_VARIABLE);
        match seat.gpu {
            Some(index) => command.env(channel::env::GPU, index.to_string()),
            None => command.env_remove(channel::env::GPU),
        };
        let mut defaults = vec![
            ("OMP_NUM_THREADS", seat.threads.to_string()),
            ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1".into()),
            ("PYTHONUNBUFFERED", "1".into()),
        ];
        defaults.extend_from_slice(&self.program.defaults);
        if self.program.flavour == Flavour::Trainer {
            defaults.extend(nccl_settings(seat));
        }
        command.envs(defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
    }
}

/// Keeps NCCL from the ways of linking GPUs that would fail.
fn nccl_settings(seat: &Seat) -> Vec<(&'static str, String)> {
    match seat.gpu_access {
        GpuAccess::Open => Vec::new(),
        // NCCL refuses two ranks on one GPU, unless it believes them to be on different hosts.
        GpuAccess::Shared => vec![("NCCL_HOSTID", format!("ddpl-rank-{}", seat.rank))],
        GpuAccess::Confined => {
            vec![("NCCL_P2P_DISABLE", "1".into()), ("NCCL_NVLS_ENABLE", "0".into())]
        }
    }
}
