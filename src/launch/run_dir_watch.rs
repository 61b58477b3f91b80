//! The leader's thread that looks at the run directory for what others have left there.

use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use ddpl_shared::error::Error;
use ddpl_shared::run_dir::{RunDir, claim};

use super::background::{BackgroundResult, BackgroundTasks};
use crate::job::leader::LeaderInput;
use crate::record::submissions::Submission;
use crate::record::{cancel_request, stack_request};
use crate::source::configs::NamedConfigs;

const INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct RunDirWatch {
    pub run_dir: RunDir,
    pub run: u32,
    /// This job's name, if it is one of a chain.
    pub link: Option<String>,
    /// Read ahead of time, since it is needed when the disk does not answer.
    pub next_link: Arc<OnceLock<Option<String>>>,
    pub named_configs: Option<Arc<NamedConfigs>>,
    pub background: BackgroundTasks,
}

impl RunDirWatch {
    /// Without the thread, `ddpl cancel` falls back on `scancel`.
    pub fn start(self) {
        let _ = thread::Builder::new().name("watch".into()).spawn(move || self.watch());
    }

    fn watch(self) {
        let Self { run_dir, run, background, .. } = &self;
        let tell = |input| background.send(BackgroundResult::ForLeader(input));
        let mut is_cancelled = false;
        while !claim::is_lost(run_dir, *run).unwrap_or(false) {
            if !is_cancelled && cancel_request::is_made(run_dir, *run) {
                is_cancelled = true;
                tell(LeaderInput::Cancel);
            }
            if !stack_request::pending(run_dir, *run).is_empty() {
                tell(LeaderInput::AskForStacks);
            }
            self.find_next_link();
            let _ = self.named_configs.as_deref().map(NamedConfigs::note_reads);
            thread::sleep(INTERVAL);
        }
        // Nothing that the workers do could be saved any more.
        tell(LeaderInput::Refuse(Error::failed(claim::LOST)));
    }

    /// A job can start before `ddpl submit` has recorded its chain.
    fn find_next_link(&self) {
        if let Some(link) = self.link.as_ref().filter(|_| self.next_link.get().is_none())
            && let Some(next) = Submission::next_in_chain(&self.run_dir, link)
        {
            let _ = self.next_link.set(next);
        }
    }
}
