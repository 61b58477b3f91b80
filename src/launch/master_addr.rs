//! A `--master-addr` that cannot work, which would otherwise cost the whole `--join-timeout`.

use std::net::{IpAddr, ToSocketAddrs, UdpSocket};

use ddpl_shared::error::{Error, Result};

use super::Endpoints;
use crate::cluster::{Placement, Scheduler};

pub(super) fn is_loopback(host: &str) -> bool {
    let is_name =
        ["localhost", "ip6-localhost"].iter().any(|name| host.split('.').next() == Some(name));
    is_name || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified())
}

/// It catches a list of hosts, a URL, or a host with its port.
fn is_malformed(host: &str) -> bool {
    let without_zone = host.split('%').next().unwrap_or_default();
    without_zone.parse::<IpAddr>().is_err()
        && !host.chars().all(|c| c.is_alphanumeric() || "-._".contains(c))
}

/// Goes by the spelling alone, so that all tasks decide alike.
pub(super) fn check_spelling(placement: &mut Placement, endpoints: &mut Endpoints) -> Result<()> {
    let Some(host) = &endpoints.master_addr else { return Ok(()) };
    let knows_better = matches!(placement.scheduler, Scheduler::Slurm | Scheduler::Mpi { .. });
    if is_malformed(host) {
        if !knows_better {
            let help = "give the first node's name or address alone, and any port in --master-port";
            return Err(
                Error::input(format!("--master-addr `{host:.100}` is not one host")).help(help)
            );
        }
        ignore(placement, endpoints, "is not one host");
    } else if knows_better && placement.nodes.len() > 1 && is_loopback(host) {
        // Only under a scheduler: by hand, several nodes may be on one machine.
        ignore(placement, endpoints, "is of no use to the other nodes");
    }
    Ok(())
}

/// Only the leader checks. Under Slurm the followers also look for it by its node's name.
pub fn check_is_this_node(placement: &mut Placement, endpoints: &mut Endpoints) -> Result<()> {
    let is_mpi = matches!(placement.scheduler, Scheduler::Mpi { .. });
    // Elsewhere it may be that of a gateway or a service.
    let is_known = placement.agent() == 0 && (is_mpi || placement.scheduler == Scheduler::Slurm);
    let Some(host) = endpoints.master_addr.as_deref().filter(|_| is_known) else { return Ok(()) };
    let mut addresses = (host, 0).to_socket_addrs().into_iter().flatten();
    if addresses.any(|address| UdpSocket::bind(address).is_ok()) {
        return Ok(());
    }
    let why = format!("is no address of the first node, {}", placement.host());
    if is_mpi && placement.nodes.len() > 1 {
        return Err(Error::input(format_args!("--master-addr {host} {why}")).help("leave it out"));
    }
    ignore(placement, endpoints, &why);
    Ok(())
}

fn ignore(placement: &mut Placement, endpoints: &mut Endpoints, why: &str) {
    let host = endpoints.master_addr.take().unwrap_or_default();
    placement.warnings.push(format!("ignoring --master-addr `{host:.100}`, which {why}"));
}
