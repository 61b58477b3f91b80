//! The absolute paths in a cache, which may have been packed in another place, as under `SLURM_TMPDIR`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

/// Triton's list of a kernel's files, by name. They lie beside it.
#[derive(Serialize, Deserialize)]
struct Group {
    child_paths: BTreeMap<String, PathBuf>,
}

/// Makes the file `name` in `unpacked` fit for `cache`, or fails if the whole archive is not.
pub fn mend(unpacked: &Path, name: &Path, cache: &Path) -> io::Result<()> {
    let path = unpacked.join(name);
    if name.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"__grp__")) {
        move_group(&path, &cache.join(name))
    } else if name.extension().is_some_and(|it| it == "py") && loads_from_elsewhere(&path, cache)? {
        Err(io::Error::other("its code loads kernels from where the cache was before"))
    } else {
        Ok(())
    }
}

/// Without its group, a kernel is compiled again.
fn move_group(path: &Path, new_path: &Path) -> io::Result<()> {
    let group = serde_json::from_slice::<Group>(&fs::read(path)?).ok();
    let is_whole =
        |group: &Group| group.child_paths.keys().all(|child| path.with_file_name(child).exists());
    let Some(mut group) = group.filter(is_whole) else { return fs::remove_file(path) };
    for (child, place) in &mut group.child_paths {
        *place = new_path.with_file_name(child);
    }
    fs::write(path, serde_json::to_vec(&group)?)
}

/// Inductor's `cpp_wrapper` writes the paths of a GPU's kernels into code, which it also pickles.
fn loads_from_elsewhere(path: &Path, cache: &Path) -> io::Result<bool> {
    let code = fs::read(path)?;
    Ok(String::from_utf8_lossy(&code).split('"').map(Path::new).any(|quoted| {
        quoted.is_absolute()
            && quoted.extension().is_some_and(|it| it == "cubin" || it == "hsaco")
            && !quoted.starts_with(cache)
    }))
}
