//! An agent's side of the checkpoints that scripts write themselves: it takes their requests, and
//! does the work on the disk that the leader orders.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use ddpl_shared::channel::MAX_LINE_BYTES;
use ddpl_shared::channel::store::{SeriesName, StoreReply, StoreRequest};
use ddpl_shared::run_dir::checkpoints::{CheckpointSeries, Publisher};
use ddpl_shared::run_dir::{claim, files, names};

use super::background::{BackgroundResult, BackgroundTasks};
use crate::checkpoints;
use crate::job::agent::AgentInput;
use crate::job::protocol::{StoreOrder, StoreWork};

/// A client sends its request as soon as it has connected.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// These clients wait for an answer, and go by their tickets.
#[derive(Default)]
pub struct StoreClients {
    waiting: HashMap<u64, UnixStream>,
    tickets: u64,
}

impl StoreClients {
    pub fn admit(&mut self, client: UnixStream) -> u64 {
        self.tickets += 1;
        self.waiting.insert(self.tickets, client);
        self.tickets
    }

    /// One line fits in the socket, so this does not wait.
    pub fn answer(&mut self, ticket: u64, reply: &StoreReply) {
        if let Some(mut client) = self.waiting.remove(&ticket) {
            let _ = client.write_all(format!("{}\n", serde_json::json!(reply)).as_bytes());
        }
    }
}

/// Requests go to the loop, for as long as the run lasts.
pub fn listen(socket: &Path, background: BackgroundTasks) -> io::Result<()> {
    let listener = UnixListener::bind(socket)?;
    thread::Builder::new().name("store".into()).spawn(move || {
        for client in listener.incoming().flatten() {
            // On a thread of its own, since a signal's handler may interrupt a client with a request.
            let background = background.clone();
            let _ = thread::Builder::new().spawn(move || {
                if let Ok(request) = read_request(&client) {
                    background.send(BackgroundResult::StoreRequest(request, client));
                }
            });
        }
    })?;
    Ok(())
}

fn read_request(client: &UnixStream) -> io::Result<StoreRequest> {
    client.set_read_timeout(Some(REQUEST_TIMEOUT))?;
    let mut line = String::new();
    BufReader::new(client.take(MAX_LINE_BYTES as u64)).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

/// The result goes to the agent.
pub fn perform(order: StoreOrder, by: Publisher, background: &BackgroundTasks) -> io::Result<()> {
    let warnings = background.clone();
    background.spawn(move || {
        let warn = |text| warnings.send(BackgroundResult::Warning(text));
        let reply = match work(&order, &by, warn) {
            Ok(newest) => StoreReply { newest, ..StoreReply::default() },
            Err(why) => {
                StoreReply { errno: why.raw_os_error(), ..StoreReply::failed(why.to_string()) }
            }
        };
        BackgroundResult::ForAgent(AgentInput::Stored(order.number, reply))
    })
}

fn decode(text: &str) -> io::Result<OsString> {
    hex::decode(text).map(OsString::from_vec).map_err(|_| ErrorKind::InvalidInput.into())
}

/// Returns the newest step, if that was asked for.
fn work(order: &StoreOrder, by: &Publisher, warn: impl FnOnce(String)) -> io::Result<Option<u64>> {
    let SeriesName { ref directory, ref suffix, keep, numbers_repeats } = order.series;
    let (directory, suffix) = (PathBuf::from(decode(directory)?), decode(suffix)?);
    let keep = keep + usize::from(matches!(order.work, StoreWork::Publish { is_unsure: true, .. }));
    let series = CheckpointSeries { directory, suffix, keep, numbers_repeats };
    let parts = match &order.work {
        StoreWork::FindNewest => return Ok(series.list()?.last().map(|newest| newest.step)),
        StoreWork::Publish { parts, .. }
        | StoreWork::Add { parts, .. }
        | StoreWork::Discard { parts } => parts,
    };
    let parts = parts.iter().map(|name| Ok(series.directory.join(decode(name)?)));
    let parts = parts.collect::<io::Result<Vec<_>>>()?;
    let merge_into = |target: &Path, parts: &[PathBuf]| {
        parts.iter().try_for_each(|part| series.merge(part, target))
    };
    let result = match (&order.work, &parts[..]) {
        (StoreWork::Publish { step, .. }, [first, others @ ..]) => {
            if !numbers_repeats {
                // Without it, the checkpoint is only not listed.
                let _ = checkpoints::record_series(&by.run_dir, &series);
            }
            merge_into(first, others).and_then(|()| series.publish(first, *step, by))
        }
        (StoreWork::Add { step, .. }, _) if names::exists(&series.path(*step, 0))? => {
            claim::check(&by.run_dir, by.run)
                .and_then(|()| merge_into(&series.path(*step, 0), &parts))
                .map(|()| None)
        }
        _ => Ok(None),
    };
    if result.is_err() || !matches!(order.work, StoreWork::Publish { .. }) {
        for part in &parts {
            let _ = files::remove(part);
        }
    }
    if let Some(warning) = result? {
        warn(warning);
    }
    Ok(None)
}
