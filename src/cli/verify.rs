//! `ddpl verify` and `ddpl adopt`. The runs, the comparison and the patch are the Python package's.

use std::env;
use std::ffi::{OsStr, OsString};
use std::process::Command;
use std::time::Duration;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args};
use ddpl_shared::error::{Context, Error, Result, exit};
use ddpl_shared::run_dir::files;
use ddpl_shared::system::subprocess;
use ddpl_shared::text::duration;
use nix::sys::signal::{SigSet, Signal};

use super::keeping::KeepFlags;
use super::run;
use crate::cluster::{Placement, ProcessEnv};
use crate::launch::process::python;

#[derive(clap::Args)]
#[group(skip)]
pub struct VerifyArgs {
    /// How many updates of the weights each run makes
    #[arg(long, value_name = "N", default_value_t = 30, value_parser = clap::value_parser!(u32).range(4..))]
    steps: u32,

    /// How long each of the runs may take
    #[arg(long, value_name = "DURATION", default_value = "20m", value_parser = duration::parse)]
    timeout: Duration,

    #[command(flatten)]
    run: run::RunArgs,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct AdoptArgs {
    /// Change the files, if the patched script has resumed exactly
    #[arg(long)]
    write: bool,

    #[command(flatten)]
    verify: VerifyArgs,
}

impl AdoptArgs {
    pub fn run(self, matches: &ArgMatches) -> Result<u8> {
        self.verify.drive("adopt", self.write.then_some("--write"), matches)
    }
}

impl VerifyArgs {
    pub fn run(self, matches: &ArgMatches) -> Result<u8> {
        self.drive("verify", None, matches)
    }

    /// Runs the package's module for that command.
    fn drive(self, command: &str, flag: Option<&str>, matches: &ArgMatches) -> Result<u8> {
        let matches = matches.subcommand_matches(command).unwrap_or(matches);
        let placement = Placement::for_one_process(&ProcessEnv::observe());
        if placement.agent_nodes().count() > 1 {
            return Err(Error::input(format_args!(
                "ddpl {command} runs as one task, on that task's GPUs"
            ))
            .help("start it with srun --nodes=1 --ntasks=1"));
        }
        let own = env::current_exe().or_failed("cannot find ddpl's own path")?;
        let before = [vec![own.into(), "run".into()], flags_of_run(matches)].concat();
        let after = [vec!["--".into()], self.run.command].concat();
        let [before, after] = [before, after].map(|words| {
            words.into_iter().map(OsString::into_string).collect::<Result<Vec<_>, _>>().map_err(
                |word| {
                    Error::input(format_args!(
                        "ddpl {command} takes only UTF-8, which {word:?} is not"
                    ))
                },
            )
        });
        let (before, after) = (before?, after?);

        // Beside the user's work, since checkpoints may be too large for /tmp.
        let scratch = files::private_temporary_directory(".ddpl-verify-", ".".as_ref())
            .or_input("cannot make a scratch directory in the working directory")?;
        let path =
            python::unpack(scratch.path(), false).or_failed("cannot unpack the Python package")?;
        let task = serde_json::json!([
            scratch.path(),
            self.steps,
            self.timeout.as_secs_f64(),
            before,
            after
        ]);
        let mut driver = Command::new(subprocess::python());
        driver.args(["-m", &format!("ddpl._{command}"), &task.to_string()]).args(flag);
        driver.env("PYTHONPATH", path).env("PYTHON_EXEC", subprocess::python());
        let mut driver = driver
            .spawn()
            .or_input(format_args!("cannot run {}", subprocess::python().display()))?;
        // Ctrl-C ends the driver, and the scratch directory must still be removed.
        let _ = SigSet::from(Signal::SIGINT).thread_block();
        let status = driver.wait().or_failed("cannot wait for Python")?;
        Ok(status.code().map_or(exit::FAILED, |code| code as u8))
    }
}

/// Those of `ddpl run` that the user has given.
fn flags_of_run(matches: &ArgMatches) -> Vec<OsString> {
    let mut words = Vec::new();
    for flag in run::RunArgs::augment_args(clap::Command::new("run")).get_arguments() {
        let (id, Some(name)) = (flag.get_id().as_str(), flag.get_long()) else { continue };
        // A trial keeps nothing, and runs none of the user's commands.
        let is_for_the_real_job = KeepFlags::names().iter().any(|name| name == id);
        if is_for_the_real_job || matches.value_source(id) != Some(ValueSource::CommandLine) {
            continue;
        }
        if flag.get_action().takes_values() {
            let values = matches.get_raw(id).into_iter().flatten();
            words.extend(
                values.map(|value| [format!("--{name}=").as_ref(), value].join(OsStr::new(""))),
            );
        } else {
            words.push(format!("--{name}").into());
        }
    }
    words
}
