//! The launch options, as flags and as keys of `[launch]`.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use ddpl_shared::config::{Field, Section, expand_path};
use ddpl_shared::error::Result;
use ddpl_shared::run_dir::DEFAULT_ROOT;
use ddpl_shared::text::duration;
use sha2::{Digest, Sha256};

use super::keeping::KeepFlags;
use crate::job::layout::Nproc;
use crate::job::options::{JobOptions, RequeueMode};
use crate::job::signal::Signal;
use crate::launch::{Endpoints, LaunchOptions};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Launch options")]
pub struct LaunchFlags {
    /// Workers on each node: a number, gpu or cpu [default: auto, one for each GPU, else for each task]
    #[arg(long, value_name = "N", aliases = ["nproc_per_node", "nproc"], env = "PET_NPROC_PER_NODE", value_parser = Nproc::parse)]
    nproc_per_node: Option<Nproc>,

    /// The job's nodes. With MIN:MAX it goes on without nodes that fail, while MIN are left [default: found]
    #[arg(long, value_name = "N", alias = "nnode", env = "PET_NNODES", value_parser = parse_nodes)]
    nnodes: Option<RangeInclusive<usize>>,

    /// Without a scheduler: this node's number, from 0
    #[arg(long, value_name = "N", alias = "node_rank", env = "PET_NODE_RANK")]
    node_rank: Option<u32>,

    /// Where checkpoints, metrics and logs go [default: ddpl-runs/NAME]
    #[arg(long, value_name = "DIR")]
    pub run_dir: Option<PathBuf>,

    /// Go on in a run directory although the config, data or command has changed
    #[arg(long)]
    allow_changes: bool,

    /// How long before the time limit to stop [default: 2m, or more after slow saves or steps; at most a quarter of the limit]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    lead: Option<Duration>,

    /// Time between checkpoints [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    checkpoint_every: Option<Duration>,

    /// The signal that tells a program to save and exit [default: USR1]
    #[arg(long, value_name = "SIGNAL", value_parser = Signal::parse)]
    notice_signal: Option<Signal>,

    /// Whether to requeue an unfinished job: auto, always or never [default: auto, if the workers can save]
    #[arg(long, value_name = "WHEN", value_parser = RequeueMode::parse)]
    pub requeue: Option<RequeueMode>,

    /// The most requeues of one job [default: 100, or 10 for programs that do not report steps]
    #[arg(long, value_name = "N")]
    max_requeues: Option<u32>,

    /// From `ddpl submit --chain`
    #[arg(long, hide = true)]
    chained: bool,

    /// How often to restart the workers after a failure or a hang [default: 3 for train, else 0]
    #[arg(long, value_name = "N", alias = "max_restarts", env = "PET_MAX_RESTARTS")]
    pub max_restarts: Option<u32>,

    /// End the workers after this long without a step [default: 10m for train; else only a warning, after 10m]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    hang_timeout: Option<Duration>,

    /// How long workers may go on after another has finished [default: 30m]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    exit_timeout: Option<Duration>,

    /// How long to wait for all nodes to start [default: 5m, or 1h with --stage]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    pub join_timeout: Option<Duration>,

    /// How long a node may be silent before it counts as lost [default: 60s]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    node_timeout: Option<Duration>,

    /// A program to run on each node before the workers. A node where it fails is left out
    #[arg(long, value_name = "PROGRAM")]
    node_check: Option<PathBuf>,

    /// A directory, file or archive to copy or unpack to each node's local disk, at $DDPL_STAGED or {staged}
    #[arg(long, value_name = "PATH")]
    stage: Option<PathBuf>,

    /// An Apptainer or Singularity image to run the workers in
    #[arg(long, value_name = "IMAGE")]
    container: Option<PathBuf>,

    /// Do not bind workers to the CPUs near their GPUs
    #[arg(long)]
    no_cpu_bind: bool,

    /// The address of the first node [default: found]
    #[arg(long, value_name = "HOST", alias = "master_addr", env = "PET_MASTER_ADDR", value_parser = parse_host)]
    master_addr: Option<String>,

    /// The workers' MASTER_PORT [default: a free one]
    #[arg(long, value_name = "PORT", alias = "master_port", env = "PET_MASTER_PORT", value_parser = parse_port)]
    master_port: Option<u16>,

    /// The port on which ddpl's own processes meet [default: derived from the job]
    #[arg(long, value_name = "PORT", value_parser = parse_port)]
    control_port: Option<u16>,

    #[command(flatten)]
    pub keeping: KeepFlags,
}

/// An IPv6 address may be in brackets.
pub fn parse_host(text: &str) -> Result<String, String> {
    Ok(text.trim().trim_start_matches('[').trim_end_matches(']').into())
}

