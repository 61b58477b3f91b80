//! `--from`: a run that begins with another's checkpoint. It gets links to the files, so it costs no
//! room, outlasts the parent's pruning, and then resumes like any run.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf, absolute};
use std::time::Duration;

use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::run_dir::files::{self, PARTIAL_PREFIX};
use ddpl_shared::run_dir::parent::{self, Parent};
use ddpl_shared::run_dir::past_work::PastWork;
use ddpl_shared::run_dir::{RunDir, names};
use serde_json::{Map, Value};

use super::{Checkpoint, Writer, choice, series_records};
use crate::record::experiment::ExperimentKind;
use crate::record::metrics;
use crate::record::tensorboard::TensorboardWriter;

/// Between a node and the file server.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

pub struct Branch {
    pub parent: Parent,
    /// It is absent if the run directory is this branch already.
    source: Option<Checkpoint>,
}

/// As `--from` takes it, from any directory.
pub fn name_of(parent: &Parent) -> String {
    format!("{}@{}", parent.run_dir.display(), parent.step)
}

impl Branch {
    /// It changes nothing. `from` is asked only once, since a requeued job must not start again.
    pub fn plan(run_dir: &RunDir, from: &str, kind: ExperimentKind) -> Result<Self> {
        let (asked, recorded) = (crc32c::crc32c(from.as_bytes()), Parent::read(run_dir)?);
        let made = recorded.as_ref().filter(|parent| parent.is_whole);
        if let Some(parent) = made.filter(|made| made.asked == asked || name_of(made) == from) {
            return Ok(Self { parent: parent.clone(), source: None });
        }
        let (parents_dir, wanted) = choice::parse(from)?;
        let source = choice::find(&parents_dir, wanted)?;
        let path =
            parents_dir.path().canonicalize().or_input(format_args!("cannot find {from}"))?;
        let (format, step) = (parent::FORMAT, source.step);
        let parent = Parent { format, run_dir: path, step, asked, is_whole: false };
        if made.is_some_and(|made| name_of(made) == name_of(&parent)) {
            return Ok(Self { parent, source: None });
        }
        let has_results = match &recorded {
            Some(_) => made.is_some() && run_dir.events().exists(),
            None => run_dir.has_files_from_workers() || PastWork::read(run_dir)?.may_have_saved(),
        };
        if has_results || run_dir.path().canonicalize().is_ok_and(|own| own == parent.run_dir) {
            return Err(Error::input(format_args!(
                "--from starts a new run, and {run_dir} holds another"
            ))
            .help("choose a new --run-dir, or --name in ddpl submit"));
        }
        check_fit(&parents_dir, &source, kind)?;
        Ok(Self { parent, source: Some(source) })
    }

    /// What the parent's script has written in its run directory. Those may be from later steps.
    pub fn files_left_behind(parent: &Parent) -> Vec<String> {
        let from = RunDir::new(parent.run_dir.clone());
        let copied = [
            from.checkpoints(),
            from.loops(),
            from.metrics(),
            from.tensorboard(),
            from.model(),
            from.best_model(),
        ];
        let names = from.files_from_workers().into_iter();
        let left = names.filter(|name| !copied.contains(&from.path().join(name)));
        left.map(|name| name.to_string_lossy().into()).collect()
    }

    pub fn is_new(&self) -> bool {
        self.source.is_some()
    }

    /// After a kill at any moment, the next call begins again.
    pub fn make(&self, run_dir: &RunDir) -> Result<()> {
        let Some(source) = &self.source else { return Ok(()) };
        let attempt = format!("cannot start {run_dir} from {}", source.path.display());
        discard(run_dir).and_then(|()| self.fill(run_dir, source)).or_input(attempt)
    }

    fn fill(&self, run_dir: &RunDir, source: &Checkpoint) -> io::Result<()> {
        let from = RunDir::new(self.parent.run_dir.clone());
        self.parent.write(run_dir)?;
        let place_of = |path: &Path| {
            let inside = inside(&from, path).ok_or(ErrorKind::NotFound)?;
            io::Result::Ok(run_dir.path().join(inside))
        };
        for part in &source.parts {
            link_whole(&part.path, &place_of(&part.path)?)?;
        }
        for name in names::list(&from.loops())? {
            link_whole(&from.loops().join(&name), &run_dir.loops().join(name))?;
        }
        for record in series_records(&from)?.into_iter().chain([from.engines(), from.seeds()]) {
            if let Some(bytes) = files::read_if_present(&record)? {
                files::replace(&place_of(&record)?, &bytes)?;
            }
        }
        copy_curves(&from, run_dir, source)?;
        Parent { is_whole: true, ..self.parent.clone() }.write(run_dir)
    }
}

