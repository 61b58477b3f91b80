//! `ddpl status`

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, thread};

use super::options::default_run_dir;
use crate::error::{Context, Error, Result, exit};
use crate::record::submissions::Submission;
use crate::record::{RunDir, files};
use crate::status::{RunState, StatusReport, html, text};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct StatusArgs {
    /// [default: the one in ddpl-runs/ that changed last]
    run_dir: Option<PathBuf>,

    /// Print one line of JSON
    #[arg(long)]
    json: bool,

    /// Show it again every few seconds, until the job is over
    #[arg(long)]
    watch: bool,

    /// Also write a page with curves and a timeline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

fn newest() -> Result<PathBuf> {
    let changed = |path: &Path| {
        let run_dir = RunDir::new(path.into());
        let signs = [run_dir.events(), run_dir.progress(), run_dir.submissions()];
        signs.iter().filter_map(|observation| observation.metadata().ok()?.modified().ok()).max()
    };
    let entries = fs::read_dir(default_run_dir("")).into_iter().flatten().flatten();
    let paths = entries
        .filter(|it| !it.file_name().as_encoded_bytes().starts_with(b"doctor-"))
        .map(|it| it.path());
    let dated = paths.chain([".".into()]).filter_map(|path| Some((changed(&path)?, path)));
    dated.max().map(|(_, path)| path).ok_or_else(|| {
        Error::input("there is no run directory in ddpl-runs/")
            .help("name one, or go to where the job was started")
    })
}

impl StatusArgs {
    pub fn show(self) -> Result<u8> {
        let run_dir = RunDir::new(self.run_dir.map_or_else(newest, Ok)?);
        if let elements @ [first, ..] = &Submission::elements(&run_dir)[..] {
            if self.json || self.watch || self.html.is_some() {
                return Err(Error::input(format_args!("{run_dir} holds an array of jobs"))
                    .help(format_args!("name one of its elements, such as {first}")));
            }
            let all = elements.iter().map(StatusReport::read).collect::<Result<Vec<_>>>()?;
            return super::print(&text::overview(&all));
        }
        let is_terminal =
            std::io::stdout().is_terminal() && env::var_os("TERM").is_none_or(|it| it != "dumb");
        let has_colour = is_terminal && env::var_os("NO_COLOR").is_none_or(|it| it.is_empty());
        let mut shown = String::new();
        loop {
            let status = StatusReport::read(&run_dir)?;
            if let Some(path) = &self.html {
                std::path::absolute(path)
                    .and_then(|path| files::publish(&path, html::render(&status).as_bytes()))
                    .or_input(format_args!("cannot write {}", path.display()))?;
            }
            let text = match (self.json, self.watch) {
                (true, _) => format!("{}\n", serde_json::json!(status)),
                (_, true) if is_terminal => {
                    format!("{CLEAR_SCREEN}{}", text::render(&status, has_colour))
                }
                (_, true) => text::render(&status, has_colour) + "\n",
                _ => text::render(&status, has_colour),
            };
            if text != shown {
                super::print(&text)?;
                shown = text;
            }
            if !self.watch || status.state.is_over() {
                return Ok(exit::FINISHED);
            }
            // A queued job costs Slurm's controller a question each time.
            thread::sleep(Duration::from_secs(
                if status.state == RunState::Queued || !is_terminal { 10 } else { 2 },
            ));
        }
    }
}
