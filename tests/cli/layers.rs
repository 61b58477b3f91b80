//! Each directory of the launcher imports only those before it in docs/architecture.md's order.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::repository;

/// A job runs those up to `launch`. The rest are for the login node, and `cli` joins both.
const LAYERS: [&str; 11] = [
    "record",
    "checkpoints",
    "cluster",
    "source",
    "performance",
    "job",
    "launch",
    "status",
    "submit",
    "fetch",
    "cli",
];

fn sources_in(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { sources_in(&path) } else { vec![path] }).collect()
}

#[test]
fn no_import_runs_upward() {
    assert_eq!(
        fs::read_dir(repository("src")).unwrap().count(),
        LAYERS.len() + 2,
        "with lib.rs and main.rs"
    );
    for (index, layer) in LAYERS.iter().enumerate() {
        for path in sources_in(&repository("src").join(layer)) {
            let source = fs::read_to_string(&path).unwrap();
            for above in &LAYERS[index + 1..] {
                assert!(!source.contains(&format!("crate::{above}")), "{path:?} uses {above}");
            }
        }
    }
}
