//! One object of a checkpoint as one safetensors file, which needs no ddpl to load.

mod join;
mod object;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::thread;

use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::system::open_files;
use rayon::prelude::*;

use self::object::SavedObject;
use super::{Checkpoint, Writer, manifest, tensor_file};

/// Returns warnings.
pub fn export(
    checkpoint: &Checkpoint,
    name: Option<&str>,
    out: &mut BufWriter<File>,
) -> Result<Vec<String>> {
    let (path, shown) = (&checkpoint.path, checkpoint.path.display());
    match checkpoint.writer() {
        Writer::Resume => export_object(path, name, out),
        Writer::Trainer if name.is_some_and(|name| name != "model") => {
            Err(Error::input(format_args!("{shown} has only `model`")).help("leave out --name"))
        }
        Writer::Trainer => ddpl_trainer::export_weights(path, out).map(|()| Vec::new()),
        Writer::Script | Writer::Unknown => Err(Error::input(format_args!(
            "{shown} is damaged, or in a format of its script's own"
        ))
        .help(
            "ddpl exports from ddpl.resume and its own trainer; load any other as its script does",
        )),
    }
}

fn export_object(
    path: &Path,
    name: Option<&str>,
    out: &mut BufWriter<File>,
) -> Result<Vec<String>> {
    let attempt = format!("cannot read {}", path.display());
    let checksums = manifest::read(path).or_input(&attempt)?;
    // They stay open, so that a live job may prune the checkpoint meanwhile.
    open_files::allow(checksums.len() + 64);
    let files = (0..checksums.len()).map(|rank| File::open(manifest::rank_file(path, rank)));
    let files = files.collect::<io::Result<Vec<_>>>().or_input(&attempt)?;
    let object = SavedObject::read(&files, name)
        .map_err(|error| error.note(format_args!("(in {})", path.display())))?;
    let check = || {
        let ranks = object.ranks_used().into_par_iter();
        ranks.try_for_each(|rank| manifest::check_file(&files[rank], rank, checksums[rank]))
    };
    let (checked, written) = thread::scope(|scope| {
        let checker = thread::Builder::new().spawn_scoped(scope, check);
        let written = write(&object, &files, out);
        let checked =
            checker.and_then(|checker| checker.join().unwrap_or(Err(io::ErrorKind::Other.into())));
        (checked, written)
    });
    checked.or_input(&attempt)?;
    written.or_failed("cannot write the weights")?;
    Ok(object.warnings)
}

fn write(object: &SavedObject, files: &[File], out: &mut BufWriter<File>) -> io::Result<()> {
    let wholes = object.tensors.iter().map(|tensor| &tensor.whole);
    out.write_all(&tensor_file::header(serde_json::json!({"format": "pt"}), wholes))?;
    object.tensors.iter().try_for_each(|tensor| tensor.write(files, out))
}
