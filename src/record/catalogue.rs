//! The runs under `ddpl-runs/`, and finding one by what the user has typed.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use ddpl_shared::error::{Error, Result};
use ddpl_shared::run_dir::events::{self, RunEvent};
use ddpl_shared::run_dir::{DEFAULT_ROOT, RunDir};

use super::submissions::Submission;

const MAX_MATCHES_SHOWN: usize = 20;

type RunTest<'a> = &'a dyn Fn(&RunDir) -> bool;

fn has_had_a_job(run_dir: &RunDir) -> bool {
    run_dir.events().exists() || run_dir.submissions().exists()
}

/// Runs, sweeps and arrays.
pub fn children(directory: &Path) -> Vec<RunDir> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let entries = entries.filter(|it| !it.file_name().as_encoded_bytes().starts_with(b"doctor-"));
    let mut found = Vec::from_iter(entries.map(|it| RunDir::new(it.path())).filter(has_had_a_job));
    found.sort_by(|a, b| a.path().cmp(b.path()));
    found
}

/// The points of a sweep, or the elements of an array that have started, in order.
pub fn members(group: &RunDir) -> Vec<RunDir> {
    let mut members = if group.events().exists() { Vec::new() } else { children(group.path()) };
    members.sort_by_cached_key(|it| {
        let of_job = || Submission::latest_job(it)?.index();
        it.path().file_name().and_then(|name| name.to_str()?.parse::<u32>().ok()).or_else(of_job)
    });
    members
}

/// An array's elements have numbers for names.
pub fn is_sweep(run_dir: &RunDir) -> bool {
    let is_number = |it: &RunDir| {
        it.path().file_name().is_some_and(|it| it.to_string_lossy().parse::<u32>().is_ok())
    };
    run_dir.submissions().exists() && !members(run_dir).iter().all(is_number)
}

/// Its members, or else itself.
pub fn expand(run_dir: RunDir) -> Vec<RunDir> {
    Some(members(&run_dir)).filter(|it| !it.is_empty()).unwrap_or(vec![run_dir])
}

fn changed(run_dir: &RunDir) -> Option<SystemTime> {
    let signs = [run_dir.events(), run_dir.progress(), run_dir.submissions()];
    signs.iter().filter_map(|sign| sign.metadata().ok()?.modified().ok()).max()
}

pub fn newest() -> Result<RunDir> {
    let all = children(DEFAULT_ROOT.as_ref()).into_iter().chain([RunDir::new(".".into())]);
    let dated = all.filter_map(|it| Some((changed(&it)?, it)));
    dated.max_by_key(|(time, _)| *time).map(|(_, run_dir)| run_dir).ok_or_else(|| {
        Error::input("there is no run directory in ddpl-runs/")
            .help("name one, or go to where the job was started")
    })
}

fn has_job(run_dir: &RunDir, id: &str) -> bool {
    let ran = |(_, _, event): &(_, _, RunEvent)| match event {
        RunEvent::RunStarted { job, element, .. } => {
            [job, element].iter().any(|it| it.as_deref() == Some(id))
        }
        _ => false,
    };
    Submission::all_jobs(run_dir).iter().any(|job| job.ids.iter().any(|it| it == id))
        || events::read(run_dir).is_ok_and(|events| events.iter().any(ran))
}

/// By its path, its name, its job's id, the name of a sweep's point, or the start of a name.
pub fn find(word: &Path) -> Result<RunDir> {
    let [as_path, as_name] = [word.into(), PathBuf::from(DEFAULT_ROOT).join(word)].map(RunDir::new);
    if let Some(exact) = [&as_path, &as_name].into_iter().find(|it| has_had_a_job(it)) {
        return Ok(exact.clone());
    }
    let (text, top) = (word.to_string_lossy(), children(DEFAULT_ROOT.as_ref()));
    let inner = Vec::from_iter(top.iter().flat_map(members));
    let is_id = text.split('_').all(|part| part.parse::<u32>().is_ok());
    let tests: [(&[RunDir], RunTest); 5] = [
        (&top, &|it| is_id && has_job(it, &text)),
        (&inner, &|it| is_id && has_job(it, &text)),
        (&inner, &|it| !is_id && it.path().ends_with(word)),
        (&top, &|it| !is_id && it.name().starts_with(&*text)),
        (&inner, &|it| !is_id && it.name().starts_with(&*text)),
    ];
    let mut found =
        tests.iter().map(|(all, test)| Vec::from_iter(all.iter().filter(|it| test(it))));
    match &found.find(|it| !it.is_empty()).unwrap_or_default()[..] {
        [only] => Ok((*only).clone()),
        // An array's element has no directory until it starts.
        [] if Submission::job_of_element(&as_name).is_some() => Ok(as_name),
        [] if word.join(DEFAULT_ROOT).is_dir() => Ok(RunDir::new(word.join(DEFAULT_ROOT))),
        [] if word.exists() || Submission::job_of_element(&as_path).is_some() => Ok(as_path),
        [] => Err(Error::input(format_args!("no run has the path, name or job `{text}`"))
            .help("ddpl ls shows the runs in ddpl-runs/")),
        several => {
            let error = Error::input(format_args!("`{text}` could mean {} runs:", several.len()));
            Err(several.iter().take(MAX_MATCHES_SHOWN).map(|it| it.name()).fold(error, Error::note))
        }
    }
}

pub fn find_all(words: &[PathBuf]) -> Result<Vec<RunDir>> {
    words.iter().map(|word| find(word)).collect()
}

/// The run that `word` names, or else the newest. It must be no sweep.
pub fn one(word: Option<&Path>) -> Result<RunDir> {
    let run_dir = word.map_or_else(newest, find)?;
    match members(&run_dir).first() {
        None => Ok(run_dir),
        Some(first) => Err(Error::input(format_args!("{} holds several runs", run_dir.name()))
            .help(format_args!("name one, such as {}", first.name()))),
    }
}
