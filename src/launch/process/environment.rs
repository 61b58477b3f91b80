//! The variables that tell a worker who it is.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::net::{IpAddr, UdpSocket};
use std::path::Path;
use std::process::Command;

use ddpl_shared::channel;
use ddpl_shared::channel::store::StoreAddress;
use ddpl_shared::run_dir::RunDir;
use ddpl_shared::text::fill_word;

use super::container::Needs;
use super::private_dir::PrivateDir;
use super::program::ProgramKind;
use super::python;
use crate::cluster::{Placement, Scheduler};
use crate::job::layout::{GpuAccess, RankAssignment};
use crate::job::protocol::StartOrder;
use crate::launch::Launch;
use crate::launch::compile_cache::place;
use crate::launch::control::TOKEN_VARIABLE;

pub const ERROR_FILE: &str = "TORCHELASTIC_ERROR_FILE";

/// What is the same for all of an agent's workers.
pub struct SpawnContext<'a> {
    pub launch: &'a Launch,
    pub placement: &'a Placement,
    pub start: &'a StartOrder,
    pub run_dir: &'a RunDir,
    pub private: &'a PrivateDir,
    pub staged: Option<&'a Path>,
}

impl SpawnContext<'_> {
    pub(super) fn run_id(&self) -> String {
        let of_job = || self.placement.job.as_ref().map(|job| job.name());
        let given = self.launch.program.options.run_id.clone();
        given.or_else(of_job).unwrap_or_else(|| match self.placement.scheduler {
            Scheduler::Local => format!("local-{}", std::process::id()),
            // The same on every node.
            _ => format!("{}-{}", self.placement.scheduler.name(), self.start.run),
        })
    }

    pub(super) fn local_rank(&self, assignment: &RankAssignment) -> u32 {
        if self.launch.program.options.sees_one_gpu { 0 } else { assignment.local_rank }
    }

    /// What `--on-resume` adds to the command.
    fn resume_words(&self) -> Option<Vec<OsString>> {
        let on_resume = self.launch.program.options.on_resume.as_ref()?;
        Some(on_resume.arguments(self.run_dir.path(), self.start.checkpoint.as_deref()))
    }

    pub(super) fn words(&self, assignment: &RankAssignment) -> Vec<OsString> {
        let program = &self.launch.program;
        let mut words = program.command.clone();
        if let Some(at) = program.options.local_rank_at {
            words.insert(at, format!("--local-rank={}", self.local_rank(assignment)).into());
        }
        // The trainer's one argument is its task, in JSON.
        if program.kind != ProgramKind::Trainer {
            fill_words(&mut words, "run_dir", &self.run_dir.path().to_string_lossy());
        }
        words.extend(self.resume_words().unwrap_or_default());
        if let Some(staged) = self.staged.and_then(Path::to_str) {
            fill_words(&mut words, "staged", staged);
        }
        match &program.container {
            Some(container) => container.around(words, self.needs(assignment)),
            None => words,
        }
    }

    fn needs(&self, assignment: &RankAssignment) -> Needs<'_> {
        let Self { launch: Launch { program, options, .. }, private, .. } = self;
        let gpu_flag = if self.placement.devices.is_rocm { "--rocm" } else { "--nv" };
        let mut directories = vec![self.run_dir.path(), private.path()];
        let frozen = program.options.frozen.as_ref().map(|frozen| frozen.directory.as_path());
        let optional = [private.caches.as_deref(), self.staged, frozen];
        directories.extend(optional.into_iter().flatten());
        let (blocked, ignored) = program.kind.muted_signals(options.job.notice);
        Needs {
            gpu_flag: assignment.gpu.and(Some(gpu_flag)),
            directories,
            own_binary: private.own_binary.as_deref(),
            ignored_signals: [blocked, ignored].concat(),
            python_path: private.python_path.clone().unwrap_or_default(),
        }
    }

    /// Sets all that torchrun sets, and the channel's variables.
    pub(super) fn export(&self, command: &mut Command, assignment: &RankAssignment, socket: &Path) {
        let StartOrder { master_addr, master_port, run, .. } = self.start;
        let attempt = self.start.attempt();
        // An earlier attempt's must not be taken for this one's.
        let error_file = match attempt {
            0 => "error.json".into(),
            _ => format!("error-{attempt}.json"),
        };
        let error_file = self.run_dir.rank_log(*run, assignment.rank).with_extension(error_file);
        let options = &self.launch.program.options;
        let python_path =
            self.private.python_path.as_ref().filter(|_| self.launch.program.container.is_none());
        let numbers = [
            ("RANK", assignment.rank),
            ("WORLD_SIZE", assignment.world_size),
            ("LOCAL_RANK", self.local_rank(assignment)),
            ("LOCAL_WORLD_SIZE", assignment.local_world_size),
            ("GROUP_RANK", assignment.group_rank),
            ("GROUP_WORLD_SIZE", assignment.groups),
            ("ROLE_RANK", assignment.rank),
            ("ROLE_WORLD_SIZE", assignment.world_size),
            ("MASTER_PORT", u32::from(*master_port)),
            ("TORCHELASTIC_RESTART_COUNT", attempt),
            ("TORCHELASTIC_MAX_RESTARTS", self.launch.options.job.max_restarts),
            (channel::env::RUN_NUMBER, *run),
            (channel::env::NOTICE_SIGNAL, self.launch.options.job.notice.0 as u32),
        ];
        command
            .envs(numbers.map(|(name, number)| (name, number.to_string())))
            .env("ROLE_NAME", options.role())
            .env("MASTER_ADDR", master_addr)
            .env("TORCHELASTIC_RUN_ID", self.run_id())
            // Otherwise every rank would wait for a store that nobody hosts.
            .env("TORCHELASTIC_USE_AGENT_STORE", "False")
            .env(ERROR_FILE, error_file)
            .env(channel::env::SOCKET, socket)
            .env(channel::env::STORE, self.store_address(assignment))
            .env(channel::env::KEEP, serde_json::json!(self.launch.options.job.keep).to_string())
            .env(channel::env::RUN_DIR, self.run_dir.path())
            .envs(python_path.map(|own| ("PYTHONPATH", python::before_users_path(own))))
            .envs(options.frozen.iter().map(|copy| (channel::env::FROZEN, &copy.directory)))
            .envs(
                self.resume_words()
                    .map(|words| (channel::env::RESUME_WORDS, words.join("\n".as_ref()))),
            )
            .env_remove(channel::env::OWNER)
            .env_remove(channel::env::BELOW_PYTHON)
            .env_remove(TOKEN_VARIABLE);
        if let Some((staged, source)) = self.staged.zip(self.launch.options.stage.as_ref()) {
            command.env(channel::env::STAGED, staged).env(channel::env::STAGED_FROM, source);
        }
        if let (Ok(here), [_, ..]) = (env::current_dir(), &options.source_roots[..]) {
            let places = [&here].into_iter().chain(&options.source_roots);
            let places = Vec::from_iter(places.map(|path| path.as_os_str()));
            command.env(channel::env::SOURCE, places.join("\n".as_ref()));
        }
        if options.saves_directly {
            command.env_remove(channel::env::MEMORY_SAVES)
        } else {
            command.env(channel::env::MEMORY_SAVES, self.run_dir.path())
        };
        if options.resumes_trainers {
            command.env(channel::env::AUTO_RESUME, "1");
        }
        if self.launch.options.allow_changes {
            command.env(channel::env::ALLOW_CHANGES, "1");
        }
        if self.placement.exports_devices {
            command.env("CUDA_VISIBLE_DEVICES", self.placement.devices.selectors.join(","));
        }
        match assignment.gpu {
            Some(index) if options.sees_one_gpu => {
                command.envs(self.placement.devices.only(index)).env(channel::env::GPU, "0")
            }
            Some(index) => command.env(channel::env::GPU, index.to_string()),
            None => command.env_remove(channel::env::GPU),
        };
        if self.placement.job.is_some() && !options.keeps_slurm_env {
            command.envs(self.as_slurm_task(assignment));
        }
        let defaults = self.defaults(assignment).into_iter();
        command.envs(defaults.filter(|(name, _)| env::var_os(name).is_none()));
        let added = command.get_envs().filter_map(|(name, value)| {
            let (name, value) = (name.to_str()?, value?.to_str()?);
            (name != "PYTHONPATH" && !name.starts_with("SLURM_")).then_some((name, value))
        });
        let added = serde_json::json!(BTreeMap::from_iter(added));
        command.env(channel::env::ADDED, added.to_string());
    }

    fn store_address(&self, assignment: &RankAssignment) -> String {
        let hex = |path: &Path| hex::encode(path.as_os_str().as_encoded_bytes());
        let address = StoreAddress {
            socket: hex(&self.private.store_socket()),
            generation: self.start.generation,
            rank: assignment.rank,
            world_size: assignment.world_size,
            run: self.start.run,
            mounts: hex(&std::fs::read_link("/proc/self/ns/mnt").unwrap_or_default()),
            run_dir: hex(self.run_dir.path()),
        };
        serde_json::json!(address).to_string()
    }

    /// What Slurm would have set had each worker been a task. Some libraries believe nothing else.
    fn as_slurm_task(&self, assignment: &RankAssignment) -> Vec<(&'static str, String)> {
        let StartOrder { lost_nodes, workers_per_node: per_node, ranks_on_node, .. } = self.start;
        let Placement { nodes, node_rank, .. } = self.placement;
        let node = node_rank - lost_nodes.partition_point(|lost| lost < node_rank);
        let on_node: Vec<_> = ranks_on_node.iter().map(|rank| rank.to_string()).collect();
        let world_size = assignment.world_size.to_string();
        let mut where_set = vec![
            ("SLURM_NPROCS", world_size.clone()),
            ("SLURM_STEP_NUM_TASKS", world_size.clone()),
            ("SLURM_TASKS_PER_NODE", per_node.clone()),
            ("SLURM_STEP_TASKS_PER_NODE", per_node.clone()),
            ("SLURM_NTASKS_PER_NODE", on_node.len().to_string()),
            ("SLURM_CPUS_PER_TASK", assignment.threads.to_string()),
            ("SLURM_GTIDS", on_node.join(",")),
        ];
        if !lost_nodes.is_empty() {
            let left = (0..nodes.len()).filter(|node| lost_nodes.binary_search(node).is_err());
            let left: Vec<_> = left.map(|node| nodes[node].as_str()).collect();
            where_set.extend([
                ("SLURM_STEP_NODELIST", left.join(",")),
                ("SLURM_STEP_NUM_NODES", left.len().to_string()),
                ("SLURM_NNODES", left.len().to_string()),
            ]);
        }
        where_set.retain(|(name, _)| env::var_os(name).is_some());
        where_set.extend([
            ("SLURM_NTASKS", world_size),
            ("SLURM_PROCID", assignment.rank.to_string()),
            ("SLURM_LOCALID", self.local_rank(assignment).to_string()),
            ("SLURM_NODEID", node.to_string()),
        ]);
        where_set
    }

    /// The user's own settings override these.
    fn defaults(&self, assignment: &RankAssignment) -> Vec<(&'static str, String)> {
        let mut defaults = vec![
            ("OMP_NUM_THREADS", assignment.threads.to_string()),
            ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1".into()),
            ("PYTHONUNBUFFERED", "1".into()),
        ];
        // Gloo would offer the address of the host's name, which may be a loopback one.
        let interface = interface_facing(self.start.leader_address);
        defaults.extend(interface.map(|name| ("GLOO_SOCKET_IFNAME", name)));
        if let Some(caches) = self.private.caches.as_ref().and_then(|path| path.to_str()) {
            // Their writes are atomic on a local disk, so a node's ranks can share what they compile.
            defaults.push(("TORCHINDUCTOR_CACHE_DIR", format!("{caches}/inductor")));
            if env::var_os("TRITON_HOME").is_none() && !place::is_chosen_by_user() {
                defaults.push(("TRITON_CACHE_DIR", format!("{caches}/triton")));
            }
        }
        defaults.extend_from_slice(&self.launch.program.defaults);
        if self.launch.program.kind == ProgramKind::Trainer {
            // Else NCCL connects inside a collective's call, which no deadline can end.
            defaults.push(("NCCL_RUNTIME_CONNECT", "0".into()));
            defaults.extend(nccl_settings(assignment));
        }
        defaults
    }
}

