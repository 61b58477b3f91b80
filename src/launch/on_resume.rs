//! `--on-resume`: arguments that a script gets only when it has a checkpoint.

use std::ffi::OsString;
use std::path::Path;

use ddpl_shared::run_dir::names;
use ddpl_shared::text::fill;

const USUAL_PLACES: [&str; 5] = [
    "{run_dir}/checkpoints/*",
    "{run_dir}/checkpoint*",
    "{run_dir}/*.pt",
    "{run_dir}/*.pth",
    "{run_dir}/*.ckpt",
];
const UNFINISHED_ENDINGS: [&str; 4] = ["tmp", "temp", "part", "partial"];

#[derive(Clone, Debug)]
pub struct OnResume {
    pub words: Vec<String>,
    /// `--checkpoints`
    pub pattern: Option<String>,
}

fn may_be_whole(path: &Path) -> bool {
    let has_content = match path.read_dir() {
        Ok(mut entries) => entries.next().is_some(),
        Err(_) => path.metadata().is_ok_and(|file| file.len() > 0),
    };
    has_content
        && !path
            .extension()
            .is_some_and(|extension| UNFINISHED_ENDINGS.iter().any(|ending| extension == *ending))
}

impl OnResume {
    /// The one that was written last. Where times are equal, `step-10` follows `step-9`.
    pub fn newest_checkpoint(&self, run_dir: &Path) -> Option<String> {
        let own = glob::Pattern::escape(run_dir.to_str()?);
        let patterns =
            self.pattern.as_deref().map_or(USUAL_PLACES.to_vec(), |pattern| vec![pattern]);
        for pattern in &patterns {
            // This node may remember that the place was missing, and a glob would believe it.
            let is_plain = |path: &&str| glob::Pattern::escape(path) == *path;
            let mut places = Path::new(pattern).ancestors().filter_map(Path::to_str);
            let place = fill(places.find(is_plain)?, &[("run_dir", run_dir.to_str()?)]);
            let _ = names::exists(place.as_ref());
        }
        let options =
            glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        let found = patterns.into_iter().filter_map(|pattern| {
            glob::glob_with(&fill(pattern, &[("run_dir", &own)]), options).ok()
        });
        let paths = found.flatten().flatten();
        let whole = paths.filter(|path| may_be_whole(path) && *path != run_dir.join("checkpoints"));
        let dated = whole.filter_map(|path| {
            let name = path.to_str()?.to_owned();
            Some((path.metadata().ok()?.modified().ok()?, name.len(), name))
        });
        dated.max().map(|(_, _, name)| name)
    }

    /// There are none without a checkpoint.
    pub fn arguments(&self, run_dir: &Path, checkpoint: Option<&str>) -> Vec<OsString> {
        let Some(checkpoint) = checkpoint else { return Vec::new() };
        let values = [("run_dir", &*run_dir.to_string_lossy()), ("checkpoint", checkpoint)];
        self.words.iter().map(|word| fill(word, &values).into()).collect()
    }
}
