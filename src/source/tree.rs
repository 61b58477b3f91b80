//! Telling source from data. What git tracks is source, unless it is large. For the rest only names and
//! sizes can tell, without reading all of a data set's names.

use std::collections::{BTreeSet, VecDeque};
use std::env;
use std::fs::{self, DirEntry};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ddpl_shared::run_dir::files;

use super::git;

const CODE: &str =
    "py pyi pyx pxd so sh bash jl r lua c cc cpp cu cuh h hpp yaml yml toml cfg ini gin jinja j2";
/// Settings, as opposed to code.
pub const CONFIGS: [&str; 9] =
    ["json", "jsonnet", "yaml", "yml", "toml", "cfg", "conf", "ini", "gin"];
/// A shell or another language runs these, with no hook to give it the frozen ones.
const SCRIPTS: [&str; 5] = ["sh", "bash", "jl", "r", "lua"];
/// Larger files of JSON, or programs with no extension, are taken for data.
const SMALL_BYTES: u64 = 100 << 10;
/// A directory with more entries, and none of Python, is data.
const MANY_ENTRIES: usize = 200;
/// What programs write, and what is installed.
pub const NO_SOURCE: [&str; 9] = [
    "__pycache__",
    "ddpl-runs",
    "lightning_logs",
    "mlruns",
    "multirun",
    "node_modules",
    "outputs",
    "site-packages",
    "wandb",
];
/// A directory with one of these is an environment, a run directory or a cache.
const SIGNS_OF_NO_SOURCE: [&str; 5] =
    ["pyvenv.cfg", "conda-meta", "events.jsonl", "submissions", "CACHEDIR.TAG"];

pub struct SourceTree {
    /// Each file has its size.
    pub files: Vec<(PathBuf, u64)>,
    /// Those that only git shows to be source.
    pub tracked: Vec<(PathBuf, u64)>,
    pub is_whole: bool,
}

fn has_extension<'a>(path: &Path, among: impl IntoIterator<Item = &'a str>) -> bool {
    let ending = path.extension().unwrap_or_default();
    among.into_iter().any(|known| ending.eq_ignore_ascii_case(known))
}

pub fn is_code(path: &Path) -> bool {
    has_extension(path, CODE.split(' '))
}

pub fn is_config(path: &Path) -> bool {
    has_extension(path, CONFIGS)
}

pub fn is_script(path: &Path) -> bool {
    has_extension(path, SCRIPTS)
}

fn is_installed(path: &Path) -> bool {
    let signs = &SIGNS_OF_NO_SOURCE[..2];
    let is_environment = |above: &Path| signs.iter().any(|sign| above.join(sign).exists());
    path.ancestors().any(is_environment) || path.ends_with("site-packages")
}

/// The program's source is around the working directory and the program, and in the user's
/// own parts of `PYTHONPATH`. No root is inside another.
pub fn roots(program: Option<&Path>, more: &[PathBuf]) -> Vec<PathBuf> {
    let real = |path: &Path| path.canonicalize().ok();
    let is_own = |path: &PathBuf| files::is_this_users(path) && !is_installed(path);
    let program = program.and_then(real).filter(|path| is_code(path) && is_own(path));
    let projects = [Path::new(".")].into_iter().chain(program.as_deref().and_then(Path::parent));
    let projects = projects.filter_map(real).map(|path| git::top(&path).unwrap_or(path));
    let on_path = Vec::from_iter(env::var_os("PYTHONPATH").iter().flat_map(env::split_paths));
    let others = on_path.iter().filter(|path| is_own(path)).chain(more);
    let all = BTreeSet::from_iter(projects.chain(others.filter_map(|path| real(path))));
    let is_inner = |root: &Path| root.ancestors().skip(1).any(|above| all.contains(above));
    all.iter().filter(|root| !is_inner(root)).cloned().collect()
}

fn size_if_source(entry: &DirEntry) -> Option<u64> {
    let path = entry.path();
    let is_small_kind = path.extension().is_none() || is_config(&path);
    if !is_code(&path) && !is_small_kind {
        return None;
    }
    let file = path.metadata().ok().filter(fs::Metadata::is_file)?;
    let is_wanted = path.extension().is_some() || file.permissions().mode() & 0o100 != 0;
    (is_code(&path) || (is_wanted && file.len() <= SMALL_BYTES)).then_some(file.len())
}

/// At most `most_entries` names are looked at, both in git and on the disk.
pub fn find(roots: &[PathBuf], most_entries: usize) -> SourceTree {
    let mut tree = walk(roots, most_entries);
    let found = BTreeSet::from_iter(tree.files.iter().map(|(path, _)| path.clone()));
    let tracked = roots.iter().flat_map(|root| git::tracked_files(root));
    for path in tracked.filter(|path| !found.contains(path)).take(most_entries) {
        let file = path.symlink_metadata().ok().filter(fs::Metadata::is_file);
        if let Some(size) = file.map(|file| file.len()).filter(|&size| size <= SMALL_BYTES) {
            tree.tracked.push((path, size));
        }
    }
    tree
}

/// Reads the upper directories first, up to `most_entries` names. It follows no link to a directory.
fn walk(roots: &[PathBuf], mut most_entries: usize) -> SourceTree {
    let (mut queue, mut files) = (VecDeque::from_iter(roots.iter().cloned()), Vec::new());
    while let Some(directory) = queue.pop_front() {
        let entries = fs::read_dir(&directory).into_iter().flatten().flatten();
        let entries = Vec::from_iter(entries.take(most_entries));
        most_entries -= entries.len();
        if most_entries == 0 {
            return SourceTree { files, tracked: Vec::new(), is_whole: false };
        }
        let names = Vec::from_iter(
            entries.iter().map(|entry| entry.file_name().to_string_lossy().into_owned()),
        );
        let has_python = names.iter().any(|name| name.ends_with(".py"));
        let is_marked = names.iter().any(|name| SIGNS_OF_NO_SOURCE.contains(&name.as_str()));
        if (is_marked || names.len() > MANY_ENTRIES) && !has_python && !roots.contains(&directory) {
            continue;
        }
        for (entry, name) in entries.iter().zip(&names).filter(|(_, name)| !name.starts_with('.')) {
            if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                files.extend(size_if_source(entry).map(|size| (entry.path(), size)));
            } else if !NO_SOURCE.contains(&name.as_str())
                || entry.path().join("__init__.py").exists()
            {
                queue.push_back(entry.path());
            }
        }
    }
    SourceTree { files, tracked: Vec::new(), is_whole: true }
}
