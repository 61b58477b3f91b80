//! Reading what Kubeflow tells its pods.

use super::Surroundings;
use super::by_hand::Peers;
use crate::error::{Context, Result};

/// From version 1.7 on it sets torchrun's `PET_*`, which count as flags. Before that it set these,
/// which count pods. A launcher of processes sets them too, but with `LOCAL_RANK`.
const OLD_VARIABLES: [&str; 3] = ["WORLD_SIZE", "RANK", "MASTER_ADDR"];

pub fn is_in_pod_of_job(surroundings: &Surroundings) -> bool {
    let is_set = |name: &str| surroundings.get(name).is_some();
    is_set("PET_NODE_RANK") || (OLD_VARIABLES.into_iter().all(is_set) && !is_set("LOCAL_RANK"))
}

/// Fills in what no flag gave.
pub fn complete(surroundings: &Surroundings, peers: &mut Peers) -> Result<()> {
    fn read<T: std::str::FromStr<Err: std::fmt::Display>>(
        surroundings: &Surroundings,
        name: &str,
        value: &mut Option<T>,
    ) -> Result<()> {
        if let Some(text) = surroundings.get(name).filter(|_| value.is_none()) {
            *value = Some(text.parse().or_input(format_args!("{name}={text:.200} is not valid"))?);
        }
        Ok(())
    }
    read(surroundings, "WORLD_SIZE", &mut peers.nodes)?;
    read(surroundings, "RANK", &mut peers.node_rank)?;
    read(surroundings, "MASTER_ADDR", &mut peers.master_addr)?;
    read(surroundings, "MASTER_PORT", &mut peers.master_port)
}
