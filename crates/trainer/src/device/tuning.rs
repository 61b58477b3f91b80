//! Keeping the choice of cuDNN's engines for a whole run.
//!
//! Engines differ in their rounding, and two timings may favour different ones. So in a deterministic
//! run only rank 0 times them, once, and the run directory keeps what it found.

use ddpl_shared::channel::Client;
use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::run_dir::files;
use serde::{Deserialize, Serialize};

use crate::gpu::cudnn::{Choices, Planner, Search};
use crate::saving::store::CheckpointStore;
use crate::worker::TrainError;

const FORMAT: u32 = 1;
/// So many fit in a line of the channel.
const CHOICES_IN_A_MESSAGE: usize = 100;

#[derive(Serialize, Deserialize)]
struct EnginesFile {
    format: u32,
    engines: Choices,
}

/// Gives `build` the planner for this rank. Only rank 0 has a store.
pub fn with_planner<T>(
    deterministic: bool,
    store: Option<CheckpointStore>,
    channel: &mut Client,
    build: impl FnOnce(&mut Planner) -> Result<T, TrainError>,
) -> Result<T, TrainError> {
    if !deterministic {
        return build(&mut Planner::new(Search::Fastest, Choices::new()));
    }
    let (search, earlier) = match store {
        Some(store) => (Search::FastestDeterministic, read(store)?),
        None => (Search::FirstDeterministic, receive(channel)?),
    };
    let mut planner = Planner::new(search, earlier.clone());
    let built = build(&mut planner)?;
    if planner.has_dropped_a_choice {
        warn("cuDNN no longer offers an engine that the run's engines.json names");
    }
    let Some(store) = store else { return Ok(built) };
    send(&planner.choices, channel)?;
    if planner.choices != earlier {
        let file = serde_json::json!(EnginesFile { format: FORMAT, engines: planner.choices });
        if let Err(error) = store.publish(store.run_dir.engines(), |out| writeln!(out, "{file:#}"))
        {
            warn(error.text());
        }
    }
    Ok(built)
}

/// Other engines change only the rounding, so training goes on.
fn warn(cause: impl std::fmt::Display) {
    eprintln!("warning: {cause}; a resumed run may differ by rounding from an unbroken one");
}

fn read(CheckpointStore { run_dir, .. }: CheckpointStore) -> Result<Choices> {
    let path = run_dir.engines();
    let bytes =
        files::read_if_present(&path).or_failed(format_args!("cannot read {}", path.display()))?;
    let Some(bytes) = bytes else { return Ok(Choices::new()) };
    let value = serde_json::from_slice::<serde_json::Value>(&bytes);
    if value.as_ref().is_ok_and(|value| value["format"].as_u64() > Some(FORMAT.into())) {
        return Err(Error::input(format_args!("{} was written by a newer ddpl", path.display()))
            .help("upgrade ddpl"));
    }
    let file = value.and_then(serde_json::from_value::<EnginesFile>);
    let file = file.inspect_err(|why| warn(format_args!("{} is damaged ({why})", path.display())));
    Ok(file.map(|file| file.engines).unwrap_or_default())
}

/// An empty message is the last.
fn send(choices: &Choices, channel: &mut Client) -> Result<()> {
    let all = Vec::from_iter(choices);
    let messages = all.chunks(CHOICES_IN_A_MESSAGE).chain([&[][..]]).enumerate();
    for (index, some) in messages {
        channel.put(format!("engines/{index}"), &some)?;
    }
    Ok(())
}

fn receive(channel: &mut Client) -> Result<Choices> {
    let mut choices = Choices::new();
    for index in 0.. {
        let some: Vec<(String, String)> = channel.get(format!("engines/{index}"))?;
        if some.is_empty() {
            break;
        }
        choices.extend(some);
    }
    Ok(choices)
}
