//! The training loop: steps, reports and saves, on any backend and collective.

use std::path::PathBuf;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use ddpl_shared::channel::step_log::StepWriter;
use ddpl_shared::channel::{self, Client, Metrics, Reply, Request};
use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::ranks::partition_range;
use ddpl_shared::text::duration::brief;

use super::micro_batches::{self, MicroBatch};
use super::report::{Score, log};
use super::setup::SessionSetup;
use crate::backend::{Backend, Batch};
use crate::collective::Collective;
use crate::collective::timed_collective::TimedCollective;
use crate::config::{Length, Schedule};
use crate::data::loader::{self, LoadedBatch};
use crate::data::order::SampleOrder;
use crate::saving::best::BestWriter;
use crate::saving::checkpoint::{Checkpoint, Position};
use crate::saving::divergence::require_finite;
use crate::saving::store::SaveResult;
use crate::worker::TrainError;

/// How long the last save is tried again. Nothing else holds the run's result.
const LAST_SAVE_TIMEOUT: Duration = Duration::from_secs(10 * 60);

pub struct Session<'scope, 'a, B: Backend> {
    setup: SessionSetup<'a>,
    backend: B,
    collective: &'a mut dyn Collective<Gradients = B::Gradients>,
    channel: &'a mut Client,
    micro_batches: Box<dyn Iterator<Item = LoadedBatch<MicroBatch>> + 'scope>,
    times: StepWriter,
    position: Position,
    lr: f64,
    /// Only rank 0 has one.
    best: Option<BestWriter<'scope, 'a>>,
    /// When the steps since the last report began, and from where.
    reported: (Instant, Position),
    scope: &'scope Scope<'scope, 'a>,
    /// The step of the periodic checkpoint that is being written.
    writing: Option<(u64, ScopedJoinHandle<'scope, SaveResult>)>,
    /// `--keep-best` may ask for a save of this step.
    scored_step: u64,
}

impl<'a, B: Backend> Session<'_, 'a, B> {
    pub fn run(
        setup: SessionSetup<'a>,
        backend: B,
        collective: &'a mut dyn Collective<Gradients = B::Gradients>,
        channel: &'a mut Client,
        order: SampleOrder,
        position: Position,
    ) -> Result<(), TrainError> {
        channel.tell(&Request::Begin { step: position.step, total: Some(setup.last_step) })?;
        let socket = std::env::var_os(channel::env::SOCKET).map(PathBuf::from);
        thread::scope(|scope| {
            let reported = (Instant::now(), position);
            let data = setup.data;
            let is_resident = backend.holds(&data.train);
            let best = setup.store.map(|store| {
                BestWriter::new(scope, store, data.test.fingerprint(), position.step > 0)
            });
            Session {
                setup,
                backend,
                collective,
                channel,
                micro_batches: loader::load(
                    scope,
                    data,
                    &data.train,
                    is_resident,
                    micro_batches::of_training(setup, order, position),
                )?,
                times: StepWriter::new(socket.as_deref()),
                position,
                lr: 0.0,
                best,
                reported,
                scope,
                writing: None,
                scored_step: 0,
            }
            .train()
        })
    }

    fn train(mut self) -> Result<(), TrainError> {
        let first = self.position.step;
        loop {
            let is_last = match self.advance() {
                Err(TrainError::Data(error)) if self.position.step > first => {
                    return Err(self.save_before_failing(error));
                }
                advanced => advanced?,
            };
            let step = self.position.step;
            self.collect_best(false)?;
            // Only one save is under way at a time, and one that is to be kept cannot be put off.
            let may_be_kept = step == self.scored_step || self.setup.keep.is_milestone(None, step);
            self.collect_write(is_last || may_be_kept)?;
            let reply = self.channel.ask(&Request::Step { step })?;
            match reply {
                _ if is_last => return self.finish(),
                Reply::Stop => {
                    self.report(false)?;
                    return self.stop();
                }
                Reply::Save => {
                    // A score that is logged now would count for the next step.
                    if self.setup.keep.best.is_none() {
                        self.report(false)?;
                    }
                    self.save_in_background()?;
                }
                _ => {}
            }
        }
    }

