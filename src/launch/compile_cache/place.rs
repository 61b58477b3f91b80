//! Where the caches are on a node and in the run directory, and who shares them.

use std::io::{BufRead, BufReader};
use std::path::{PathBuf, absolute};
use std::{env, fs};

use ddpl_shared::run_dir::{RunDir, files};
use sha2::{Digest, Sha256};

use crate::launch::{Launch, local_disk};

const FORMAT: u32 = 1;

/// PyTorch then puts Triton's cache there too.
pub fn is_chosen_by_user() -> bool {
    env::var_os("TORCHINDUCTOR_CACHE_DIR").is_some()
}

fn short_hash(parts: &[&[u8]]) -> String {
    hex::encode(&Sha256::digest(parts.join(&0))[..8])
}

/// What compiled code depends on, and the compilers' own keys leave out. Inductor builds with
/// `-march=native` and against the system's libraries. The keys do name the GPU.
fn kind_of_node(launch: &Launch) -> String {
    let processors = fs::File::open("/proc/cpuinfo").map(BufReader::new);
    let mut lines = processors.into_iter().flat_map(BufRead::lines).map_while(Result::ok);
    let instructions = lines.find(|line| line.starts_with("flags") || line.starts_with("Features"));
    let image = launch.options.image.clone().unwrap_or_default();
    short_hash(&[
        env::consts::ARCH.as_bytes(),
        instructions.unwrap_or_default().as_bytes(),
        &fs::read("/etc/os-release").unwrap_or_default(),
        image.as_os_str().as_encoded_bytes(),
    ])
}

/// The runs of one program share it, so that a sweep compiles once on a node, and a run's archive
/// holds nothing of other programs. Caches name their own files, so it is the same on all nodes.
pub fn directory(launch: &Launch, host: &str) -> Option<PathBuf> {
    let own = local_disk::for_programs()?;
    // The compilers' locks do not hold between the hosts of a shared disk.
    let host = if local_disk::is_local(&own) { "" } else { host };
    let (kind, program) = (kind_of_node(launch), absolute(launch.program.file()).ok()?);
    let parts = [kind.as_bytes(), host.as_bytes(), program.as_os_str().as_encoded_bytes()];
    let path = own.join(format!("cache-{}", short_hash(&parts)));
    // The compilers make it when they need it, but a container must bind it first.
    if launch.program.container.is_some() {
        files::create_private_directories(&path).ok()?;
    }
    Some(path)
}

pub fn archive(launch: &Launch, run_dir: &RunDir) -> PathBuf {
    run_dir.compile_caches().join(format!("v{FORMAT}-{}.tar.gz", kind_of_node(launch)))
}