fn fill_words(words: &mut [OsString], name: &str, value: &str) {
    for word in words {
        fill_word(word, &[(name, value)]);
    }
}

/// Connecting a UDP socket only looks up the route.
fn interface_facing(leader: IpAddr) -> Option<String> {
    let socket = UdpSocket::bind((crate::launch::any_address_like(leader), 0)).ok()?;
    socket.connect((leader, 1)).ok()?;
    let own = socket.local_addr().ok()?.ip();
    let mut interfaces = nix::ifaddrs::getifaddrs().ok()?;
    let facing = interfaces.find(|interface| {
        interface.address.is_some_and(|address| {
            address.as_sockaddr_in().is_some_and(|v4| v4.ip() == own)
                || address.as_sockaddr_in6().is_some_and(|v6| v6.ip() == own)
        })
    });
    Some(facing?.interface_name)
}

/// Keeps NCCL from the ways of linking GPUs that would fail.
fn nccl_settings(assignment: &RankAssignment) -> Vec<(&'static str, String)> {
    match assignment.gpu_access {
        GpuAccess::Open => Vec::new(),
        // NCCL refuses two ranks on one GPU, unless it believes them to be on different hosts.
        GpuAccess::Shared => vec![("NCCL_HOSTID", format!("ddpl-rank-{}", assignment.rank))],
        GpuAccess::Confined => {
            vec![("NCCL_P2P_DISABLE", "1".into()), ("NCCL_NVLS_ENABLE", "0".into())]
        }
    }
}
