//! How followers find their leader, and how each knows that the other belongs to the job.

mod dial;
pub mod door;
mod handshake;
mod key;

use std::net::Ipv4Addr;

use sha2::{Digest, Sha256};

pub use self::key::TOKEN_VARIABLE;
use super::Meeting;
use crate::cluster::Placement;

/// A seat or a failure report takes a few hundred bytes; escaping can swell a worker's line.
pub const MAX_LINE_BYTES: usize = 4 << 20;
/// Below the ports that Linux hands to outgoing connections.
const PORTS: std::ops::Range<u16> = 20_000..30_000;
const CANDIDATES: usize = 8;

/// What every agent of a step derives alike, and no other step does.
#[derive(Clone)]
pub struct Rendezvous {
    /// Stands for cluster, job, step and run.
    identity: [u8; 32],
    leader_host: String,
    ports: Vec<u16>,
    is_single_node: bool,
}

impl Rendezvous {
    pub fn new(placement: &Placement, Meeting { master_addr, control_port, .. }: &Meeting) -> Self {
        let job = placement.job.as_ref().map(|job| (&job.cluster, job.id, job.step, job.requeues));
        let identity: [u8; 32] = Sha256::digest(serde_json::json!(job).to_string()).into();
        let derived = identity.as_chunks().0[..CANDIDATES]
            .iter()
            .map(|&bytes| PORTS.start + u16::from_le_bytes(bytes) % PORTS.len() as u16);
        let leader_host = match placement.node_rank {
            0 => Ipv4Addr::LOCALHOST.to_string(),
            _ => master_addr.as_ref().unwrap_or(&placement.nodes[0]).to_owned(),
        };
        Self {
            identity,
            leader_host,
            ports: control_port.map_or_else(|| derived.collect(), |port| vec![port]),
            is_single_node: placement.nodes.len() == 1,
        }
    }
}
