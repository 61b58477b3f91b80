//! `RUN`, `RUN@STEP` and `RUN@best`: the ways to name a checkpoint.

use std::path::Path;

use ddpl_shared::error::{Error, Result};
use ddpl_shared::run_dir::RunDir;
use ddpl_shared::run_dir::kept::Mark;
use ddpl_shared::text::quote;

use super::{Checkpoint, list};
use crate::record::catalogue;

#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    Newest,
    Best,
    Step(u64),
}

/// A checkpoint's own path will do too, as `--on-checkpoint` gives it.
pub fn parse(text: &str) -> Result<(RunDir, Wanted)> {
    let path = Path::new(text);
    if let Some(run_dir) = path.ancestors().nth(2).map(|top| RunDir::new(top.into()))
        && let Ok(all) = list(&run_dir)
        && let Some(part) = all.iter().flat_map(|all| &all.parts).find(|part| part.path == path)
    {
        return Ok((
            catalogue::find_exact(&Path::new(".").join(run_dir.path()))?,
            Wanted::Step(part.step),
        ));
    }
    let (run, wanted) = match text.rsplit_once('@') {
        Some((run, "best")) => (run, Wanted::Best),
        Some((run, step)) if step.parse::<u64>().is_ok() => {
            (run, step.parse().map_or(Wanted::Newest, Wanted::Step))
        }
        _ => (text, Wanted::Newest),
    };
    let found = catalogue::find_exact(run.as_ref()).map_err(|error| {
        let may_be_a_slip = wanted == Wanted::Newest && text.contains('@');
        if may_be_a_slip { error.help("after the @ comes a step's number, or best") } else { error }
    })?;
    Ok((catalogue::require_single(found)?, wanted))
}

pub fn find(run_dir: &RunDir, wanted: Wanted) -> Result<Checkpoint> {
    let is_wanted = |checkpoint: &Checkpoint| match wanted {
        Wanted::Newest => true,
        Wanted::Best => checkpoint.is(Mark::Best),
        Wanted::Step(step) => checkpoint.step == step,
    };
    let name = run_dir.name();
    list(run_dir)?.into_iter().rfind(is_wanted).ok_or_else(|| {
        let shown = format!("ddpl checkpoints {} shows those that it has", quote(&name));
        match wanted {
            Wanted::Newest => Error::input(format_args!(
                "{name} has no checkpoint that ddpl knows"
            ))
            .help("it knows those of its trainer, ddpl.resume, ddpl.Checkpoints and its callbacks"),
            Wanted::Best => Error::input(format_args!("{name} has no best checkpoint"))
                .help(format_args!("only a run with --keep-best has one; {shown}")),
            Wanted::Step(step) => {
                Error::input(format_args!("{name} has no checkpoint of step {step}")).help(shown)
            }
        }
    })
}
