//! The command line: one file for each command.

mod doctor;
mod options;
mod plan;
mod run;
mod torchrun;
mod train;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use self::run::Peer;
use crate::cluster::{Placement, Surroundings};
use crate::error::{Context, Result, exit};
use crate::launch::process::program::Flavour;
use crate::launch::process::{keeper, signals};
use crate::launch::{self, Launch, Meeting};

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
    Train(train::Arguments),
    /// Launch a program, once for each GPU
    Run(run::Arguments),
    /// The same in place of torch.distributed.launch: passes --local-rank=N unless given --use-env
    Launch(run::Arguments),
    /// Show what this process derives from its environment
    Plan(plan::Arguments),
    /// Test each GPU against the CPU, and the all-reduce between workers
    Doctor(doctor::Arguments),
    #[command(hide = true)]
    InternalKeep {
        socket: i32,
        flavour: Flavour,
        #[arg(last = true)]
        command: Vec<OsString>,
    },
    #[command(hide = true)]
    InternalTrain { task: String },
    #[command(hide = true)]
    InternalDoctor,
}

pub fn main() -> ExitCode {
    let code = match Cli::try_parse() {
        Ok(cli) => execute(cli.command).unwrap_or_else(|error| {
            let _ = writeln!(std::io::stderr(), "{error}");
            error.code
        }),
        Err(mut usage) => {
            // Its tip to put `--` before an unknown flag is never what the user meant.
            usage.remove(clap::error::ContextKind::Suggested);
            // Every task has the same command line, and one complaint is enough.
            if !Placement::derive(&Surroundings::observe())
                .is_ok_and(|placement| placement.agent() > 0)
            {
                let _ = usage.print();
            }
            if usage.use_stderr() { exit::BAD_INPUT } else { exit::FINISHED }
        }
    };
    code.into()
}

fn execute(command: Command) -> Result<u8> {
    match command {
        Command::Train(arguments) => {
            start(&arguments.flags.meeting(), |placement| arguments.prepare(placement))
        }
        Command::Run(arguments) => {
            start(&arguments.meeting(), |placement| arguments.prepare(placement, Peer::Torchrun))
        }
        Command::Launch(arguments) => start(&arguments.meeting(), |placement| {
            arguments.prepare(placement, Peer::DistributedLaunch)
        }),
        Command::Plan(arguments) => arguments.show(),
        Command::Doctor(arguments) => {
            start(&arguments.flags.meeting(), |placement| Ok(arguments.prepare(placement)))
        }
        Command::InternalKeep { socket, flavour, command } => {
            keeper::keep(socket, flavour, &command)
                .map(|()| exit::FINISHED)
                .or_failed("cannot watch a worker")
        }
        Command::InternalTrain { task } => {
            crate::train::train(&serde_json::from_str(&task).or_input("invalid task")?)
        }
        Command::InternalDoctor => crate::train::doctor(),
    }
}

fn start(meeting: &Meeting, prepare: impl FnOnce(&Placement) -> Result<Launch>) -> Result<u8> {
    signals::hold_stops();
    let placement = Placement::derive(&Surroundings::observe())?;
    let check = |launch: Launch| {
        launch.options.nodes.as_ref().map_or(Ok(()), |wanted| placement.check_nodes(wanted))?;
        Ok(launch)
    };
    match prepare(&placement).and_then(check) {
        Ok(launch) => launch::launch(&placement, launch),
        Err(error) => launch::refuse(&placement, meeting, error),
    }
}
