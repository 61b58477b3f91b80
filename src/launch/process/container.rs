//! Running each worker in an Apptainer or Singularity image, while its agent stays outside.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf, absolute};

use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::system::subprocess::is_on_path;

use super::environment::SpawnContext;
use crate::job::layout::RankAssignment;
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
        let directory = script.filter(|it| it.exists()).and_then(Path::parent);
        Ok(Self {
            script_directory: directory.and_then(|it| match it.is_absolute() {
                true => Some(it.to_owned()),
                false => it.canonicalize().ok(),
            }),
            image: find_image(image)?,
            runtime: find_runtime()?,
            here: env::current_dir().or_input("cannot find the working directory")?,
        })
    }

    /// The command that runs `words` inside.
    pub(super) fn around(
        &self,
        mut words: Vec<OsString>,
        context: &SpawnContext,
        assignment: &RankAssignment,
    ) -> Vec<OsString> {
        let SpawnContext { launch, placement, run_dir, private, .. } = context;
        let mut command = vec![self.runtime.into(), "exec".into()];
        let gpus = if placement.devices.is_rocm { "--rocm" } else { "--nv" };
        command.extend(assignment.gpu.map(|_| gpus.into()));
        let shared = [
            Some(&*self.here),
            self.script_directory.as_deref().filter(|it| !it.starts_with(&self.here)),
            Some(run_dir.path()),
            Some(private.path()),
            private.caches.as_deref(),
            context.staged,
            launch.program.options.frozen.as_deref(),
        ];
        let shared = shared.into_iter().flatten().filter(|it| it.parent().is_some());
        command.extend(shared.flat_map(|path| bind(path, path)));
        if let Some(own_binary) = &private.own_binary {
            command.extend(bind(own_binary, OWN_BINARY.as_ref()));
            words[0] = OWN_BINARY.into();
        }
        // The runtime resets signals, and the image may set a PYTHONPATH of its own.
        let (blocked, ignored) = launch.program.kind.muted_signals(launch.options.job.notice);
        let traps =
            blocked.iter().chain(&ignored).map(|Signal(number)| format!("trap '' {number}; "));
        let start = String::from_iter(traps)
            + r#"export PYTHONPATH="$1${PYTHONPATH:+${1:+:}$PYTHONPATH}"; shift; exec "$@""#;
        command.extend(["--pwd".into(), self.here.clone().into(), self.image.clone().into()]);
        command.extend(["/bin/sh".into(), "-c".into(), start.into(), "ddpl".into()]);
        command.push(private.python_path.clone().unwrap_or_default());
        command.extend(words);
        command
    }
}