/// Takes back a branch in which no job has run.
pub fn discard(run_dir: &RunDir) -> io::Result<()> {
    let Ok(Some(parent)) = Parent::read(run_dir) else { return Ok(()) };
    Parent { is_whole: false, ..parent }.write(run_dir)?;
    let parts = super::list(run_dir).into_iter().flatten().flat_map(|checkpoint| checkpoint.parts);
    let others = [
        run_dir.checkpoints(),
        run_dir.loops(),
        run_dir.kept(),
        run_dir.engines(),
        run_dir.seeds(),
    ];
    let curves = [run_dir.metrics(), run_dir.tensorboard()];
    let all = parts.map(|part| part.path).chain(others).chain(curves).chain([run_dir.parent()]);
    all.filter(|path| path.starts_with(run_dir.path())).try_for_each(|path| files::remove(&path))
}

fn inside(run_dir: &RunDir, path: &Path) -> Option<PathBuf> {
    // `checkpoints` may be a link to another disk, so only what is above it is resolved.
    let path = absolute(path).ok()?;
    let own = run_dir.path().canonicalize().ok()?;
    let top = path.ancestors().find(|top| top.canonicalize().is_ok_and(|top| top == own))?;
    Some(path.strip_prefix(top).ok()?.into())
}

fn check_fit(parent: &RunDir, source: &Checkpoint, kind: ExperimentKind) -> Result<()> {
    let shown = source.path.display();
    if source.parts.iter().any(|part| inside(parent, &part.path).is_none()) {
        return Err(Error::input(format_args!(
            "{shown} is outside its run directory, so a branch would save beside it"
        ))
        .help("have the script keep its checkpoints in the run directory, which is the default"));
    }
    match (source.writer() == Writer::Trainer, kind) {
        (true, ExperimentKind::Run) => {
            Err(Error::input(format_args!("{shown} is from the built-in trainer"))
                .help("go on with ddpl train, or give your script the weights from ddpl export"))
        }
        (false, ExperimentKind::Train) => Err(Error::input(format_args!(
            "{shown} is no whole checkpoint of the built-in trainer"
        ))
        .help("for a script's weights, set `model.weights` to a file from ddpl export")),
        _ => Ok(()),
    }
}

/// The target appears only when it is whole.
fn link_whole(source: &Path, target: &Path) -> io::Result<()> {
    let directory = target.parent().ok_or(ErrorKind::InvalidInput)?;
    let partial = directory.join(format!("{PARTIAL_PREFIX}branch"));
    names::create_directories(directory)?;
    files::remove(&partial)?;
    link_all(source, &partial)?;
    // Pruning renames it first. So if it is still there, no listing above has missed a file.
    source.symlink_metadata()?;
    files::remove(target)?;
    fs::rename(partial, target)?;
    files::sync_directory(directory)
}

fn link_all(source: &Path, target: &Path) -> io::Result<()> {
    if source.symlink_metadata()?.is_dir() {
        fs::create_dir(target)?;
        for name in names::list(source)? {
            link_all(&source.join(&name), &target.join(name))?;
        }
        return files::sync_directory(target);
    }
    // Another file system, or another user's file, takes no link.
    fs::hard_link(source, target)
        .or_else(|_| fs::copy(source, target).and_then(|_| File::open(target)?.sync_all()))
}

/// They end at the first line of a later step, or of a later time, since a script may log by epoch.
fn copy_curves(from: &RunDir, to: &RunDir, source: &Checkpoint) -> io::Result<()> {
    let latest = source.path.metadata()?.modified()? + CLOCK_SKEW;
    let is_later = |time: &Value| {
        time.as_str()
            .and_then(|text| humantime::parse_rfc3339(text).ok())
            .is_some_and(|time| time > latest)
    };
    if !names::exists(&from.metrics())? {
        return Ok(());
    }
    let mut tensorboard = TensorboardWriter::new(0);
    let mut charts = BufWriter::new(files::append(&to.tensorboard().join(&tensorboard.file_name))?);
    let (mut lines, mut is_past) = (BufWriter::new(files::append(&to.metrics())?), false);
    metrics::for_lines(&from.metrics(), 0..u64::MAX, |_, line| {
        let is_wanted = !is_past && line.ends_with(b"\n");
        let values = is_wanted.then(|| serde_json::from_slice::<Map<String, Value>>(line).ok());
        let Some(mut values) = values.flatten() else { return Ok(()) };
        match values.shift_remove("step").and_then(|step| step.as_u64()) {
            Some(step)
                if step == source.step
                    || (step < source.step && !values.get("time").is_some_and(is_later)) =>
            {
                charts.write_all(&tensorboard.scalars(step, &values))?;
                lines.write_all(line)?;
            }
            _ => is_past = true,
        }
        Ok(())
    })?;
    charts.flush()?;
    lines.into_inner()?.sync_all()
}
