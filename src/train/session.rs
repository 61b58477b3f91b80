//! The training loop: steps, reports and saves, on any backend and collective.

use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use serde_json::json;

use super::backend::{Backend, Batch, Totals, Training};
use super::checkpoint::{Checkpoint, Position};
use super::collective::Collective;
use super::config::{Config, Length};
use super::data::Dataset;
use super::data::order::Order;
use super::precision::Scaler;
use super::random::{Purpose, Random};
use super::store::Store;
use super::{Halt, Place};
use crate::channel::{Client, Metrics, Reply, Request};
use crate::duration::brief;
use crate::error::{Context, Error, Result};
use crate::share::share;

/// How long the last save is tried again. Nothing else holds the run's result.
const LAST_SAVE_PATIENCE: Duration = Duration::from_secs(10 * 60);

/// What stays the same throughout a run.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub config: &'a Config,
    pub place: &'a Place,
    pub data: &'a Dataset,

    /// Only rank 0 has one.
    pub store: Option<Store<'a>>,
    /// The most samples that the backend takes at once.
    pub capacity: usize,
    pub last_step: u64,
}

pub struct Session<'scope, 'a, B: Backend> {
    setting: Setting<'a>,
    backend: B,
    collective: &'a mut dyn Collective<Gradients = B::Gradients>,
    channel: &'a mut Client,
    order: Order,
    position: Position,
    /// When the steps since the last report began, and from where.
    reported: (Instant, Position),
    scope: &'scope Scope<'scope, 'a>,
    /// The step of the periodic checkpoint that is being written.
    writing: Option<(u64, ScopedJoinHandle<'scope, Result<()>>)>,
}

/// Means over all ranks.
struct Score {
    loss: f32,
    accuracy: f32,
    scaler: Option<Scaler>,
}

impl<'a, B: Backend> Session<'_, 'a, B> {
    pub fn run(
        setting: Setting<'a>,
        backend: B,
        collective: &'a mut dyn Collective<Gradients = B::Gradients>,
        channel: &'a mut Client,
        order: Order,
        position: Position,
    ) -> Result<(), Halt> {
        channel.tell(&Request::Begin { step: position.step, total: Some(setting.last_step) })?;
        thread::scope(|scope| {
            let reported = (Instant::now(), position);
            Session {
                setting,
                backend,
                collective,
                channel,
                order,
                position,
                reported,
                scope,
                writing: None,
            }
            .train()
        })
    }

    fn train(mut self) -> Result<(), Halt> {
        loop {
            self.step()?;
            let step = self.position.step;
            let is_last = step == self.setting.last_step;
            let evaluate = is_last || self.order.position(self.position.samples).1 == 0;
            if evaluate || step.is_multiple_of(self.setting.config.train.log_every) {
                self.report(evaluate)?;
            }
            self.collect_write(is_last)?;
            let reply = self.channel.ask(&Request::Step { step })?;
            match reply {
                _ if is_last => return self.finish(),
                Reply::Save | Reply::Stop => {
                    // Also makes sure that the loss is still finite.
                    self.report(false)?;
                    if reply == Reply::Stop {
                        return self.stop();
                    }
                    self.save_in_background()?;
                }
                _ => {}
            }
        }
    }

    fn step(&mut self) -> Result<(), Halt> {
        let Setting { config, place, data, .. } = self.setting;
        let (epoch, _) = self.order.position(self.position.samples);
        let batch = self.order.batch(self.position.samples);
        self.position.samples += batch.len() as u64;
        self.position.step += 1;
        let batch = Batch {
            split: &data.train,
            samples: &batch[share(batch.len(), place.rank, place.ranks)],
            training: Some(Training {
                step: self.position.step,
                dropout: Random::new(config.seed, Purpose::Dropout).fork(epoch),
                loss_weight: 1.0 / batch.len() as f32,
            }),
        };
        self.backend.run(&batch, self.collective)
    }

    fn score(&mut self) -> Result<Score, Halt> {
        let Totals { loss, correct, samples, scaler } = self.backend.take_totals()?;
        let mut sums = [loss as f32, correct as f32, samples as f32];
        self.collective.sum(&mut sums)?;
        Ok(Score { loss: sums[0] / sums[2], accuracy: sums[1] / sums[2], scaler })
    }

    /// `speed` is that of training, which is slower.
    fn evaluate(&mut self, speed: f64) -> Result<Score, Halt> {
        let Setting { place, data, .. } = self.setting;
        let seconds = (data.test.labels.len() as f64 / speed) as u32;
        if place.rank > 0 || seconds == 0 {
            return self.score_test_set();
        }
        self.channel
            .tell(&Request::Phase { name: Some("evaluation".into()), seconds: Some(seconds) })?;
        let score = self.score_test_set()?;
        self.channel.tell(&Request::Phase { name: None, seconds: None })?;
        Ok(score)
    }

    fn score_test_set(&mut self) -> Result<Score, Halt> {
        let Setting { place, data, capacity, .. } = self.setting;
        let mine: Vec<_> = share(data.test.labels.len(), place.rank, place.ranks)
            .map(|sample| sample as u32)
            .collect();
        for samples in mine.chunks(capacity) {
            self.backend
                .run(&Batch { split: &data.test, samples, training: None }, self.collective)?;
        }
        self.score()
    }

