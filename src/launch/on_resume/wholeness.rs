//! Whether a checkpoint that a script has written by itself was cut off.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::BufReader;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::checkpoints::tensor_file::TensorFile;

/// `torch.save` and NumPy write such archives.
const ZIP: &[u8] = b"PK\x03\x04";
const MAX_FILES: usize = 10_000;
/// So many older ones show what size a checkpoint has.
const SIZES_COMPARED: usize = 3;

/// Gives no answer for a format that does not tell.
fn is_whole_file(path: &Path) -> Option<bool> {
    let file = File::open(path).ok()?;
    let (extension, mut start) = (path.extension().unwrap_or_default(), [0; 4]);
    if extension == "safetensors" {
        Some(TensorFile::read(&file).is_ok())
    } else if file.read_exact_at(&mut start, 0).is_err() {
        ["pt", "pth", "ckpt", "bin", "pkl", "npz"]
            .iter()
            .any(|known| extension == *known)
            .then_some(false)
    } else {
        (start == ZIP).then(|| zip::ZipArchive::new(BufReader::new(file)).is_ok())
    }
}

fn files_in(checkpoint: &Path) -> Vec<PathBuf> {
    let (mut found, mut queue) = (Vec::new(), vec![checkpoint.to_owned()]);
    for _ in 0..MAX_FILES {
        let Some(path) = queue.pop() else { break };
        match fs::read_dir(&path) {
            Ok(entries) => queue.extend(entries.flatten().map(|entry| entry.path())),
            Err(_) => found.push(path),
        }
    }
    found
}

fn size(checkpoint: &Path) -> u64 {
    files_in(checkpoint).iter().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum()
}

fn without_digits(path: &Path) -> String {
    path.to_string_lossy().replace(char::is_numeric, "")
}

/// Says why not to trust it. `older` are the other candidates, the newest first.
pub fn doubt(checkpoint: &Path, older: &[PathBuf]) -> Option<String> {
    let verdicts =
        Vec::from_iter(files_in(checkpoint).into_iter().map(|file| (is_whole_file(&file), file)));
    if let Some((_, file)) = verdicts.iter().find(|(is_whole, _)| *is_whole == Some(false)) {
        let name = file.strip_prefix(checkpoint).ok().filter(|name| *name != Path::new(""));
        return Some(format!("{} is cut off", name.unwrap_or("it".as_ref()).display()));
    }
    let own_size = size(checkpoint);
    if own_size == 0 {
        return Some("it is empty".into());
    }
    if checkpoint.is_dir() {
        let before =
            older.iter().find(|other| without_digits(other) == without_digits(checkpoint))?;
        let names = |top: &Path| {
            let inside = files_in(top).into_iter();
            BTreeSet::from_iter(
                inside.filter_map(|file| Some(without_digits(file.strip_prefix(top).ok()?))),
            )
        };
        if let Some(name) = names(before).difference(&names(checkpoint)).next() {
            return Some(format!("it has no {name}, unlike {}", before.display()));
        }
    }
    let is_proven = verdicts.iter().all(|(is_whole, _)| is_whole.is_some());
    let larger =
        older.iter().take(SIZES_COMPARED).find(|other| !is_proven && size(other) / 2 > own_size)?;
    Some(format!("it has {own_size} bytes, less than half as many as {}", larger.display()))
}
