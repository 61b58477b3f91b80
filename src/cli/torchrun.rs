//! The flags of torchrun that are not ddpl's own. Each works, has no purpose here, or is refused.

use std::path::PathBuf;

use clap::builder::FalseyValueParser;
use ddpl_shared::error::{Error, Result};

use super::options::{parse_host, parse_port};
use crate::cluster::Placement;
use crate::launch::Endpoints;
use crate::launch::output::routing::{Routing, Streams};
use crate::launch::process::program::WorkerOptions;

#[derive(clap::Args)]
#[command(next_help_heading = "Options from torchrun")]
#[group(skip)]
pub struct TorchrunFlags {
    /// Check that the job is a single task
    #[arg(long, env = "PET_STANDALONE", value_parser = FalseyValueParser::new())]
    pub standalone: bool,

    /// With the static backend, --master-addr and --master-port in one
    #[arg(long, value_name = "HOST:PORT", alias = "rdzv_endpoint", env = "PET_RDZV_ENDPOINT", value_parser = parse_endpoint)]
    rdzv_endpoint: Option<(String, Option<u16>)>,

    /// With any but static, ddpl finds the address and the port [default: static]
    #[arg(long, value_name = "NAME", alias = "rdzv_backend", env = "PET_RDZV_BACKEND")]
    rdzv_backend: Option<String>,

    /// The workers' TORCHELASTIC_RUN_ID [default: the job's id]
    #[arg(long, value_name = "ID", alias = "rdzv_id", env = "PET_RDZV_ID")]
    rdzv_id: Option<String>,

    /// On the first node, the workers' MASTER_ADDR
    #[arg(long, value_name = "HOST", alias = "local_addr", env = "PET_LOCAL_ADDR", value_parser = parse_host)]
    local_addr: Option<String>,

    /// The workers' ROLE_NAME
    #[arg(long, value_name = "NAME", env = "PET_ROLE")]
    role: Option<String>,

    /// Show each worker only its own GPU, with a LOCAL_RANK of 0
    #[arg(long, alias = "virtual_local_rank", env = "PET_VIRTUAL_LOCAL_RANK", value_parser = FalseyValueParser::new())]
    virtual_local_rank: bool,

    /// Where the streams of --redirects and --tee go, besides the run directory
    #[arg(long, value_name = "DIR", alias = "log_dir", env = "PET_LOG_DIR")]
    log_dir: Option<PathBuf>,

    /// Streams to keep off the console: 1 stdout, 2 stderr, 3 both; or for each local rank, 0:1,1:2
    #[arg(short, long, value_name = "STREAMS", env = "PET_REDIRECTS", value_parser = Streams::parse)]
    redirects: Option<Streams>,

    /// Streams for both the console and --log-dir
    #[arg(short, long, value_name = "STREAMS", env = "PET_TEE", value_parser = Streams::parse)]
    tee: Option<Streams>,

    /// Show only these local ranks, as in 0,1
    #[arg(long, value_name = "RANKS", alias = "local_ranks_filter", env = "PET_LOCAL_RANKS_FILTER", value_parser = parse_ranks)]
    local_ranks_filter: Option<std::vec::Vec<u32>>,

    /// Starts each line; may name ${rank}, ${local_rank}, ${role_name} and ${hostname}
    #[arg(
        long,
        value_name = "TEXT",
        alias = "log_line_prefix_template",
        env = "PET_LOG_LINE_PREFIX_TEMPLATE"
    )]
    log_line_prefix_template: Option<String>,

    #[arg(long, hide = true, alias = "run_path", env = "PET_RUN_PATH", value_parser = FalseyValueParser::new())]
    pub run_path: bool,
    #[arg(long, hide = true, alias = "use_env")]
    pub use_env: bool,

    #[arg(long, hide = true, alias = "logs_specs", env = "PET_LOGS_SPECS")]
    logs_specs: Option<String>,
    #[arg(
        long,
        hide = true,
        alias = "duplicate_stdout_filters",
        env = "PET_DUPLICATE_STDOUT_FILTERS"
    )]
    duplicate_stdout_filters: Option<String>,
    #[arg(
        long,
        hide = true,
        alias = "duplicate_stderr_filters",
        env = "PET_DUPLICATE_STDERR_FILTERS"
    )]
    duplicate_stderr_filters: Option<String>,
    #[arg(long, hide = true, alias = "print_completion")]
    print_completion: Option<String>,

    /// Slurm or ddpl settles all of these.
    #[arg(long = "rdzv-conf", hide = true, aliases = IGNORED_FLAGS)]
    without_purpose: Vec<String>,
}

