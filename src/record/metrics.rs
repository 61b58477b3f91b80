//! metrics.jsonl: one object for each report, and no step twice after a resume.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;
use std::time::SystemTime;

use ddpl_shared::run_dir::files;
use serde::Deserialize;
use serde_json::{Map, Value};

const SEARCH_BYTES: u64 = 2 << 20;
/// The step and the time.
const OWN_FIELDS: usize = 2;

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

pub fn length(path: &Path) -> u64 {
    std::fs::metadata(path).map_or(0, |file| file.len())
}

/// Takes out the reports from `first_step` on among the first `earlier_bytes`, which earlier
/// workers wrote: they are from work that was lost and is done again. They are added to `aside`.
pub fn rewind(path: &Path, earlier_bytes: u64, first_step: u64, aside: &Path) -> io::Result<()> {
    take_out(path, earlier_bytes, aside, |line| step_of(line).is_none_or(|step| step >= first_step))
}

/// Takes out the report of `step` that has just these names, before it is made again.
pub fn forget(path: &Path, step: u64, names: &[String], aside: &Path) -> io::Result<()> {
    take_out(path, length(path), aside, |line| {
        let has_the_names = |report: Map<String, Value>| report.keys().skip(OWN_FIELDS).eq(names);
        step_of(line) == Some(step) && serde_json::from_slice(line).is_ok_and(has_the_names)
    })
}

fn take_out(
    path: &Path,
    earlier_bytes: u64,
    aside: &Path,
    is_lost: impl Fn(&[u8]) -> bool,
) -> io::Result<()> {
    if earlier_bytes == 0 || !path.try_exists()? {
        return Ok(());
    }
    let is_kept = |at: u64, line: &[u8]| {
        if at < earlier_bytes { !is_lost(line) } else { !line.trim_ascii().is_empty() }
    };
    let Some(cut) = first_to_go(path, earlier_bytes, is_kept)? else { return Ok(()) };
    let copy = |to: &File, is_wanted: bool| {
        let mut to = BufWriter::new(to);
        for_lines(path, cut..u64::MAX, |at, line| {
            if is_kept(at, line) == is_wanted { to.write_all(line) } else { Ok(()) }
        })?;
        to.flush()
    };
    copy(&files::append_lines(aside)?, false)?;
    // The writing stays behind the reading. A kill leaves lines twice, and loses none.
    let mut file = File::options().write(true).open(path)?;
    file.seek(SeekFrom::Start(cut))?;
    copy(&file, true)?;
    let end = file.stream_position()?;
    file.set_len(end)
}

fn step_of(line: &[u8]) -> Option<u64> {
    #[derive(Deserialize)]
    struct Report {
        step: u64,
    }
    let report: Report = serde_json::from_slice(line).ok()?;
    line.ends_with(b"\n").then_some(report.step)
}

/// Goes back from `end` until a whole stretch has no line to take out. One line would not do,
/// since a script may log by epoch in between.
fn first_to_go(
    path: &Path,
    mut end: u64,
    is_kept: impl Fn(u64, &[u8]) -> bool,
) -> io::Result<Option<u64>> {
    let mut cut = None;
    loop {
        let (start, mut found) = (end.saturating_sub(SEARCH_BYTES), None);
        for_lines(path, start..end, |at, line| {
            found = found.or_else(|| (!is_kept(at, line)).then_some(at));
            Ok(())
        })?;
        if found.is_none() {
            return Ok(cut);
        }
        (cut, end) = (found, start);
    }
}

/// Calls `visit` with each line that starts in `range`, and with where it starts.
pub fn for_lines(
    path: &Path,
    range: Range<u64>,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let (mut reader, mut line) = (BufReader::new(File::open(path)?), Vec::new());
    let mut at = reader.seek(SeekFrom::Start(range.start.saturating_sub(1)))?;
    if range.start > 0 {
        at += reader.skip_until(b'\n')? as u64;
    }
    while at < range.end && reader.read_until(b'\n', &mut line)? > 0 {
        visit(at, &line)?;
        at += line.len() as u64;
        line.clear();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_rewind_moves_just_the_lost_lines_and_reads_only_the_end() {
        let directory = tempfile::tempdir().unwrap();
        let [path, aside] = ["m", "aside"].map(|name| directory.path().join(name));
        let report = |step: u64| format!("{{\"step\":{step},\"pad\":\"{:400}\"}}\n", "");
        // Every hundredth line counts epochs. The first would go if it were read.
        let steps = (1..20_000).map(|step| if step % 100 == 0 { step / 100 } else { step });
        for first_step in [20_000, 19_950, 10_000] {
            let earlier = String::from_iter([99_999].into_iter().chain(steps.clone()).map(report));
            fs::write(&path, earlier.clone() + &report(30_000)).unwrap();
            fs::write(&aside, "").unwrap();
            rewind(&path, earlier.len() as u64, first_step, &aside).unwrap();
            let (kept, lost): (Vec<_>, _) = steps.clone().partition(|&step| step < first_step);
            for (path, steps) in [(&path, [&[99_999], &*kept, &[30_000]].concat()), (&aside, lost)]
            {
                let expected = String::from_iter(steps.into_iter().map(report));
                assert!(fs::read_to_string(path).unwrap() == expected, "{first_step}");
            }
        }
    }
}
