//! Paths that a batch script cannot carry, or that Slurm reads in its own way.

use std::path::{Path, PathBuf};

use ddpl_shared::error::{Error, Result};
use ddpl_shared::text::fill;

use super::options::SbatchOptions;

const OUTPUTS: [&str; 2] = ["output", "error"];

pub fn as_text(path: &Path) -> Result<&str> {
    path.to_str().ok_or_else(|| {
        Error::input(format_args!("the path {path:?} is not UTF-8, which ddpl submit needs"))
            .help("rename it, or write the batch script yourself")
    })
}

/// For the start of a file name pattern. Slurm drops a backslash, and then replaces no `%j`.
pub fn as_pattern(directory: &Path) -> Result<String> {
    match as_text(directory)? {
        text if text.contains('\\') => Err(Error::input(format_args!(
            "Slurm cannot put the job's output in {text}, since that has a backslash"
        ))
        .help("rename it, or give --output an absolute path elsewhere")),
        text => Ok(text.replace('%', "%%")),
    }
}

/// It is the whole array's, since that of an element does not exist when Slurm opens its output.
pub fn fill_run_dir(options: &mut SbatchOptions, run_dir: &Path) -> Result<()> {
    for name in OUTPUTS {
        if let Some(given) = options.value(name).filter(|path| path.contains("{run_dir}")) {
            options.set(name, fill(given, &[("run_dir", &as_pattern(run_dir)?)]));
        }
    }
    Ok(())
}

/// Slurm puts the working directory in front of a relative name, and reads patterns in that too.
pub fn anchor_outputs(options: &mut SbatchOptions, here: &Path) -> Result<()> {
    let base = here.join(options.value("chdir").unwrap_or_default());
    for name in OUTPUTS {
        let relative = options.value(name).filter(|path| !path.starts_with('/') && *path != "none");
        if let Some(given) = relative.filter(|_| base.to_string_lossy().contains(['%', '\\'])) {
            options.set(name, format!("{}/{given}", as_pattern(&base)?));
        }
    }
    Ok(())
}

/// Before 23.02, a job whose output has no directory fails without a word.
pub fn output_directories(options: &SbatchOptions, here: &Path) -> Vec<PathBuf> {
    let base = here.join(options.value("chdir").unwrap_or_default());
    let parents = OUTPUTS.iter().filter_map(|name| Some(options.value(name)?.rsplit_once('/')?.0));
    let plain = parents.filter(|parent| !parent.replace("%%", "").contains(['%', '\\']));
    plain.map(|parent| base.join(parent.replace("%%", "%"))).collect()
}
