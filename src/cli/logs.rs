//! `ddpl logs`

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use ddpl_shared::error::{Result, exit};
use ddpl_shared::run_dir::RunDir;

use crate::cluster::slurm::controller;
use crate::record::catalogue;
use crate::status::logs::{self, LogFile};
use crate::status::{MetricsWanted, StatusReport};

const READ_INTERVAL: Duration = Duration::from_millis(500);
/// A queued job costs Slurm's controller a question each time.
const READS_PER_STATUS: u32 = 10;

#[derive(clap::Args)]
pub struct LogsArgs {
    /// A name, a path or a job id [default: the run that changed last]
    run: Option<PathBuf>,

    /// Only this worker's output
    #[arg(long, value_name = "N")]
    rank: Option<u32>,

    /// Go on printing, through requeues, until the job is over
    #[arg(short, long)]
    follow: bool,
}

#[derive(Default)]
struct LogPrinter {
    printed_bytes: HashMap<PathBuf, u64>,
    heading: Option<String>,
}

impl LogPrinter {
    fn print(&mut self, file: LogFile, is_last_time: bool) -> io::Result<()> {
        let Ok(mut reader) = File::open(&file.path).map(BufReader::new) else { return Ok(()) };
        let (at, mut line) = (self.printed_bytes.entry(file.path).or_default(), Vec::new());
        let mut out = BufWriter::new(io::stdout().lock());
        reader.seek(SeekFrom::Start(*at))?;
        while reader.read_until(b'\n', &mut line)? > 0 && (is_last_time || line.ends_with(b"\n")) {
            if let Some(heading) = file.heading.as_ref().filter(|_| file.heading != self.heading) {
                writeln!(out, "--- {heading}")?;
                self.heading.clone_from(&file.heading);
            }
            let text = line.strip_suffix(b"\n").unwrap_or(&line);
            out.write_all(&[file.prefix.as_bytes(), text, b"\n"].concat())?;
            *at += line.len() as u64;
            line.clear();
        }
        out.flush()
    }
}

fn is_over(run_dir: &RunDir) -> Result<bool> {
    let status = StatusReport::read_with(run_dir, MetricsWanted::Latest, &controller::queued)?;
    Ok(status.state.is_over())
}

impl LogsArgs {
    pub fn show(self) -> Result<u8> {
        let run_dir = catalogue::one(self.run.as_deref())?;
        let mut printer = LogPrinter::default();
        for round in 0.. {
            let is_last = !self.follow || (round % READS_PER_STATUS == 0 && is_over(&run_dir)?);
            // The report of a failure is printed after it is recorded.
            if round > 0 {
                thread::sleep(READ_INTERVAL);
            }
            for file in logs::files(&run_dir, self.rank)? {
                super::written(printer.print(file, is_last))?;
            }
            if is_last {
                break;
            }
        }
        if printer.printed_bytes.is_empty() {
            let whose = self.rank.map(|rank| format!(" from rank {rank}")).unwrap_or_default();
            eprintln!("{} has no output{whose} so far", run_dir.name());
        }
        Ok(exit::FINISHED)
    }
}