    /// Takes a step, and any report that follows it. Returns whether it was the last.
    fn advance(&mut self) -> Result<bool, TrainError> {
        self.step()?;
        let Position { step, samples, .. } = self.position;
        let is_last = step == self.setup.last_step;
        let evaluate = is_last || samples.is_multiple_of(self.setup.data.train.samples() as u64);
        if evaluate || step.is_multiple_of(self.setup.config.train.log_every) {
            self.report(evaluate)?;
        }
        Ok(is_last)
    }

    /// Every rank has the whole state, and the others cannot go on without this one.
    fn save_before_failing(&mut self, error: Error) -> TrainError {
        let saved = self.collect_write(true).and_then(|()| self.snapshot());
        let saved = saved.and_then(|checkpoint| self.setup.spare_store.save(&checkpoint));
        let note = match saved.map_err(TrainError::into_error).flatten() {
            Ok(()) => format!("step {} was saved", self.position.step),
            Err(why) => format!("the steps since the last save are lost: {}", why.headline()),
        };
        TrainError::Data(error.note(note))
    }

    fn step(&mut self) -> Result<(), TrainError> {
        while let Some(loaded) = self.times.wait_for_data(|| self.micro_batches.next()) {
            let (MicroBatch { samples, training, seen }, inputs) =
                &loaded.map_err(TrainError::Data)?;
            let batch =
                Batch { split: &self.setup.data.train, samples, inputs, training: Some(*training) };
            let collective =
                &mut TimedCollective { inner: self.collective, times: &mut self.times };
            self.backend.run(&batch, collective)?;
            if training.ends_step {
                self.times.end_step();
                self.position.step = training.step;
                self.position.samples = *seen;
                self.lr = training.lr;
                return Ok(());
            }
        }
        Err(Error::failed("the thread that loads the data has ended").into())
    }

    /// `speed` is that of training, which is slower, so the time that the agent is told to allow
    /// errs on the long side.
    fn evaluate(&mut self, speed: f64) -> Result<Score, TrainError> {
        let SessionSetup { worker, data, capacity, .. } = self.setup;
        let seconds = (data.test.samples() as f64 / speed) as u32;
        let is_long = worker.rank == 0 && seconds > 0;
        if is_long {
            self.channel.tell(&Request::Phase {
                name: Some("evaluation".into()),
                seconds: Some(seconds),
            })?;
        }
        let mine = partition_range(data.test.samples(), worker.rank, worker.ranks);
        micro_batches::test(&mut self.backend, self.collective, data, (mine, capacity), |_, _| {
            Ok(())
        })?;
        let score = Score::gather(self.backend.take_totals()?, data.goal, self.collective)?;
        if is_long {
            self.channel.tell(&Request::Phase { name: None, seconds: None })?;
        }
        Ok(score)
    }

    /// Logs the steps since the last report, if there are any.
    fn report(&mut self, evaluate: bool) -> Result<(), TrainError> {
        let (since, from) = self.reported;
        let Position { step, samples, .. } = self.position;
        if from.step == step {
            return Ok(());
        }
        let SessionSetup { config, data, store, .. } = self.setup;
        let totals = self.backend.take_totals()?;
        let train = Score::gather(totals, data.goal, self.collective)?;
        let speed = (samples - from.samples) as f64 / since.elapsed().as_secs_f64();
        let test = if evaluate { Some(self.evaluate(speed)?) } else { None };
        if !train.loss.is_finite() || test.is_some_and(|test| !test.loss.is_finite()) {
            self.collect_write(true)?;
            self.finite_weights()?;
            return Err(TrainError::Diverged { step, what: "the loss".into() });
        }
        if store.is_some() {
            let epoch = samples as f64 / data.train.samples() as f64;
            let mut values = Metrics::new();
            log(&mut values, "epoch", epoch as f32);
            train.log("", &mut values);
            log(
                &mut values,
                "images_per_s",
                if speed < 100.0 { speed } else { speed.round() } as f32,
            );
            if config.schedule != Schedule::default() {
                log(&mut values, "lr", self.lr as f32);
            }
            if let Some(scaler) = totals.scaler {
                log(&mut values, "loss_scale", scaler.scale);
                log(&mut values, "skipped_steps", scaler.skipped as f32);
            }
            if let Some(test) = test {
                test.log("test_", &mut values);
                let when = match config.train.length {
                    Length::Epochs(epochs) => format!("epoch {epoch}/{epochs}"),
                    Length::Steps(steps) => format!("step {step}/{steps}"),
                };
                println!("{when}: loss {:.4}, {}", train.loss, test.describe_test());
                self.keep_if_best(test.merit())?;
            }
            if self.setup.keep.best.as_ref().is_some_and(|rule| values.contains_key(&rule.name)) {
                self.scored_step = step;
            }
            self.channel.tell(&Request::Log { step, values })?;
        }
        self.reported = (Instant::now(), self.position);
        Ok(())
    }