const IGNORED_FLAGS: [&str; 15] = [
    "rdzv_conf",
    "monitor-interval",
    "monitor_interval",
    "start-method",
    "start_method",
    "event-log-handler",
    "event_log_handler",
    "numa-binding",
    "numa_binding",
    "signals-to-handle",
    "signals_to_handle",
    "shutdown-timeout",
    "shutdown_timeout",
    "exit-barrier-timeout",
    "exit_barrier_timeout",
];

/// Port 0 asks for a free one.
fn parse_endpoint(text: &str) -> Result<(String, Option<u16>), String> {
    match text.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.ends_with(']')) {
        Some((host, "0")) => Ok((parse_host(host)?, None)),
        Some((host, port)) => Ok((parse_host(host)?, Some(parse_port(port)?))),
        None => Ok((parse_host(text)?, None)),
    }
}

fn parse_ranks(text: &str) -> Result<Vec<u32>, String> {
    let ranks = text.split_terminator(',').map(|rank| rank.trim().parse());
    ranks.collect::<Result<_, _>>().map_err(|_| "expected local ranks, as in 0,1".into())
}

impl TorchrunFlags {
    pub fn check(&self, placement: &Placement) -> Result<()> {
        let tasks = placement.agent_nodes().count();
        if self.standalone && tasks > 1 {
            return Err(Error::input(format_args!("--standalone asks for a job apart in each of {tasks} tasks, which ddpl would join into one"))
                .help("leave it out, or start each job with an srun of its own"));
        }
        let is_given = |flag: &Option<String>| {
            flag.as_deref().is_some_and(|text| !["", "default"].contains(&text))
        };
        let plugin = "it loads a Python plugin, and ddpl is not written in Python";
        let grep = "every line is in the run directory's logs, for grep";
        let script = "that is a script for torchrun's own flags";
        for (flag, name, reason) in [
            (&self.logs_specs, "logs-specs", plugin),
            (&self.duplicate_stdout_filters, "duplicate-stdout-filters", grep),
            (&self.duplicate_stderr_filters, "duplicate-stderr-filters", grep),
            (&self.print_completion, "print-completion", script),
        ] {
            if is_given(flag) {
                return Err(Error::input(format_args!("ddpl does not take --{name}: {reason}"))
                    .help("leave it out"));
            }
        }
        Ok(())
    }

    /// As in torchrun, `--master-addr` and `--master-port` count only with the static backend, whose
    /// endpoint wins over them.
    pub fn adjust(&self, endpoints: &mut Endpoints) {
        let is_static =
            !self.standalone && self.rdzv_backend.as_deref().is_none_or(|name| name == "static");
        if !is_static {
            let endpoint = self.rdzv_endpoint.clone().map(|(host, _)| host);
            endpoints.endpoint = endpoint.or(endpoints.master_addr.take());
            (endpoints.master_addr, endpoints.master_port) = (None, None);
        } else if let Some((host, port)) =
            self.rdzv_endpoint.clone().filter(|(host, _)| !host.is_empty())
        {
            (endpoints.master_addr, endpoints.master_port) = (Some(host), port);
        }
        endpoints.local_addr.clone_from(&self.local_addr);
    }

    pub fn worker_options(&self) -> WorkerOptions {
        WorkerOptions {
            role: self.role.clone(),
            run_id: self.rdzv_id.clone(),
            sees_one_gpu: self.virtual_local_rank,
            ..WorkerOptions::default()
        }
    }

    pub fn routing(self) -> Routing {
        Routing {
            log_dir: self.log_dir,
            redirects: self.redirects.unwrap_or_default(),
            tee: self.tee.unwrap_or_default(),
            shown: self.local_ranks_filter.unwrap_or_default(),
            prefix: self.log_line_prefix_template,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_are_read_as_torchrun_reads_them() {
        for (text, host, port) in [
            ("n1", "n1", None),
            ("n1:29400", "n1", Some(29400)),
            ("localhost:0", "localhost", None),
            ("[fd00::1]:5", "fd00::1", Some(5)),
            ("[fd00::1]", "fd00::1", None),
            ("fd00::1", "fd00::1", None),
        ] {
            assert_eq!(parse_endpoint(text), Ok((host.into(), port)));
        }
        assert!(parse_endpoint("n1:http").is_err());
    }
}
