//! What a worker runs.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::system::subprocess::{self, OWN_BINARY, is_executable, is_on_path};

use super::container::Container;
use crate::job::signal::Signal;
use crate::launch::on_resume::OnResume;
use crate::source::frozen::FrozenSource;

const PARSE_SCRIPT: &str = "import sys, zipfile
sys.tracebacklimit = 0
zipfile.is_zipfile(sys.argv[1]) or compile(open(sys.argv[1], 'rb').read(), sys.argv[1], 'exec')";

/// Decides how the worker's signals are set when it starts.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum ProgramKind {
    Other,
    Python,
    Trainer,
}

impl ProgramKind {
    /// Returns the signals that it starts with blocked, and those that it starts with ignored.
    pub fn muted_signals(self, notice: Signal) -> (Vec<Signal>, Vec<Signal>) {
        let stops = Signal::stops(notice);
        match self {
            // A shell could not trap a signal that was ignored when it started.
            Self::Other => Default::default(),
            // So that Slurm's warning does not kill it during its imports. An ignored INT would
            // never raise KeyboardInterrupt.
            Self::Python => (
                Vec::new(),
                stops
                    .filter(|&signal| signal != Signal::INT && signal.is_warning(notice, true))
                    .collect(),
            ),
            Self::Trainer => (stops.collect(), Vec::new()),
        }
    }
}

#[derive(Clone)]
pub struct Program {
    pub kind: ProgramKind,
    pub command: Vec<OsString>,
    /// Variables that it gets unless the user has set them.
    pub defaults: Vec<(&'static str, String)>,
    pub options: WorkerOptions,
    pub container: Option<Container>,
}

/// What a user's program may expect of its launcher.
#[derive(Clone, Debug, Default)]
pub struct WorkerOptions {
    pub role: Option<String>,
    pub run_id: Option<String>,
    pub sees_one_gpu: bool,
    pub keeps_slurm_env: bool,
    pub has_python_hook: bool,
    pub saves_directly: bool,
    pub restarts_warm: bool,
    pub resumes_trainers: bool,
    pub on_resume: Option<OnResume>,
    /// The copy of the source that it runs.
    pub frozen: Option<FrozenSource>,
    pub named_configs: Vec<PathBuf>,
    pub source_roots: Vec<PathBuf>,
    /// Where in the command `--local-rank=N` goes, as under torch.distributed.launch.
    pub local_rank_at: Option<usize>,
}

/// Returns whether the kernel could run it. A file that cannot be read may still be a binary.
fn is_program(path: &Path) -> bool {
    let mut start = [0; 4];
    File::open(path).map_or(true, |mut file| {
        file.read(&mut start).is_err() || start.starts_with(b"#!") || start == *b"\x7fELF"
    })
}

impl WorkerOptions {
    pub fn role(&self) -> &str {
        self.role.as_deref().unwrap_or("default")
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Python {
    Auto,
    Script,
    Module,
    Never,
}

impl Program {
    fn new(kind: ProgramKind, command: Vec<OsString>) -> Self {
        let options = WorkerOptions::default();
        Self { kind, command, defaults: Vec::new(), options, container: None }
    }

    /// One of ddpl's own workers.
    pub fn own(arguments: impl IntoIterator<Item = OsString>) -> Self {
        let command = [OWN_BINARY.into()].into_iter().chain(arguments).collect();
        // It looks for NVIDIA's wheels there, and does not know how ddpl was called.
        let python = subprocess::python().into_string().ok().map(|python| ("PYTHON_EXEC", python));
        Self { defaults: python.into_iter().collect(), ..Self::new(ProgramKind::Trainer, command) }
    }

    pub fn script(&self) -> Option<&OsString> {
        match &self.command[..] {
            [_, flag, script, ..]
                if self.kind == ProgramKind::Python && flag == "-u" && script != "-m" =>
            {
                Some(script)
            }
            _ => None,
        }
    }

    /// Where the user has the script, even if a frozen copy of it runs.
    pub fn original_script(&self) -> Option<PathBuf> {
        let script = Path::new(self.script()?);
        Some(
            self.options.frozen.as_ref().map_or(script.into(), |frozen| frozen.original_of(script)),
        )
    }

    /// The hook sees to all but the script, and a Python that has none must not run the original.
    pub fn of_frozen(
        mut command: Vec<OsString>,
        python: Python,
        frozen: &mut FrozenSource,
    ) -> Self {
        let mut program = Self::of_user(command.clone(), python);
        if program.kind != ProgramKind::Python {
            frozen.redirect(&mut command);
            return Self::of_user(command, python);
        }
        if let Some(copy) = program.script().and_then(|script| frozen.copy_of(script.as_ref())) {
            program.command[2] = copy.into();
        }
        program
    }

    /// The script, or else the program.
    pub fn file(&self) -> &OsString {
        self.script().unwrap_or(&self.command[0])
    }

    /// The Python that was found outside means nothing in there.
    pub fn put_in(&mut self, container: Container) {
        if self.command[0] == subprocess::python() {
            self.command[0] = std::env::var_os("PYTHON_EXEC").unwrap_or("python3".into());
        }
        self.defaults.retain(|(name, _)| *name != "PYTHON_EXEC");
        self.container = Some(container);
    }

    /// Returns whether a user's program is there and, if it is a Python script, parses. Unless this
    /// environment is the job's, only a script's presence can be known.
    pub fn check(&self, is_jobs_environment: bool) -> Result<()> {
        let (program, is_script) = (self.file(), self.script().is_some());
        let path = Path::new(program);
        if !path.exists() && (is_script || (is_jobs_environment && !is_on_path(program))) {
            return Err(Error::input(format_args!("there is no {}", path.display()))
                .help("check its name; --no-check submits it anyway"));
        }
        if is_script && is_jobs_environment && path.is_file() {
            let mut python = Command::new(&self.command[0]);
            python.args(["-c", PARSE_SCRIPT]).arg(path);
            subprocess::output(python, Duration::from_secs(60))
                .or_input(format_args!("{} would not start", path.display()))
                .map_err(|error| {
                    error.help("mend it; if the job uses another Python, load that with --setup")
                })?;
        }
        Ok(())
    }

    /// `command` is the user's program and its arguments.
    pub fn of_user(mut command: Vec<OsString>, python: Python) -> Self {
        let path =
            Path::new(command.first().map_or(OsStr::new(""), OsString::as_os_str)).to_owned();
        let is_local_file =
            path.is_file() && (path.components().count() > 1 || !is_on_path(path.as_os_str()));
        let is_script = path.extension().is_some_and(|extension| extension == "py")
            || (is_local_file && !(is_executable(&path) && is_program(&path)))
            || path.join("__main__.py").is_file();
        if python != Python::Never && (python != Python::Auto || is_script) {
            let interpreter = [subprocess::python(), "-u".into()];
            command.splice(
                ..0,
                interpreter.into_iter().chain((python == Python::Module).then(|| "-m".into())),
            );
            return Self::new(ProgramKind::Python, command);
        }
        if is_local_file {
            command[0] = Path::new(".").join(&path).into();
        }
        let is_python =
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"));
        Self::new(if is_python { ProgramKind::Python } else { ProgramKind::Other }, command)
    }
}
