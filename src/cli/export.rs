//! `ddpl export`

use std::fs::{File, Permissions};
use std::io::{self, BufWriter};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf, absolute};

use ddpl_shared::error::{Context, Error, Result, exit};
use ddpl_shared::run_dir::{RunDir, files};
use ddpl_shared::text::{byte_size, inert};

use crate::checkpoints;
use crate::checkpoints::choice::{self, Wanted};
use crate::checkpoints::export::export;
use crate::checkpoints::tensor_file::TensorFile;

const BUFFER_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
pub struct ExportArgs {
    /// The run's newest checkpoint, or RUN@STEP, or RUN@best
    #[arg(value_name = "RUN[@STEP]")]
    checkpoint: String,

    /// The safetensors file to write
    file: PathBuf,

    /// Which of the objects that ddpl.resume was given [default: model, or the only module]
    #[arg(long, value_name = "OBJECT")]
    name: Option<String>,
}

/// Returns its size. The file appears only when it is whole.
fn write_whole(path: &Path, write: impl FnOnce(&mut BufWriter<File>) -> Result<()>) -> Result<u64> {
    let attempt = format!("cannot write {}", path.display());
    let path = absolute(path).or_input(&attempt)?;
    let (Some(directory), Some(name), false) = (path.parent(), path.file_name(), path.is_dir())
    else {
        return Err(Error::input(format_args!("{attempt}: it is a directory"))
            .help("name a file, such as model.safetensors"));
    };
    // Ctrl-C leaves it behind, so it is not hidden.
    let (prefix, mode) =
        (format!("{}.partial-", name.display()), Permissions::from_mode(files::ORDINARY_MODE));
    let partial = tempfile::Builder::new().prefix(&prefix).permissions(mode).tempfile_in(directory);
    let (file, partial) = partial.or_input(&attempt)?.into_parts();
    let mut out = BufWriter::with_capacity(BUFFER_BYTES, file);
    write(&mut out)?;
    let finish = || {
        let file = out.into_inner()?;
        files::write_back(&file)?;
        partial.persist(&path)?;
        io::Result::Ok(file.metadata()?.len())
    };
    finish().or_failed(&attempt)
}

fn is_of_a_run(file: &Path) -> bool {
    let place = absolute(file).ok().and_then(|path| path.parent()?.canonicalize().ok());
    let path = place.unwrap_or_default().join(file.file_name().unwrap_or_default());
    path.ancestors().skip(1).map(|top| RunDir::new(top.into())).any(|run_dir| {
        let is_weights = [run_dir.model(), run_dir.best_model()].contains(&path) && path.exists();
        let is_own = is_weights
            || [run_dir.checkpoints(), run_dir.loops()].iter().any(|own| path.starts_with(own));
        is_own
            && (run_dir.events().exists()
                || checkpoints::list(&run_dir).is_ok_and(|all| !all.is_empty()))
    })
}

impl ExportArgs {
    pub fn run(self) -> Result<u8> {
        let (run_dir, wanted) = choice::parse(&self.checkpoint)?;
        let (found, trainers_best) = (choice::find(&run_dir, wanted), run_dir.best_model());
        if is_of_a_run(&self.file) {
            return Err(Error::input(format_args!(
                "{} is among a run's own files",
                self.file.display()
            ))
            .help("choose another name or place"));
        }
        let mut source = format!("the best weights of {}", run_dir.name());
        let bytes = write_whole(&self.file, |out| match found {
            // Without --keep-best, the built-in trainer keeps only the weights of its best.
            Err(_)
                if wanted == Wanted::Best
                    && TensorFile::open(&trainers_best)
                        .is_ok_and(|file| file.metadata["best"].is_string()) =>
            {
                let copied =
                    File::open(&trainers_best).and_then(|mut file| io::copy(&mut file, out));
                copied.map(drop).or_failed("cannot copy the weights")
            }
            found => {
                let checkpoint = found?;
                source = format!("step {} of {}", checkpoint.step, run_dir.name());
                for warning in export(&checkpoint, self.name.as_deref(), out)? {
                    eprintln!("warning: {}", inert(&warning));
                }
                Ok(())
            }
        })?;
        eprintln!(
            "{}",
            inert(&format!("wrote {source} to {} ({})", self.file.display(), byte_size(bytes)))
        );
        Ok(exit::FINISHED)
    }
}
