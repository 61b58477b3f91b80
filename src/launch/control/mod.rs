//! How followers find their leader, and how each knows that the other belongs to the job.

mod address_file;
mod connect;
mod handshake;
mod key;
pub mod server;

use std::net::Ipv4Addr;

use ddpl_shared::run_dir::RunDir;
use serde_json::json;
use sha2::{Digest, Sha256};

use self::address_file::LeaderAddressFile;
use super::Endpoints;
use crate::cluster::{Placement, Scheduler};

pub use self::key::{KEY_HELP, TOKEN_VARIABLE};

/// These are below the ports that Linux hands to outgoing connections.
pub const PORTS: std::ops::Range<u16> = 20_000..30_000;
const CANDIDATES: usize = 8;

/// What every agent of a job derives alike.
#[derive(Clone)]
pub struct Rendezvous {
    /// Under Slurm it stands for cluster, job, step and run.
    identity: [u8; 32],
    /// It is absent if only the address file tells.
    leader_host: Option<String>,
    /// Slurm's name for that host, in case the user's is wrong.
    fallback_host: Option<String>,
    address_file: Option<LeaderAddressFile>,
    ports: Vec<u16>,
    agents: usize,
    is_single_node: bool,
}

impl Rendezvous {
    pub fn new(placement: &Placement, endpoints: &Endpoints, run_dir: Option<&RunDir>) -> Self {
        let job = placement.job.as_ref().map(|job| (&job.cluster, job.id, job.step, job.requeues));
        let (agents, is_single_node) =
            (placement.agent_nodes().count(), placement.nodes.len() == 1);
        let shared = run_dir.filter(|_| endpoints.master_addr.is_none());
        let (facts, candidates) = match &placement.scheduler {
            Scheduler::Local | Scheduler::Slurm => (json!(job), CANDIDATES),
            Scheduler::Mpi { world } => (
                json!((job, world, agents, shared.map(|run_dir| run_dir.path().to_string_lossy()))),
                CANDIDATES,
            ),
            // Two such jobs can look alike, and the second must not go on to another port unnoticed.
            Scheduler::Kubeflow | Scheduler::Manual => (json!((agents, endpoints.master_port)), 1),
        };
        let identity: [u8; 32] = Sha256::digest(facts.to_string()).into();
        let derived = identity.as_chunks().0[..candidates]
            .iter()
            .map(|&bytes| PORTS.start + u16::from_le_bytes(bytes) % PORTS.len() as u16);
        let of_slurm =
            (placement.scheduler == Scheduler::Slurm).then(|| placement.nodes[0].clone());
        let known = endpoints.master_addr.clone().or(of_slurm.clone());
        let is_apart = placement.scheduler.keeps_nodes_apart();
        let needs_file = known.is_none() && !is_single_node && !is_apart;
        let address_file = run_dir.filter(|_| needs_file).map(|run_dir| LeaderAddressFile {
            directory: run_dir.keys(),
            prefix: format!("leader-{}-", hex::encode(&identity[..8])),
        });
        let loopback = (placement.node_rank == 0).then(|| Ipv4Addr::LOCALHOST.to_string());
        Self {
            identity,
            fallback_host: of_slurm
                .filter(|_| loopback.is_none() && endpoints.master_addr.is_some()),
            leader_host: loopback.or(known),
            address_file,
            ports: endpoints.control_port.map_or_else(|| derived.collect(), |port| vec![port]),
            agents,
            is_single_node,
        }
    }

    pub fn leader(&self) -> String {
        self.leader_host
            .as_ref()
            .map_or("the leader".into(), |host| format!("the leader on {host}"))
    }
}
