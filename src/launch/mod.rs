//! The one poll loop that runs `job`'s state machines, and the sockets, signals, processes and
//! files around it.

mod background;
mod compile_cache;
pub mod control;
mod divergence_advice;
mod event_loop;
mod job_controller;
pub mod job_dirs;
pub mod json_socket;
mod last_record;
mod leader_driver;
mod local_disk;
mod local_workers;
mod mark_writer;
pub mod master_addr;
mod memory_saves;
mod metrics_writer;
pub mod node_check;
pub mod on_resume;
mod orphan;
pub mod output;
mod performance_writer;
pub mod poll_source;
pub mod process;
mod requeue_pool;
mod room;
mod run_dir_lock;
mod run_dir_watch;
mod sampler;
pub mod stage;
mod store;
pub mod takeover;
mod trace_file;
pub mod user_commands;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{PathBuf, absolute};
use std::time::Duration;

use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::run_dir::{RunDir, files, names};
use nix::unistd::{AccessFlags, access};

use self::control::Rendezvous;
use self::event_loop::EventLoop;
use self::output::routing::Routing;
use self::process::program::Program;
use crate::cluster::{Peers, Placement, ProcessEnv, Scheduler};
use crate::job::options::JobOptions;
use crate::record::experiment::Experiment;

/// How long an agent with an error of its own looks for a leader that does not have it.
const LEADER_SEARCH_TIMEOUT: Duration = Duration::from_secs(3);

/// The launch options, with their defaults filled in.
pub struct LaunchOptions {
    pub job: JobOptions,
    pub node_rank: Option<usize>,
    pub endpoints: Endpoints,
    pub binds_cpus: bool,
    pub node_check: Option<PathBuf>,
    pub stage: Option<PathBuf>,
    pub image: Option<PathBuf>,
    pub allow_changes: bool,
    pub from: Option<String>,
    pub on_checkpoint: Option<String>,
    pub on_end: Option<String>,
}

impl LaunchOptions {
    /// With no scheduler, places ddpl among the peers that these options or a pod's variables name.
    pub fn place(&mut self, placement: Placement, process_env: &ProcessEnv) -> Result<Placement> {
        let endpoints = &mut self.endpoints;
        let mut peers = Peers {
            nodes: self.job.nodes.as_ref().map(|nodes| *nodes.end()),
            node_rank: self.node_rank,
            master_addr: endpoints.master_addr.clone().or(endpoints.endpoint.clone()),
            master_port: endpoints.master_port,
        };
        let mut placement = placement.among(process_env, &mut peers)?;
        if placement.scheduler.keeps_nodes_apart() {
            (endpoints.master_addr, endpoints.master_port) = (peers.master_addr, peers.master_port);
        }
        master_addr::check_spelling(&mut placement, endpoints)?;
        Ok(placement)
    }
}

/// Where agents and workers meet, if the user has said.
#[derive(Default)]
pub struct Endpoints {
    pub master_addr: Option<String>,
    /// This node's own address.
    pub local_addr: Option<String>,
    /// The first node's, to be used only if no scheduler knows it.
    pub endpoint: Option<String>,
    pub master_port: Option<u16>,
    pub control_port: Option<u16>,
}

pub struct Launch {
    pub options: LaunchOptions,
    pub program: Program,
    pub experiment: Experiment,
    pub location: RunDirLocation,
    pub routing: Routing,
}

#[derive(Clone, Copy)]
struct AgentContext<'a> {
    placement: &'a Placement,
    launch: &'a Launch,
    run_dir: &'a RunDir,
}

#[derive(PartialEq)]
pub enum RunDirLocation {
    /// Where the same command will find it again.
    Stable(PathBuf),
    /// It is named after the job, so only a requeue finds it again.
    OfJob(PathBuf),
    Temporary,
}

fn any_address_like(address: IpAddr) -> IpAddr {
    if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// Runs this task's part of the job, and returns the job's exit code.
pub fn launch(placement: &Placement, launch: &Launch) -> Result<u8> {
    let run = |run_dir: &RunDir| {
        EventLoop::run(AgentContext { placement, launch, run_dir })
            .map_err(|error| takeover::leave_bad_node(placement, &launch.options.job, error))
    };
    let (RunDirLocation::Stable(path) | RunDirLocation::OfJob(path)) = &launch.location else {
        let temporary = files::private_temporary_directory("ddpl-run-", &std::env::temp_dir());
        let path = temporary.or_input("cannot create a temporary run directory")?.keep();
        let run_dir = RunDir::new(absolute(path).or_input("cannot find the working directory")?);
        let code = run(&run_dir);
        let has_output =
            launch.routing.leaves_output_only_in_the_run_dir() || trace_file::is_wanted();
        if !run_dir.has_files_from_workers() && !has_output {
            let _ = std::fs::remove_dir_all(run_dir.path());
        }
        return code;
    };
    let is_leader = placement.agent() == 0;
    if is_leader {
        room::await_room(placement, &launch.options.job, &RunDir::new(path.clone()))?;
    }
    let created = names::create_directories(path)
        .and_then(|()| Ok(access(path, AccessFlags::W_OK)?))
        // The leader makes it once there is room.
        .or_else(|why| if files::is_lack_of_room(&why) && !is_leader { Ok(()) } else { Err(why) })
        .and_then(|()| absolute(path))
        .or_input(format_args!("cannot write to the run directory {}", path.display()))
        .map_err(|error| error.help("choose another with --run-dir"));
    match created {
        Ok(path) => run(&RunDir::new(path)),
        Err(error) => refuse(placement, &launch.options, error),
    }
}

/// Ends this task for an error that the whole job most likely has, such as a bad config. The
/// leader reports it; another agent does only if the leader is up, and so does not have it.
pub fn refuse(placement: &Placement, options: &LaunchOptions, error: Error) -> Result<u8> {
    let endpoints = &options.endpoints;
    // The job is lost if this node's fault is taken for everyone's, and the leader may be busy with its check.
    let timeout = match error.node_fault() {
        Some(_) => LEADER_SEARCH_TIMEOUT + options.job.node_timeout,
        None => LEADER_SEARCH_TIMEOUT,
    };
    let is_leader_up = || match placement.scheduler {
        Scheduler::Slurm => Rendezvous::new(placement, endpoints, None).is_leader_up(timeout),
        // It cannot be looked for without the run directory, so each node speaks once.
        _ => placement.local_task == 0,
    };
    let error = match placement.agent() {
        0 => error,
        _ if is_leader_up() => error.note(format_args!("(on {})", placement.host())),
        _ => return Ok(error.code()),
    };
    Err(takeover::leave_bad_node(placement, &options.job, error))
}
