//! When to stop, given the time limit.

use std::time::{Duration, Instant};

use ddpl_shared::run_dir::events::RECENT_SAVES;

use super::timers::{
    ARRAY_SPACING, LONGEST_ARRAY_ROUND, LONGEST_POLL, LONGEST_WARNING, REQUEUE_MARGIN,
    SHORTEST_LEAD, SHORTEST_POLL, SLURM_CHECK_INTERVAL,
};
use crate::cluster::slurm::ArrayPlace;
use crate::cluster::slurm::controller::{BURST_OF_REQUEUES, TimeLimit};

pub struct StopTimer {
    chosen_lead: Option<Duration>,
    place_in_array: Option<ArrayPlace>,
    recent_saves: Vec<Duration>,
    /// When rank 0 last reported a step, and in which generation.
    last_step: Option<(Instant, u32)>,
    /// With any evaluation or other work that came before its report.
    longest_step: Duration,
    /// The whole limit, and when it ends.
    limit: Option<(Duration, Instant)>,
}

impl StopTimer {
    pub fn new(
        chosen_lead: Option<Duration>,
        place_in_array: Option<ArrayPlace>,
        recent_saves: &[Duration],
    ) -> Self {
        let (last_step, longest_step, limit) = Default::default();
        Self {
            chosen_lead,
            place_in_array,
            recent_saves: recent_saves.into(),
            last_step,
            longest_step,
            limit,
        }
    }

    pub fn set(&mut self, now: Instant, time: Option<TimeLimit>) {
        self.limit = time.map(|time| (time.whole, now + time.left));
    }

    pub fn note_save(&mut self, took: Duration) {
        self.recent_saves.push(took);
        self.recent_saves.drain(..self.recent_saves.len().saturating_sub(RECENT_SAVES));
    }

    pub fn note_step(&mut self, now: Instant, generation: u32) {
        let last = self.last_step.replace((now, generation));
        if let Some((then, _)) = last.filter(|(_, its_generation)| *its_generation == generation) {
            self.longest_step = self.longest_step.max(now.saturating_duration_since(then));
        }
    }

    pub fn limit(&self) -> Option<Duration> {
        self.limit.map(|(whole, _)| whole)
    }

    /// Returns whether `--lead` leaves no time to work in, and is ignored.
    pub fn is_lead_too_long(&self) -> bool {
        self.chosen_lead.zip(self.limit()).is_some_and(|(lead, whole)| lead >= whole)
    }

    pub fn slowest_save(&self) -> Option<Duration> {
        self.recent_saves.iter().copied().max()
    }

    fn measured_lead(&self) -> Duration {
        SHORTEST_LEAD.max(3 * self.slowest_save().unwrap_or_default()).max(2 * self.longest_step)
    }

    /// The lead under a limit that has room for it.
    pub fn wanted_lead(&self) -> Duration {
        self.chosen_lead.unwrap_or(self.measured_lead()) + self.spread()
    }

    pub fn lead(&self) -> Duration {
        let most = self.limit().map_or(Duration::MAX, |whole| whole / 4);
        let chosen = self.chosen_lead.filter(|_| !self.is_lead_too_long());
        chosen.unwrap_or(self.measured_lead().min(most)) + self.spread()
    }

    /// How long it takes all of an array's elements to have their turn with Slurm.
    fn array_round(&self) -> Duration {
        let count = self.place_in_array.map_or(0, |place| place.count);
        LONGEST_ARRAY_ROUND.min(ARRAY_SPACING * count.saturating_sub(BURST_OF_REQUEUES))
    }

    /// How much earlier than the first of its array the job stops. It leaves most of the run to work in.
    pub fn spread(&self) -> Duration {
        let Some(ArrayPlace { before, count }) = self.place_in_array else { return Duration::ZERO };
        let chosen = self.chosen_lead.filter(|_| !self.is_lead_too_long()).unwrap_or_default();
        let most = self.limit().map_or(Duration::MAX, |whole| (whole - chosen) / 4);
        self.array_round().min(most) * before / count.max(1)
    }

    pub fn is_within(&self, at: Instant, margin: Duration) -> bool {
        self.limit.is_some_and(|(_, end)| at + margin >= end)
    }

    fn before_end(&self, margin: Duration) -> Option<Instant> {
        self.limit.map(|(_, end)| end.checked_sub(margin).unwrap_or(end))
    }

    pub fn stop_at(&self) -> Option<Instant> {
        self.before_end(self.lead())
    }

    /// The last moment at which a requeue is still safe, whether or not the save has ended.
    pub fn requeue_deadline(&self) -> Option<Instant> {
        self.before_end((self.lead() / 3).min(REQUEUE_MARGIN))
    }

    /// Returns whether a TERM at this moment may be `--signal=TERM@N`. N itself is not known.
    pub fn is_near_end(&self, at: Instant) -> bool {
        self.limit().is_some_and(|whole| {
            let longest_warning =
                (whole / 4).clamp(SHORTEST_LEAD, LONGEST_WARNING).max(self.lead());
            self.is_within(at, longest_warning + SLURM_CHECK_INTERVAL)
        })
    }

    /// How often to ask whether the limit has changed.
    pub fn poll_interval(&self) -> Duration {
        let usual = self.limit().map_or(LONGEST_POLL, |whole| whole / 10);
        usual.clamp(SHORTEST_POLL, LONGEST_POLL).max(self.array_round())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lead_follows_the_slowest_save_and_the_limit() {
        let lead = |chosen: Option<u64>, save, limit| {
            let mut timer =
                StopTimer::new(chosen.map(Duration::from_secs), None, &[Duration::from_secs(save)]);
            let whole = Duration::from_secs(limit);
            timer.set(Instant::now(), Some(TimeLimit { whole, left: whole }));
            timer.lead().as_secs()
        };
        assert_eq!(lead(None, 1, 72_000), 120);
        assert_eq!(lead(None, 100, 72_000), 300);
        assert_eq!(lead(None, 100, 60), 15);
        assert_eq!(lead(Some(50), 0, 60), 50);
        assert_eq!(lead(Some(60), 0, 60), 15);
    }

    #[test]
    fn the_lead_shrinks_again_after_five_quick_saves() {
        let mut timer = StopTimer::new(None, None, &[Duration::from_secs(1700)]);
        let leads = [1; 5].map(|seconds| {
            timer.note_save(Duration::from_secs(seconds));
            timer.lead().as_secs()
        });
        assert_eq!(leads, [5100, 5100, 5100, 5100, 120]);
    }
}
