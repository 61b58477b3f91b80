//! Reading what Kubeflow tells its pods.

use ddpl_shared::error::{Context, Result};

use super::{Peers, ProcessEnv};

/// From version 1.7 on it sets torchrun's `PET_*`, which count as flags. Before that it set these,
/// which count pods. A launcher of processes sets them too, but with `LOCAL_RANK`.
const OLD_VARIABLES: [&str; 3] = ["WORLD_SIZE", "RANK", "MASTER_ADDR"];

pub fn is_in_pod_of_job(process_env: &ProcessEnv) -> bool {
    let is_set = |name: &str| process_env.get(name).is_some();
    is_set("PET_NODE_RANK") || (OLD_VARIABLES.into_iter().all(is_set) && !is_set("LOCAL_RANK"))
}

/// Fills in what no flag gave.
pub fn complete(process_env: &ProcessEnv, peers: &mut Peers) -> Result<()> {
    fn read<T: std::str::FromStr<Err: std::fmt::Display + 'static>>(
        process_env: &ProcessEnv,
        name: &str,
        value: &mut Option<T>,
    ) -> Result<()> {
        if let Some(text) = process_env.get(name).filter(|_| value.is_none()) {
            *value = Some(text.parse().or_input(format_args!("{name}={text:.200} is not valid"))?);
        }
        Ok(())
    }
    read(process_env, "WORLD_SIZE", &mut peers.nodes)?;
    read(process_env, "RANK", &mut peers.node_rank)?;
    read(process_env, "MASTER_ADDR", &mut peers.master_addr)?;
    read(process_env, "MASTER_PORT", &mut peers.master_port)
}
