//! The command line: one file for each command.

mod cancel;
mod chain;
mod checkpoints;
mod clean;
mod conclude;
mod doctor;
mod eval;
mod export;
mod fetch;
mod init;
mod keeping;
mod logs;
mod ls;
mod manual;
mod options;
mod plan;
mod resume;
mod run;
mod stacks;
mod status;
mod submit;
mod torchrun;
mod train;
mod verify;
mod watch;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{ArgMatches, FromArgMatches, Parser, Subcommand, ValueEnum};
use ddpl_shared::error::{Context, Error, ErrorKind, Result, exit};
use ddpl_shared::run_dir::events::RunOutcome;
use ddpl_shared::text::inert;

use self::options::{default_run_dir, short_hash};
use self::run::LauncherStyle;
use crate::cluster::slurm::caller;
use crate::cluster::{Placement, ProcessEnv, Scheduler};
use crate::launch::process::container::Container;
use crate::launch::process::program::ProgramKind;
use crate::launch::process::{self, keeper, own_binary, signals};
use crate::launch::user_commands::at_end::JobEnd;
use crate::launch::{self, Launch, LaunchOptions, RunDirLocation, master_addr, node_check, stage};

/// A Slurm-native launcher for data-parallel training: one line to launch, and no step lost.
#[derive(Parser)]
#[command(name = "ddpl", version, max_term_width = 100, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
#[allow(clippy::large_enum_variant)]
enum Command {
    /// Train the model of a config, or resume its training
    Train(train::TrainArgs),
    /// Launch a program, once for each GPU
    Run(run::RunArgs),
    /// Like run, in place of torch.distributed.launch: passes --local-rank=N unless given --use-env
    Launch(run::RunArgs),
    /// Find out in a minute or two whether a script resumes exactly
    Verify(verify::VerifyArgs),
    /// Find the lines that make a PyTorch script resume, check them, and print them as a patch
    Adopt(verify::AdoptArgs),
    /// Show what this process derives from its environment
    Plan(plan::PlanArgs),
    /// Check a command, and submit it to Slurm as a job that requeues itself
    Submit(submit::SubmitArgs),
    /// End a batch script: requeue the job if that is still due, and exit as the job should
    Conclude(conclude::ConcludeArgs),
    /// List the runs in ddpl-runs/, a line for each
    Ls(ls::LsArgs),
    /// Show how a job is doing, or compare several
    Status(status::StatusArgs),
    /// Print a job's output, across its requeues
    Logs(logs::LogsArgs),
    /// Show what every rank of a running job is doing now
    Stacks(stacks::StacksArgs),
    /// Have jobs save, stop, and stay stopped
    Cancel(cancel::CancelArgs),
    /// Submit a stopped or failed job again
    Resume(resume::ResumeArgs),
    /// List a run's checkpoints, or protect one
    Checkpoints(checkpoints::CheckpointsArgs),
    /// Write a checkpoint's weights to one safetensors file
    Export(export::ExportArgs),
    /// Remove the checkpoints that runs no longer need
    Clean(clean::CleanArgs),
    /// Write a config to start from
    Init(init::InitArgs),
    /// Test an allocation before it is trusted with a long job
    Doctor(doctor::DoctorArgs),
    /// Score saved weights on the test set, for each class too
    Eval(eval::EvalArgs),
    /// Download a data set, on a node that has internet
    Fetch(fetch::FetchArgs),
    /// Print a script that completes ddpl's commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, for: man -l -
    Man,
    #[command(hide = true)]
    InternalTrain { task: String },
    #[command(hide = true)]
    InternalDoctor { visit: String },
    #[command(hide = true)]
    InternalCountGpus,
    #[command(hide = true)]
    InternalChain { run_dir: std::path::PathBuf },
}

pub fn main() -> ExitCode {
    let report = |error: Error| {
        if !error.headline().is_empty() {
            let _ = writeln!(std::io::stderr(), "{}", inert(&error.to_string()));
        }
        error.code()
    };
    if let Some(kept) = keep() {
        return kept.unwrap_or_else(report).into();
    }
    // Like a keeper, it lasts as long as the job and has no use for the parser.
    if std::env::args_os().nth(1).is_some_and(|word| word == caller::SUBCOMMAND) {
        return caller::serve().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let mut words = Vec::from_iter(std::env::args_os());
    if words.get(1).is_some_and(|name| name == "submit") {
        let marked = submit::words::mark_sbatch_options(words.drain(2..));
        words.extend(marked);
    }
    let parsed = manual::command().try_get_matches_from(words);
    let code = match parsed.and_then(|matches| Ok((Cli::from_arg_matches(&matches)?, matches))) {
        Ok((cli, matches)) => execute(cli.command, &matches).unwrap_or_else(report),
        Err(mut usage) => {
            // Its tip to put `--` before an unknown flag is never what the user meant.
            usage.remove(clap::error::ContextKind::Suggested);
            // Every task has the same command line, and one complaint is enough.
            if !Placement::derive(&ProcessEnv::observe())
                .is_ok_and(|placement| placement.agent() > 0)
            {
                let _ = usage.print();
            }
            if usage.use_stderr() { exit::BAD_INPUT } else { exit::FINISHED }
        }
    };
    code.into()
}

/// There is a keeper for each worker, and it stays small by not building the command line's parser.
fn keep() -> Option<Result<u8>> {
    let words: Vec<OsString> = std::env::args_os().collect();
    let [_, name, socket, kind, forked, command @ ..] = &words[..] else { return None };
    let socket = socket.to_str()?.parse().ok().filter(|_| name == "internal-keep")?;
    let kind = ProgramKind::from_str(kind.to_str()?, false).ok()?;
    let kept = keeper::keep(socket, kind, forked.to_str()?.parse().ok(), command);
    Some(kept.map(|()| exit::FINISHED).or_failed("cannot watch a worker"))
}

/// In one write, so that what a node's tasks print does not mix.
fn print(text: &str) -> Result<u8> {
    written(std::io::stdout().write_all(text.as_bytes()))
}

fn written(result: std::io::Result<()>) -> Result<u8> {
    match result {
        // As after `| head`.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
            Err(Error::new(ErrorKind::Exit(exit::by_signal(13)), ""))
        }
        written => written.map(|()| exit::FINISHED).or_failed("cannot print"),
    }
}

