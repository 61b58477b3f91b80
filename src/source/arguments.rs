//! The files that a command's arguments name.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Splits `--config=c.json`, `config=c.json` or argparse's `@c.cfg` in front of the path.
pub fn path_in(word: &OsStr) -> (&OsStr, &Path) {
    let bytes = word.as_bytes();
    let start = match bytes.iter().position(|&byte| byte == b'=') {
        // A name may have one too, as in `lr=0.1/c.json`.
        Some(at) if !Path::new(word).exists() => at + 1,
        _ => usize::from(bytes.starts_with(b"@")),
    };
    let (flag, path) = bytes.split_at(start);
    (OsStr::from_bytes(flag), OsStr::from_bytes(path).as_ref())
}
