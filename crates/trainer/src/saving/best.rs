//! Keeping the weights that did best on the test set, while training goes on.

use std::thread::{self, Scope, ScopedJoinHandle};

use ddpl_shared::error::{Context, Result};

use super::store::{Best, CheckpointStore};
use crate::worker::TrainError;

pub struct BestWriter<'scope, 'a> {
    scope: &'scope Scope<'scope, 'a>,
    store: CheckpointStore<'a>,
    /// The test set's fingerprint is kept, since a merit on other data cannot be compared.
    data: u32,
    /// The weights in the file have this merit.
    saved: Option<f32>,
    writing: Option<(f32, ScopedJoinHandle<'scope, Result<()>>)>,
}

impl<'scope, 'a> BestWriter<'scope, 'a> {
    pub fn new(
        scope: &'scope Scope<'scope, 'a>,
        store: CheckpointStore<'a>,
        data: u32,
        is_resumed: bool,
    ) -> Self {
        let saved =
            store.best().filter(|best| is_resumed && best.data == data).map(|best| best.merit);
        Self { scope, store, data, saved, writing: None }
    }

    pub fn is_beaten_by(&self, merit: f32) -> bool {
        let best = self.writing.as_ref().map(|&(merit, _)| merit).or(self.saved);
        best.is_none_or(|best| merit > best)
    }

    pub fn start(&mut self, weights: Vec<f32>, step: u64, merit: f32) -> Result<(), TrainError> {
        self.collect(true)?;
        let store = self.store;
        let best = Best { step, merit, data: self.data };
        let writer = thread::Builder::new()
            .name("best-weights".into())
            .spawn_scoped(self.scope, move || store.save_best(&weights, best));
        self.writing = Some((merit, writer.or_failed("cannot start a thread")?));
        Ok(())
    }

    /// Takes the result of a write that has ended, or waits for that.
    pub fn collect(&mut self, wait: bool) -> Result<(), TrainError> {
        let Some((merit, writer)) =
            self.writing.take_if(|(_, writer)| wait || writer.is_finished())
        else {
            return Ok(());
        };
        match writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
            Ok(()) => self.saved = Some(merit),
            Err(error) if self.store.is_lost() => return Err(TrainError::Final(error)),
            Err(error) => eprintln!("warning: {}", error.text()),
        }
        Ok(())
    }
}
