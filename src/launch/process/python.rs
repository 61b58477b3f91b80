//! The Python package and the start-up hook, which the binary carries so that nothing needs installing.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::{env, fs, io};

use super::wrappers::PYTHON_LAUNCHERS;
use crate::source::configs::MAX_BYTES;
use crate::source::tree::{CONFIGS, NO_SOURCE};

macro_rules! package {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../../python/ddpl/", $name)))),*] };
}

const PACKAGE: &[(&str, &str)] = &package!(
    "__init__.py",
    "_adopt/__init__.py",
    "_adopt/__main__.py",
    "_adopt/loops.py",
    "_adopt/objects.py",
    "_adopt/plan.py",
    "_adopt/source.py",
    "_adopt/watcher.py",
    "_channel.py",
    "_checkpoints.py",
    "_dask_rank.py",
    "_kept.py",
    "_file_digest.py",
    "_files.py",
    "_first_seed.py",
    "_logged.py",
    "_names.py",
    "_resume/__init__.py",
    "_resume/askers.py",
    "_resume/caches.py",
    "_resume/changes.py",
    "_resume/checkpoint.py",
    "_resume/checksums.py",
    "_resume/closures.py",
    "_resume/cursor.py",
    "_resume/divergence.py",
    "_resume/encoding.py",
    "_resume/endings.py",
    "_resume/epoch_iterators.py",
    "_resume/fingerprints.py",
    "_resume/first_seeds.py",
    "_resume/generators.py",
    "_resume/holders.py",
    "_resume/hooks.py",
    "_resume/interpreter.py",
    "_resume/iterators.py",
    "_resume/loop_data.py",
    "_resume/loops.py",
    "_resume/lost.py",
    "_resume/marks.py",
    "_resume/memory.py",
    "_resume/moved_paths.py",
    "_resume/notices.py",
    "_resume/objects.py",
    "_resume/optimizers.py",
    "_resume/order.py",
    "_resume/outermost.py",
    "_resume/packing.py",
    "_resume/passes.py",
    "_resume/progress.py",
    "_resume/ranks.py",
    "_resume/replay.py",
    "_resume/restoring.py",
    "_resume/run.py",
    "_resume/schedule.py",
    "_resume/scopes.py",
    "_resume/scores.py",
    "_resume/session.py",
    "_resume/settings.py",
    "_resume/sources.py",
    "_resume/state.py",
    "_resume/tensor_file.py",
    "_resume/torch_internals.py",
    "_resume/updates.py",
    "_resume/value_reader.py",
    "_resume/value_writer.py",
    "_resume/values.py",
    "_resume/variables.py",
    "_resume/weights.py",
    "_signals.py",
    "_standalone.py",
    "_store.py",
    "_trainers/__init__.py",
    "_trainers/collators.py",
    "_trainers/hugging_face.py",
    "_trainers/lightning_fit.py",
    "_trainers/loaders.py",
    "_trainers/reports.py",
    "_trainers/script_state.py",
    "_trainers/turns.py",
    "_trial.py",
    "_verify.py",
    "_written_files.py",
    "huggingface.py",
    "lightning.py"
);
const HOOK: &[(&str, &str)] = &package!(
    "_sitecustomize.py",
    "_hook.py",
    "_after_import.py",
    "_auto_resume.py",
    "_configs.py",
    "_exception.py",
    "_frozen.py",
    "_steps.py",
    "_preload.py",
    "_trackers.py",
    "_trial_start.py",
    "_first_seed.py",
    "_versions.py",
    "_warm.py"
);

/// Writes them below `directory`, and returns their entries for `PYTHONPATH`.
pub fn unpack(directory: &Path, with_hook: bool) -> io::Result<OsString> {
    let (library, hook) = (directory.join("lib"), directory.join("hook"));
    for package in ["ddpl/_adopt", "ddpl/_resume", "ddpl/_trainers"] {
        fs::create_dir_all(library.join(package))?;
    }
    for (name, source) in PACKAGE {
        fs::write(library.join("ddpl").join(name), source)?;
    }
    let mut path = vec![library];
    if with_hook {
        fs::create_dir(&hook)?;
        for (index, (name, source)) in HOOK.iter().enumerate() {
            let name = if index == 0 { "sitecustomize.py".into() } else { format!("_ddpl{name}") };
            fs::write(hook.join(name), source)?;
        }
        let constants = format!(
            "PYTHON_LAUNCHERS = {PYTHON_LAUNCHERS:?}\nCONFIGS = {CONFIGS:?}\nNO_SOURCE = {NO_SOURCE:?}\nMAX_CONFIG_BYTES = {MAX_BYTES}\n"
        );
        fs::write(hook.join("_ddpl_constants.py"), constants)?;
        path.insert(0, hook);
    }
    env::join_paths(path).map_err(io::Error::other)
}

pub fn before_users_path(own: &OsStr) -> OsString {
    // An empty entry would stand for the working directory.
    let users = env::var_os("PYTHONPATH").filter(|path| !path.is_empty());
    Vec::from_iter([own.into()].into_iter().chain(users)).join(OsStr::new(":"))
}
