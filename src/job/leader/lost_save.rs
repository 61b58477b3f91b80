//! Whether workers have started from the beginning, although there was a save to go on from.

use ddpl_shared::error::{Error, Result};
use ddpl_shared::run_dir::events::LastSave;

use super::{LeaderAction, LeaderSettings};

const HELP: &str = "have the program load its checkpoint, from a shared disk and under a name that does not change, such as one in $DDPL_RUN_DIR";

pub struct LostSave {
    saved: Option<u64>,
    /// Otherwise the user may have removed the save, or a second model may be starting.
    must_go_on: bool,
}

impl LostSave {
    pub fn new(settings: &LeaderSettings) -> Self {
        let is_due = |save: LastSave| {
            let is_same_work =
                (save.is_this_jobs && settings.job.is_some()) || settings.options.is_chained;
            save.is_of_a_stop && is_same_work && !settings.allow_changes
        };
        let last = settings.history.last_save;
        match (last, settings.history.branched_at) {
            (None, saved @ Some(_)) => Self { saved, must_go_on: true },
            _ => Self { saved: last.map(|save| save.step), must_go_on: last.is_some_and(is_due) },
        }
    }

    pub fn note_save(&mut self, step: u64) {
        *self = Self { saved: Some(step), must_go_on: false };
    }

    /// Programs count their steps from 0 or from 1.
    pub fn check(&self, first_step: u64, out: &mut Vec<LeaderAction>) -> Result<()> {
        let Some(saved) = self.saved.filter(|&saved| first_step <= 1 && saved > 1) else {
            return Ok(());
        };
        let what = format!(
            "the workers have started again with step {first_step}, although there is a save of step {saved}"
        );
        if self.must_go_on {
            let escape = "if it means to, pass --allow-changes, and no --from";
            return Err(Error::failed(what).help(format_args!("{HELP}; {escape}")));
        }
        out.push(LeaderAction::Warn(format!("{what}\n  help: {HELP}")));
        Ok(())
    }
}
