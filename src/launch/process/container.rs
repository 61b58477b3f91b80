//! Running each worker in an Apptainer or Singularity image, while its agent stays outside.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf, absolute};

use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::system::subprocess::is_on_path;

use crate::job::signal::Signal;

const RUNTIMES: [&str; 2] = ["apptainer", "singularity"];
/// Where the built-in trainer finds ddpl's binary.
const OWN_BINARY: &str = "/.ddpl";

#[derive(Clone)]
pub struct Container {
    image: PathBuf,
    runtime: &'static str,
    here: PathBuf,
    /// Looked up once, since a restart must not wait for the shared disk.
    script_directory: Option<PathBuf>,
}

pub(super) struct Needs<'a> {
    /// The runtime's flag for the kind of GPU, if the worker has one.
    pub gpu_flag: Option<&'static str>,
    pub directories: Vec<&'a Path>,
    pub own_binary: Option<&'a Path>,
    pub ignored_signals: Vec<Signal>,
    pub python_path: OsString,
}

pub fn find_image(image: &Path) -> Result<PathBuf> {
    let found = image.metadata().and_then(|_| absolute(image));
    found.or_input(format_args!("cannot find the image {}", image.display())).map_err(|error| {
        error.help("give a file or a directory; to fetch one, run `apptainer pull` on a login node")
    })
}

pub fn find_runtime() -> Result<&'static str> {
    RUNTIMES.into_iter().find(|name| is_on_path(name.as_ref())).ok_or_else(|| {
        Error::input("--container needs apptainer or singularity, and neither is on the PATH")
            .help("load its module first, or have ddpl submit do that with --setup")
    })
}

/// Only the newer `--mount` can take a path with a comma or a colon.
fn bind(source: &Path, target: &Path) -> [OsString; 2] {
    let [from, to] = [source, target].map(Path::to_string_lossy);
    if !from.contains([',', ':', '\\']) {
        return ["--bind".into(), [source, target].map(Path::as_os_str).join(OsStr::new(":"))];
    }
    let [from, to] = [from, to].map(|path| path.replace('"', "\"\""));
    ["--mount".into(), format!("type=bind,\"src={from}\",\"dst={to}\"").into()]
}

impl Container {
    pub fn find(image: &Path, script: Option<&Path>) -> Result<Self> {
        let directory = script.filter(|script| script.exists()).and_then(Path::parent);
        Ok(Self {
            script_directory: directory.and_then(|path| {
                if path.is_absolute() { Some(path.to_owned()) } else { path.canonicalize().ok() }
            }),
            image: find_image(image)?,
            runtime: find_runtime()?,
            here: env::current_dir().or_input("cannot find the working directory")?,
        })
    }

    pub(super) fn around(&self, mut words: Vec<OsString>, needs: Needs) -> Vec<OsString> {
        let mut command = vec![self.runtime.into(), "exec".into()];
        command.extend(needs.gpu_flag.map(OsString::from));
        let of_script =
            self.script_directory.as_deref().filter(|path| !path.starts_with(&self.here));
        let shared = [&*self.here].into_iter().chain(of_script).chain(needs.directories);
        // The host's root would hide the image.
        command.extend(
            shared.filter(|path| path.parent().is_some()).flat_map(|path| bind(path, path)),
        );
        if let Some(own_binary) = needs.own_binary {
            command.extend(bind(own_binary, OWN_BINARY.as_ref()));
            words[0] = OWN_BINARY.into();
        }
        // The runtime resets signals, and the image may set a PYTHONPATH of its own.
        let traps =
            needs.ignored_signals.iter().map(|Signal(number)| format!("trap '' {number}; "));
        let start = String::from_iter(traps)
            + r#"export PYTHONPATH="$1${PYTHONPATH:+${1:+:}$PYTHONPATH}"; shift; exec "$@""#;
        command.extend(["--pwd".into(), self.here.clone().into(), self.image.clone().into()]);
        command.extend(["/bin/sh".into(), "-c".into(), start.into(), "ddpl".into()]);
        command.push(needs.python_path);
        command.extend(words);
        command
    }
}