fn parse_nodes(text: &str) -> Result<RangeInclusive<usize>, String> {
    let (least, most) = text.split_once(':').unwrap_or((text, text));
    let range = least.parse().ok().zip(most.parse().ok()).map(|(least, most)| least..=most);
    range.filter(|range| !range.is_empty()).ok_or("expected a number, or MIN:MAX".into())
}

pub fn parse_port(text: &str) -> Result<u16, String> {
    text.parse().ok().filter(|&port| port > 0).ok_or("expected a port from 1 to 65535".into())
}

impl LaunchFlags {
    /// The keys of `[launch]` are the flags' names. A change must be allowed anew each time.
    fn keys() -> Vec<String> {
        let command = <Self as clap::Args>::augment_args(clap::Command::new("launch"));
        let names = command.get_arguments().map(|flag| flag.get_id().to_string());
        names.filter(|name| !["allow_changes", "chained"].contains(&name.as_str())).collect()
    }

    /// Fills in what no flag gave.
    pub fn or_config(mut self, launch: &Section) -> Result<Self> {
        macro_rules! fill {
            ($($key:ident),+ with $read:expr) => {
                $(self.$key = self.$key.or(launch.optional(stringify!($key), $read)?);)+
            };
        }
        launch.allow(&Vec::from_iter(Self::keys().iter().map(String::as_str)))?;
        fill!(nproc_per_node with |field| field.parsed(Nproc::parse));
        fill!(nnodes with |field| field.parsed(parse_nodes));
        fill!(node_rank, max_requeues, max_restarts with |field| Ok(field.whole(0..=u32::MAX as usize)? as u32));
        fill!(lead, checkpoint_every, node_timeout with |field| field.parsed(duration::parse));
        fill!(hang_timeout, exit_timeout, join_timeout with |field| field.parsed(duration::parse));
        fill!(notice_signal with |field| field.parsed(Signal::parse));
        fill!(requeue with |field| field.parsed(RequeueMode::parse));
        fill!(node_check, container, stage with |field| field.parsed(expand_path));
        fill!(master_addr with |field| field.parsed(parse_host));
        fill!(master_port, control_port with |field| field.parsed(parse_port));
        self.keeping = self.keeping.or_config(launch)?;
        self.no_cpu_bind |= launch.or("no_cpu_bind", false, Field::boolean)?;
        // Its variables need not be set if the flag replaces it.
        if self.run_dir.is_none() {
            fill!(run_dir with |field| field.parsed(expand_path));
        }
        Ok(self)
    }

    pub fn endpoints(&self) -> Endpoints {
        Endpoints {
            master_addr: self.master_addr.clone().filter(|host| !host.is_empty()),
            local_addr: None,
            endpoint: None,
            master_port: self.master_port,
            control_port: self.control_port,
        }
    }

    pub fn with_defaults(self) -> LaunchOptions {
        let join_timeout = Duration::from_secs(if self.stage.is_some() { 3600 } else { 300 });
        LaunchOptions {
            endpoints: self.endpoints(),
            node_rank: self.node_rank.map(|rank| rank as usize),
            binds_cpus: !self.no_cpu_bind,
            node_check: self.node_check,
            image: self.container,
            stage: self.stage,
            allow_changes: self.allow_changes,
            job: JobOptions {
                nproc: self.nproc_per_node.unwrap_or(Nproc::Auto),
                nodes: self.nnodes,
                join_timeout: self.join_timeout.unwrap_or(join_timeout),
                node_timeout: self.node_timeout.unwrap_or(Duration::from_secs(60)),
                lead: self.lead,
                checkpoint_every: self.checkpoint_every.unwrap_or(Duration::from_secs(600)),
                copy_every: None,
                keep: self.keeping.rules(),
                exit_timeout: self.exit_timeout.unwrap_or(Duration::from_secs(30 * 60)),
                hang_timeout: self.hang_timeout.unwrap_or(Duration::from_secs(600)),
                is_hang_fatal: self.hang_timeout.is_some(),
                max_restarts: self.max_restarts.unwrap_or(0),
                notice: self.notice_signal.unwrap_or(Signal::USR1),
                requeue: self.requeue.unwrap_or(RequeueMode::Auto),
                max_requeues: self.max_requeues,
                is_chained: self.chained,
                expects_channel: false,
                finds_checkpoint: false,
            },
            from: self.keeping.from,
            on_checkpoint: self.keeping.on_checkpoint,
            on_end: self.keeping.on_end,
        }
    }
}

pub fn default_run_dir(name: &str) -> PathBuf {
    PathBuf::from(DEFAULT_ROOT).join(name)
}

/// Part of default directory names, so it must never change.
pub fn short_hash(words: &[String]) -> String {
    hex::encode(&Sha256::digest(words.join("\0"))[..4])
}