    /// Logs the steps since the last report, if there are any.
    fn report(&mut self, evaluate: bool) -> Result<(), Halt> {
        let ((since, from), Position { step, samples, .. }) = (self.reported, self.position);
        if from.step == step {
            return Ok(());
        }
        let train = self.score()?;
        let speed = (samples - from.samples) as f64 / since.elapsed().as_secs_f64();
        let test = if evaluate { Some(self.evaluate(speed)?) } else { None };
        if !train.loss.is_finite() || test.as_ref().is_some_and(|test| !test.loss.is_finite()) {
            return Err(self.diverged("the loss is"));
        }
        self.reported = (Instant::now(), self.position);
        if self.setting.place.rank > 0 {
            return Ok(());
        }
        let epoch = samples as f64 / self.setting.data.train.labels.len() as f64;
        let mut values = Metrics::new();
        let mut add = |key: &str, value: f32| {
            values.insert(key.into(), json!(value.to_string().parse::<f64>().ok()))
        };
        add("epoch", epoch as f32);
        add("loss", train.loss);
        add("accuracy", train.accuracy);
        add("images_per_s", speed.round() as f32);
        if let Some(scaler) = train.scaler {
            add("loss_scale", scaler.scale);
            add("skipped_steps", scaler.skipped as f32);
        }
        if let Some(test) = test {
            add("test_loss", test.loss);
            add("test_accuracy", test.accuracy);
            let when = match self.setting.config.train.length {
                Length::Epochs(epochs) => format!("epoch {epoch}/{epochs}"),
                Length::Steps(steps) => format!("step {step}/{steps}"),
            };
            println!(
                "{when}: loss {:.4}, test loss {:.4}, test accuracy {:.2}%",
                train.loss,
                test.loss,
                100.0 * test.accuracy
            );
        }
        Ok(self.channel.tell(&Request::Log { step, values })?)
    }

    fn diverged(&self, what: &str) -> Halt {
        Halt::Final(Error::failed(format_args!("{what} no longer finite at step {}", self.position.step))
            .note("nothing from after that was saved: any checkpoint is from before it")
            .help("lower `optimizer.lr`; to go on from a checkpoint, add --allow-changes and this --run-dir"))
    }

    fn snapshot(&mut self) -> Result<Checkpoint, Halt> {
        let state = self.backend.export()?;
        if !state.moments.iter().flatten().chain(&state.weights).all(|value| value.is_finite()) {
            return Err(self.diverged("the weights are"));
        }
        Ok(Checkpoint { position: self.position, state })
    }

    fn save_in_background(&mut self) -> Result<(), Halt> {
        let step = self.position.step;
        let Some(store) = self.setting.store else {
            return Ok(self.channel.tell(&saved(step, true, Ok(())))?);
        };
        let checkpoint = self.snapshot()?;
        let writer = thread::Builder::new()
            .name("checkpoint".into())
            .spawn_scoped(self.scope, move || store.save(&checkpoint));
        self.writing = Some((step, writer.or_failed("cannot start a thread")?));
        Ok(())
    }

    fn collect_write(&mut self, wait: bool) -> Result<(), Halt> {
        let Some((step, writer)) = self.writing.take_if(|(_, writer)| wait || writer.is_finished())
        else {
            return Ok(());
        };
        let result = writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        match result {
            Err(error) if self.has_lost_the_directory() => Err(Halt::Final(error)),
            _ => Ok(self.channel.tell(&saved(step, true, result))?),
        }
    }

    fn has_lost_the_directory(&self) -> bool {
        self.setting.store.is_some_and(|store| store.is_lost())
    }

    fn stop(mut self) -> Result<(), Halt> {
        let result = match self.setting.store {
            Some(store) => store.save(&self.snapshot()?),
            None => Ok(()),
        };
        self.channel.ask(&saved(self.position.step, false, result))?;
        Ok(())
    }

    fn finish(mut self) -> Result<(), Halt> {
        if let Some(store) = self.setting.store {
            let checkpoint = self.snapshot()?;
            self.insist(|| store.save(&checkpoint))?;
            let path = self.insist(|| store.save_weights(&checkpoint.state.weights))?;
            println!("the weights are in {}", path.display());
        }
        self.collective.close(self.channel)
    }

    /// Gives the user time to make room.
    fn insist<T>(&mut self, write: impl Fn() -> Result<T>) -> Result<T, Halt> {
        let (start, mut has_warned) = (Instant::now(), false);
        loop {
            let error = match write() {
                Ok(written) => return Ok(written),
                Err(error) if self.has_lost_the_directory() => return Err(Halt::Final(error)),
                Err(error) => error,
            };
            if !std::mem::replace(&mut has_warned, true) {
                eprintln!(
                    "warning: {}; trying again for {}",
                    error.text,
                    brief(LAST_SAVE_PATIENCE)
                );
            }
            let pause = (start.elapsed() / 4).max(Duration::from_secs(1));
            if start.elapsed() > LAST_SAVE_PATIENCE || self.channel.is_closed_within(pause) {
                return Err(Halt::Final(
                    error.help("the same command goes on from the last checkpoint"),
                ));
            }
        }
    }
}

fn saved(step: u64, background: bool, result: Result<()>) -> Request {
    Request::Saved { step, background, error: result.err().map(|error| error.text) }
}