    fn keep_if_best(&mut self, merit: f32) -> Result<(), TrainError> {
        if !self.best.as_ref().is_some_and(|best| best.is_beaten_by(merit)) {
            return Ok(());
        }
        let (weights, step) = (self.finite_weights()?, self.position.step);
        if let Some(best) = &mut self.best {
            best.start(weights, step, merit)?;
        }
        Ok(())
    }

    fn collect_best(&mut self, wait: bool) -> Result<(), TrainError> {
        if let Some(best) = &mut self.best {
            best.collect(wait)?;
        }
        Ok(())
    }

    fn finite_weights(&mut self) -> Result<Vec<f32>, TrainError> {
        let weights = self.backend.weights()?;
        require_finite(self.setup.spare_store.model, &weights, "", self.position.step)?;
        Ok(weights)
    }

    fn snapshot(&mut self) -> Result<Checkpoint, TrainError> {
        // A resume from a later step could never make the best weights again.
        self.collect_best(true)?;
        Ok(Checkpoint { position: self.position, state: self.backend.export()? })
    }

    fn save_in_background(&mut self) -> Result<(), TrainError> {
        let step = self.position.step;
        let Some(store) = self.setup.store else {
            return Ok(self.channel.tell(&saved(step, true, Ok(())))?);
        };
        let checkpoint = self.snapshot()?;
        let writer = thread::Builder::new()
            .name("checkpoint".into())
            .spawn_scoped(self.scope, move || store.save(&checkpoint));
        self.writing = Some((step, writer.or_failed("cannot start a thread")?));
        Ok(())
    }

    fn collect_write(&mut self, wait: bool) -> Result<(), TrainError> {
        let Some((step, writer)) = self.writing.take_if(|(_, writer)| wait || writer.is_finished())
        else {
            return Ok(());
        };
        let result = writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        match result {
            Err(error) if self.has_lost_the_directory() => Err(TrainError::Final(error)),
            _ => Ok(self.channel.tell(&saved(step, true, result))?),
        }
    }

    fn has_lost_the_directory(&self) -> bool {
        self.setup.store.is_some_and(|store| store.is_lost())
    }

    fn stop(mut self) -> Result<(), TrainError> {
        let result = match self.setup.store {
            Some(store) => store.save(&self.snapshot()?)?,
            None => Ok(()),
        };
        self.channel.ask(&saved(self.position.step, false, result))?;
        Ok(())
    }

    fn finish(mut self) -> Result<(), TrainError> {
        if let Some(store) = self.setup.store {
            let checkpoint = self.snapshot()?;
            self.insist(|| store.save(&checkpoint))?;
            let path = self.insist(|| {
                Ok(store.save_weights(&checkpoint.state.weights, checkpoint.position.step))
            })?;
            println!("the weights are in {}", path.display());
        }
        self.collective.close(self.channel)
    }

    /// Gives the user time to make room.
    fn insist<T>(&mut self, write: impl Fn() -> SaveResult<T>) -> Result<T, TrainError> {
        let start = Instant::now();
        let mut has_warned = false;
        loop {
            let error = match write()? {
                Ok(written) => return Ok(written),
                Err(error) if self.has_lost_the_directory() => {
                    return Err(TrainError::Final(error));
                }
                Err(error) => error,
            };
            if !has_warned {
                has_warned = true;
                eprintln!(
                    "warning: {}; trying again for {}",
                    error.text(),
                    brief(LAST_SAVE_TIMEOUT)
                );
            }
            let pause = (start.elapsed() / 4).max(Duration::from_secs(1));
            if start.elapsed() > LAST_SAVE_TIMEOUT || self.channel.is_closed_within(pause) {
                return Err(TrainError::Final(
                    error.help("the same command goes on from the last checkpoint"),
                ));
            }
        }
    }
}

fn saved(step: u64, background: bool, result: Result<()>) -> Request {
    Request::Saved { step, background, error: result.err().map(|error| error.text()) }
}
