//! Finding a library among the places where users have one.

use std::cell::{Cell, OnceCell};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use ddpl_shared::error::{Error, Result};
use ddpl_shared::system::subprocess;
use libloading::Library;

use super::{Device, library};

/// Python can be slow to start from a parallel file system.
const PYTHON_TIMEOUT: Duration = Duration::from_secs(120);
const PREFIX_VARIABLES: [&str; 3] = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"];

pub struct LibrarySpec {
    pub name: &'static str,
    pub stem: &'static str,
    /// The numbers after `.so.` that will do, best first.
    pub majors: Vec<i32>,
    /// The stem of a library that this one opens by name, and may not find beside itself.
    pub companion: Option<&'static str>,
    /// Once it is opened, parts of it stay loaded that any other copy would use as its own.
    pub is_irrevocable: bool,
    /// The wheels that have it, for CUDA 12 and for CUDA 13.
    pub wheels: [&'static str; 2],
}

#[derive(Default)]
pub struct LibrarySearch {
    /// Asked of Python only once a library is nowhere else.
    wheels: OnceCell<Result<Vec<PathBuf>, String>>,
}

impl LibrarySearch {
    /// What `accept` makes of the first library that it takes, and a line that says which that is.
    /// It answers with its result and the library's version, or with its objection.
    pub fn find<T>(
        &self,
        device: &Device,
        wanted: &LibrarySpec,
        accept: impl Fn(&Library) -> Result<(T, String), String>,
    ) -> Result<(T, String)> {
        let wheels = || self.wheels.get_or_init(wheel_directories);
        let directories = [None].into_iter().chain(
            (prefix_directories().chain(std::iter::once_with(wheels).flatten().flatten().cloned()))
                .map(Some),
        );
        let wheel = wanted.wheels[usize::from(device.cuda_majors().contains(&13))];
        let mut objections = Vec::new();
        let was_opened = Cell::new(false);
        let accept = |library: &Library| {
            was_opened.set(true);
            accept(library)
        };
        for directory in directories {
            for major in &wanted.majors {
                match try_one(wanted, directory.as_deref(), *major, accept) {
                    Ok(Some(found)) => return Ok(found),
                    Ok(None) => {}
                    Err(objection) if wanted.is_irrevocable && was_opened.get() => {
                        return Err(unusable(wanted).note(objection).help(format_args!(
                            "a process can load only one, so unload or remove this one, and `pip install '{wheel}'`"
                        )));
                    }
                    Err(objection) => objections.push(objection),
                }
            }
        }
        let error = missing(wanted, wheels());
        Err(objections.into_iter().fold(error, Error::note).help(format_args!(
            "load your cluster's module for it, or `pip install '{wheel}'`; PyTorch's wheels bring it too"
        )))
    }
}

/// Without a directory, the loader searches. `None` means that there is no such file.
fn try_one<T>(
    wanted: &LibrarySpec,
    directory: Option<&Path>,
    major: i32,
    accept: impl Fn(&Library) -> Result<(T, String), String>,
) -> Result<Option<(T, String)>, String> {
    let file = directory.unwrap_or("".as_ref()).join(format!("{}.so.{major}", wanted.stem));
    if directory.is_some() && !file.exists() {
        return Ok(None);
    }
    let objection = |why| format!("cannot use {}: {why}", file.display());
    let mut companions = Vec::new();
    if let Some((directory, stem)) = directory.zip(wanted.companion) {
        let start = format!("{stem}.so.{major}");
        for path in entries(directory) {
            if path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&start)) {
                companions.push(library::open(&path).map_err(objection)?);
            }
        }
    }
    let library = match library::open(&file) {
        Err(why) if why.starts_with(&format!("{}: cannot open", file.display())) => {
            return Ok(None);
        }
        opened => opened.map_err(objection)?,
    };
    let (accepted, version) = accept(&library).map_err(objection)?;
    std::mem::forget((library, companions));
    let place = directory.map_or("the loader's path".into(), Path::to_string_lossy);
    Ok(Some((accepted, format!("{} {version}, from {place}", wanted.name))))
}

fn unusable(wanted: &LibrarySpec) -> Error {
    Error::input(format_args!("this job has GPUs, but no usable {}", wanted.name))
}

fn missing(wanted: &LibrarySpec, wheels: &Result<Vec<PathBuf>, String>) -> Error {
    let files: Vec<_> =
        wanted.majors.iter().map(|major| format!("{}.so.{major}", wanted.stem)).collect();
    let mut error = unusable(wanted)
        .note(format_args!("looked for {} in:", files.join(" or ")))
        .note("- the loader's path, which includes LD_LIBRARY_PATH");
    for name in PREFIX_VARIABLES {
        let value = env::var_os(name).unwrap_or("not set".into());
        error = error.note(format_args!("- {name} ({})", value.display()));
    }
    error.note(format_args!(
        "- the nvidia-* wheels of {} ({})",
        subprocess::python().display(),
        match wheels {
            Ok(directories) if directories.is_empty() => "it has none",
            Ok(_) => "it has others",
            Err(why) => why,
        }
    ))
}

fn entries(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn prefix_directories() -> impl Iterator<Item = PathBuf> {
    let prefixes = PREFIX_VARIABLES.into_iter().filter_map(env::var_os).map(PathBuf::from);
    prefixes
        .filter(|prefix| prefix.is_absolute())
        .flat_map(|prefix| [prefix.join("lib64"), prefix.join("lib")])
}

fn wheel_directories() -> Result<Vec<PathBuf>, String> {
    let mut python = Command::new(subprocess::python());
    python.args(["-c", "import sys; print(*sys.path, sep='\\n')"]);
    let paths = subprocess::output(python, PYTHON_TIMEOUT).map_err(|error| error.to_string())?;
    let packages = paths.lines().map(Path::new).filter(|path| path.is_absolute());
    Ok(packages
        .flat_map(|path| entries(&path.join("nvidia")))
        .map(|path| path.join("lib"))
        .collect())
}
