//! The runs under `ddpl-runs/`, and finding one by what the user has typed.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use ddpl_shared::error::{Error, Result};
use ddpl_shared::run_dir::events::{self, RunEvent};
use ddpl_shared::run_dir::{DEFAULT_ROOT, RunDir};
use ddpl_shared::text::list;

use super::submissions::Submission;

const MAX_MATCHES_SHOWN: usize = 20;

type RunTest<'a> = &'a dyn Fn(&RunDir) -> bool;

fn has_had_a_job(run_dir: &RunDir) -> bool {
    run_dir.events().exists() || run_dir.submissions().exists()
}

/// Lists the runs, sweeps and arrays in a directory.
pub fn children(directory: &Path) -> Vec<RunDir> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let entries =
        entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"doctor-"));
    let mut found =
        Vec::from_iter(entries.map(|entry| RunDir::new(entry.path())).filter(has_had_a_job));
    found.sort_by(|a, b| a.path().cmp(b.path()));
    found
}

/// The points of a sweep, or the elements of an array that have started, in order.
pub fn members(group: &RunDir) -> Vec<RunDir> {
    let mut members = if group.events().exists() { Vec::new() } else { children(group.path()) };
    members.sort_by_cached_key(|member| {
        number_in_name(member).or_else(|| Submission::latest_job(member)?.index())
    });
    members
}

/// An array's elements have numbers for names, and a sweep's points do not.
fn number_in_name(member: &RunDir) -> Option<u32> {
    member.path().file_name()?.to_str()?.parse().ok()
}

pub fn is_sweep(run_dir: &RunDir) -> bool {
    run_dir.submissions().exists()
        && members(run_dir).iter().any(|member| number_in_name(member).is_none())
}

/// Returns its members, or itself if it has none.
pub fn expand(run_dir: RunDir) -> Vec<RunDir> {
    let members = members(&run_dir);
    if members.is_empty() { vec![run_dir] } else { members }
}

fn changed(run_dir: &RunDir) -> Option<SystemTime> {
    let signs = [run_dir.events(), run_dir.progress(), run_dir.submissions()];
    signs.iter().filter_map(|sign| sign.metadata().ok()?.modified().ok()).max()
}

pub fn newest() -> Result<RunDir> {
    let all = children(DEFAULT_ROOT.as_ref()).into_iter().chain([RunDir::new(".".into())]);
    let dated = all.filter_map(|run_dir| Some((changed(&run_dir)?, run_dir)));
    dated.max_by_key(|(time, _)| *time).map(|(_, run_dir)| run_dir).ok_or_else(|| {
        Error::input("there is no run directory in ddpl-runs/")
            .help("name one, or go to where the job was started")
    })
}

fn has_job(run_dir: &RunDir, id: &str) -> bool {
    let ran = |(_, _, event): &(_, _, RunEvent)| match event {
        RunEvent::RunStarted { job, element, .. } => {
            [job.as_deref(), element.as_deref()].contains(&Some(id))
        }
        _ => false,
    };
    Submission::all_jobs(run_dir).iter().any(|job| job.ids.iter().any(|known| known == id))
        || events::read(run_dir).is_ok_and(|events| events.iter().any(ran))
}

/// Finds a run by its path, its name, its job's id, the name of a sweep's point, or the start of a name.
pub fn find(word: &Path) -> Result<RunDir> {
    search(word, true)
}

/// For a command that stops or removes: a slip must not reach a run whose name begins alike.
pub fn find_exact(word: &Path) -> Result<RunDir> {
    search(word, false)
}

fn search(word: &Path, takes_prefix: bool) -> Result<RunDir> {
    let [as_path, as_name] = [word.into(), PathBuf::from(DEFAULT_ROOT).join(word)].map(RunDir::new);
    if let Some(exact) = [&as_path, &as_name].into_iter().find(|run_dir| has_had_a_job(run_dir)) {
        return Ok(exact.clone());
    }
    let (text, top) = (word.to_string_lossy(), children(DEFAULT_ROOT.as_ref()));
    let inner = Vec::from_iter(top.iter().flat_map(members));
    let is_id = text.split('_').all(|part| part.parse::<u32>().is_ok());
    let begins_so = |run: &RunDir| !is_id && run.name().starts_with(&*text);
    let tests: [(&[RunDir], RunTest); 5] = [
        (&top, &|run| is_id && has_job(run, &text)),
        (&inner, &|run| is_id && has_job(run, &text)),
        (&inner, &|run| !is_id && run.path().ends_with(word)),
        (&top, &|run| takes_prefix && begins_so(run)),
        (&inner, &|run| takes_prefix && begins_so(run)),
    ];
    let mut found =
        tests.iter().map(|(all, test)| Vec::from_iter(all.iter().filter(|run| test(run))));
    match &found.find(|runs| !runs.is_empty()).unwrap_or_default()[..] {
        [only] => Ok((*only).clone()),
        // An array's element has no directory until it starts.
        [] if Submission::job_of_element(&as_name).is_some() => Ok(as_name),
        [] if word.join(DEFAULT_ROOT).is_dir() => Ok(RunDir::new(word.join(DEFAULT_ROOT))),
        [] if word.exists() || Submission::job_of_element(&as_path).is_some() => Ok(as_path),
        [] => {
            let alike = top.iter().chain(&inner).filter(|run| begins_so(run)).map(RunDir::name);
            let help = match Vec::from_iter(alike) {
                alike if alike.is_empty() => "ddpl ls shows the runs in ddpl-runs/".into(),
                alike => format!("this command takes only a whole name, such as {}", list(alike)),
            };
            Err(Error::input(format_args!("no run has the path, name or job `{text}`")).help(help))
        }
        several => {
            let error = Error::input(format_args!("`{text}` could mean {} runs:", several.len()));
            Err(several
                .iter()
                .take(MAX_MATCHES_SHOWN)
                .map(|run| run.name())
                .fold(error, Error::note))
        }
    }
}

pub fn find_all(words: &[PathBuf]) -> Result<Vec<RunDir>> {
    words.iter().map(|word| find(word)).collect()
}

/// The run that `word` names, or else the newest. It must be no sweep.
pub fn one(word: Option<&Path>) -> Result<RunDir> {
    require_single(word.map_or_else(newest, find)?)
}

pub fn require_single(run_dir: RunDir) -> Result<RunDir> {
    match members(&run_dir).first() {
        None => Ok(run_dir),
        Some(first) => Err(Error::input(format_args!("{} holds several runs", run_dir.name()))
            .help(format_args!("name one, such as {}", first.name()))),
    }
}
