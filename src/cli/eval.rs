//! `ddpl eval`

use std::path::PathBuf;

use ddpl_shared::config::expand_path;
use ddpl_shared::error::{Error, Result, exit};
use ddpl_shared::run_dir::RunDir;

use super::train::ConfigFile;
use crate::cluster::{Placement, ProcessEnv};
use crate::record::catalogue;

#[derive(clap::Args)]
pub struct EvalArgs {
    #[command(flatten)]
    file: ConfigFile,

    /// The run whose weights to score [default: that of ddpl train with the same arguments]
    #[arg(long, value_name = "RUN")]
    run_dir: Option<PathBuf>,

    /// Score the run's best weights, and not its last
    #[arg(long)]
    best: bool,

    /// Score this safetensors file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["best", "run_dir"])]
    weights: Option<PathBuf>,

    /// Write the model's outputs for each test sample to this safetensors file
    #[arg(long, value_name = "FILE")]
    outputs: Option<PathBuf>,

    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

impl EvalArgs {
    pub fn show(self) -> Result<u8> {
        let placement = Placement::for_one_process(&ProcessEnv::observe());
        if placement.agent() > 0 {
            return Ok(exit::FINISHED);
        }
        let (document, config) = self.file.read()?;
        let weights = match (self.weights, self.run_dir) {
            (Some(path), _) => path,
            (_, given) => {
                let launch = document.root().section("launch")?;
                let path = match given {
                    Some(run) => Some(catalogue::find(&run)?.path().into()),
                    None => launch.optional("run_dir", |field| field.parsed(expand_path))?,
                };
                let run_dir = RunDir::new(path.unwrap_or(self.file.default_run_dir(&placement)));
                let path = if self.best { run_dir.best_model() } else { run_dir.model() };
                if !path.exists() {
                    let help = if run_dir.path().exists() {
                        "a run has --best after its first epoch, and its last weights when it is finished"
                    } else {
                        "give the same --set as in training, or --run-dir, or --weights"
                    };
                    let error = Error::input(format_args!("there is no {}", path.display()));
                    return Err(error.help(help));
                }
                path
            }
        };
        let found =
            ddpl_trainer::evaluate(&config, &weights, !placement.devices.visible.is_empty())?;
        if let Some(path) = self.outputs {
            found.save_outputs(&path)?;
        }
        let text = if self.json {
            found.json()
        } else {
            format!("{}, on {}", weights.display(), found.text())
        };
        super::print(&text)
    }
}