fn execute(command: Command, matches: &ArgMatches) -> Result<u8> {
    match command {
        Command::Train(arguments) => {
            start(arguments.flags.clone().with_defaults(), |placement| arguments.prepare(placement))
        }
        Command::Run(arguments) => start(arguments.options(), |placement| {
            arguments.prepare(placement, LauncherStyle::Torchrun)
        }),
        Command::Launch(arguments) => start(arguments.options(), |placement| {
            arguments.prepare(placement, LauncherStyle::DistributedLaunch)
        }),
        Command::Verify(arguments) => arguments.run(matches),
        Command::Adopt(arguments) => arguments.run(matches),
        Command::Eval(arguments) => arguments.show(),
        Command::Fetch(arguments) => arguments.run(),
        Command::Plan(arguments) => arguments.show(),
        Command::Doctor(arguments) => start(arguments.flags.clone().with_defaults(), |placement| {
            Ok(arguments.prepare(placement))
        }),
        Command::Submit(arguments) => arguments.run(),
        Command::Conclude(arguments) => arguments.run(),
        Command::Ls(arguments) => arguments.show(),
        Command::Status(arguments) => arguments.show(),
        Command::Stacks(arguments) => arguments.show(),
        Command::Logs(arguments) => arguments.show(),
        Command::Cancel(arguments) => arguments.run(),
        Command::Resume(arguments) => arguments.run(),
        Command::Checkpoints(arguments) => arguments.run(),
        Command::Export(arguments) => arguments.run(),
        Command::Clean(arguments) => arguments.run(),
        Command::Init(arguments) => arguments.write(),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man => manual::man(),
        Command::InternalTrain { task } => {
            ddpl_trainer::train(&serde_json::from_str(&task).or_input("invalid task")?)
        }
        Command::InternalChain { run_dir } => chain::gate(run_dir),
        Command::InternalCountGpus => print(&ddpl_trainer::count_gpus()?.to_string()),
        Command::InternalDoctor { visit } => {
            ddpl_trainer::doctor(serde_json::from_str(&visit).or_input("invalid task")?)
        }
    }
}

/// `of_flags` serves until the config has been read.
fn start(
    of_flags: LaunchOptions,
    prepare: impl FnOnce(&Placement) -> Result<Launch>,
) -> Result<u8> {
    signals::hold_stops(of_flags.job.notice);
    let not_copied = own_binary::leave_shared_disk().err();
    if std::process::id() == 1 {
        return process::init::supervise().or_failed("cannot start the launcher");
    }
    let process_env = ProcessEnv::observe();
    let mut placement = Placement::derive(&process_env)?;
    placement.warnings.extend(not_copied.map(|why| {
        format!("ddpl runs from a shared disk, since it cannot run from memory: {why}\n  help: do not replace that file while the job runs")
    }));
    if placement.job.is_some() {
        // Without it the agent runs the commands itself.
        let _ = caller::start();
    }
    let (mut on_end, is_leader) = (of_flags.on_end.clone(), placement.agent() == 0);
    let job = placement.job.clone();
    let result = match prepare(&placement) {
        Ok(launch) => {
            on_end = launch.options.on_end.clone();
            place_and_launch(launch, placement, &process_env)
        }
        Err(error) => launch::refuse(&placement, &of_flags, error),
    };
    // A job that has got as far as its event loop returns a code, and has run the command itself.
    if let (Err(error), Some(line)) = (&result, on_end.filter(|_| is_leader))
        && error.code() != exit::UNFINISHED
    {
        let (outcome, exit_code) = (RunOutcome::Failed, error.code());
        let _ = JobEnd { run_dir: None, job, outcome, exit_code }.announce_and_report(&line);
    }
    result
}

fn place_and_launch(
    mut launch: Launch,
    placement: Placement,
    process_env: &ProcessEnv,
) -> Result<u8> {
    signals::hold_stops(launch.options.job.notice);
    let mut placement = launch.options.place(placement, process_env)?;
    master_addr::check_is_this_node(&mut placement, &mut launch.options.endpoints)?;
    // The job will be started again, or its tasks must share the directory.
    if launch.location == RunDirLocation::Temporary
        && ![Scheduler::Local, Scheduler::Slurm].contains(&placement.scheduler)
    {
        let name = format!(
            "run-{}",
            short_hash(&[serde_json::json!(launch.experiment.identity()).to_string()])
        );
        launch.location = RunDirLocation::Stable(default_run_dir(&name));
    }
    if let Err(error) = find_on_node(&mut launch, &placement) {
        return launch::refuse(&placement, &launch.options, error);
    }
    launch::launch(&placement, &launch)
}

/// What the options name, and only the job's own nodes need have.
fn find_on_node(Launch { options, program, .. }: &mut Launch, placement: &Placement) -> Result<()> {
    if let Some(wanted) = &options.job.nodes {
        placement.check_nodes(wanted)?;
    }
    if let Some(check) = &mut options.node_check {
        *check = node_check::find(check)?;
    }
    if let Some(source) = &options.stage {
        stage::check(source)?;
    }
    if let Some(image) = &options.image {
        program.put_in(Container::find(image, program.original_script().as_deref())?);
    }
    Ok(())
}
