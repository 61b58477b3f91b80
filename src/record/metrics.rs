//! metrics.jsonl: one object for each report, and no step twice after a resume.

use std::io;
use std::path::Path;
use std::time::SystemTime;

use serde_json::{Map, Value};

use super::files;

/// A value with the name of one of the line's own fields gets an underscore.
pub fn line(step: u64, values: &Map<String, Value>) -> Vec<u8> {
    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let mut object =
        Map::from_iter([("step".to_owned(), step.into()), ("time".to_owned(), time.into())]);
    for (name, value) in values.iter().filter(|&(name, value)| name != "step" || *value != step) {
        let mut name = name.clone();
        while object.contains_key(&name) {
            name.push('_');
        }
        object.insert(name, value.clone());
    }
    format!("{}\n", Value::Object(object)).into_bytes()
}

pub fn length(path: &Path) -> usize {
    std::fs::metadata(path).map_or(0, |file| file.len() as usize)
}

/// Drops the reports from `first_step` on among the first `earlier_bytes`, which earlier
/// workers wrote: they are from work that was lost and is done again.
pub fn rewind(path: &Path, earlier_bytes: usize, first_step: u64) -> io::Result<()> {
    let all = files::read_if_present(path)?.unwrap_or_default();
    let (earlier, current) = all.split_at(earlier_bytes.min(all.len()));
    let is_kept = |line: &&[u8]| {
        line.ends_with(b"\n")
            && serde_json::from_slice::<Value>(line)
                .is_ok_and(|report| report["step"].as_u64() < Some(first_step))
    };
    let kept = earlier
        .split_inclusive(|&byte| byte == b'\n')
        .filter(is_kept)
        .chain([current.trim_ascii_start()])
        .collect::<Vec<_>>()
        .concat();
    if kept.len() < all.len() { files::publish(path, &kept) } else { Ok(()) }
}
