//! Where each worker's output goes, besides the run directory: torchrun's choices.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ddpl_shared::text::fill_word;

use super::StdStream;
use crate::job::layout::RankAssignment;

/// `3` is for all local ranks, and `0:1,1:2` for each. Stdout counts 1, and stderr 2.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Streams(Vec<(Option<u32>, u8)>);

impl Streams {
    pub fn parse(text: &str) -> Result<Self, String> {
        let entry = |text: &str| {
            let (rank, bits) =
                text.split_once(':').map_or((None, text), |(rank, bits)| (Some(rank), bits));
            let rank = rank.map(|rank| rank.trim().parse()).transpose().ok()?;
            Some((rank, bits.trim().parse().ok().filter(|&bits| bits <= 3)?))
        };
        let entries = text.split(',').map(entry).collect::<Option<_>>();
        entries.map(Self).ok_or(
            "expected 0 (none), 1 (stdout), 2 (stderr), 3 (both), or a list such as 0:1,1:2".into(),
        )
    }

    fn is_empty(&self) -> bool {
        self.0.iter().all(|&(_, bits)| bits == 0)
    }

    fn has(&self, local_rank: u32, stream: StdStream) -> bool {
        let bit = if stream == StdStream::Stdout { 1 } else { 2 };
        self.0
            .iter()
            .any(|&(rank, bits)| rank.is_none_or(|rank| rank == local_rank) && bits & bit != 0)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Routing {
    pub log_dir: Option<PathBuf>,
    pub redirects: Streams,
    pub tee: Streams,
    /// The local ranks that are shown, or none for all.
    pub shown: Vec<u32>,
    pub prefix: Option<String>,
}

pub struct OutputRoute {
    pub stream: StdStream,
    /// It is absent if it is not shown.
    pub prefix: Option<String>,
    pub logs: Vec<Arc<Path>>,
    /// No other worker writes, so a line may be shown before it is whole.
    pub is_alone: bool,
    /// The worker can read from a terminal, so an unfinished line may be a prompt.
    pub is_interactive: bool,
}

/// What a prefix or a path may say of a worker.
pub struct WorkerLabels<'a> {
    pub assignment: &'a RankAssignment,
    pub own_log: &'a Path,
    pub run_dir: &'a Path,
    pub run_id: &'a str,
    pub role: &'a str,
    pub host: &'a str,
    pub attempt: u32,
}

impl Routing {
    pub fn leaves_output_only_in_the_run_dir(&self) -> bool {
        self.log_dir.is_none() && !self.redirects.is_empty()
    }

    pub fn route(
        &self,
        stream: StdStream,
        labels: &WorkerLabels,
        is_interactive: bool,
    ) -> OutputRoute {
        let &WorkerLabels { assignment, own_log, run_id, attempt, .. } = labels;
        let RankAssignment { local_rank, group_rank, .. } = assignment;
        let [is_redirected, is_teed] =
            [&self.redirects, &self.tee].map(|streams| streams.has(*local_rank, stream));
        let is_shown = (is_teed || !is_redirected)
            && (self.shown.is_empty() || self.shown.contains(local_rank));
        let copy = self.log_dir.as_ref().filter(|_| is_redirected || is_teed).map(|directory| {
            let file = if stream == StdStream::Stdout { "stdout" } else { "stderr" };
            let job = format!("{}_{group_rank}", run_id.replace('/', "_"));
            let mut directory = directory.clone().into_os_string();
            fill_word(&mut directory, &[("run_dir", &labels.run_dir.to_string_lossy())]);
            Path::new(&directory)
                .join(format!("{job}/attempt_{attempt}/{local_rank}/{file}.log"))
                .into()
        });
        OutputRoute {
            stream,
            prefix: is_shown.then(|| self.prefix(labels)),
            logs: [own_log.into()].into_iter().chain(copy).collect(),
            is_alone: assignment.world_size == 1,
            is_interactive,
        }
    }

    fn prefix(&self, labels: &WorkerLabels) -> String {
        let value = |name: &str| match name {
            "rank" => Some(labels.assignment.rank.to_string()),
            "local_rank" => Some(labels.assignment.local_rank.to_string()),
            "role_name" => Some(labels.role.into()),
            "hostname" => Some(labels.host.into()),
            _ => None,
        };
        let template = self.prefix.as_deref().unwrap_or("[${rank}] ");
        shellexpand::env_with_context_no_errors(template, value).into()
    }
}
