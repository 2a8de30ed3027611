//! What can befall a call to storage.

use std::time::Duration;

use rand::Rng;
use rand::seq::IndexedRandom;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Call {
    Get,
    List,
    /// Also a copy.
    Put,
    Delete,
    Sync,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    Fail(Moment),
    Crash(Moment),
    /// Every process dies, and the disk forgets what was not synced.
    PowerLoss(Moment),
    /// The whole process stands still until it is woken.
    Pause(Moment),
    /// It reports failure, and takes effect this much later.
    LandLate(Duration),
    /// Later calls overtake it.
    Slow(Duration),
    Panic,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Moment {
    Before,
    /// The change is visible, but on a disk it is not durable yet.
    Unsynced,
    After,
}

/// How often each fault strikes. A run leaves some out, so that the rest can work deeper.
#[derive(Debug, Default)]
pub(crate) struct Odds {
    /// Also for a call between nodes, and for its answer.
    pub(crate) fail: f64,
    slow: f64,
    crash: f64,
    power_loss: f64,
    pause: f64,
}

impl Odds {
    pub(crate) fn draw(random: &mut impl Rng) -> Self {
        let mut up_to = |most: f64| {
            if random.random_bool(0.7) {
                random.random_range(0.0..most)
            } else {
                0.0
            }
        };
        Self {
            fail: up_to(0.02),
            slow: up_to(0.02),
            crash: up_to(0.001),
            power_loss: up_to(0.002),
            pause: up_to(0.003),
        }
    }

    /// Only a bucket lets a failed write land later. `may_stop` allows the faults that stop a process.
    pub(crate) fn strike(
        &self,
        random: &mut impl Rng,
        call: Call,
        is_bucket: bool,
        may_stop: bool,
    ) -> Option<Fault> {
        let moment = *[Moment::Before, Moment::Unsynced, Moment::After].choose(random)?;
        let wait = Duration::from_millis(random.random_range(20..3000));
        let failure = match (call, moment) {
            (Call::Put, Moment::Unsynced) if is_bucket => Fault::LandLate(wait),
            _ => Fault::Fail(moment),
        };
        let (weight, stopping) = (
            if call == Call::Put { 6.0 } else { 1.0 },
            f64::from(u8::from(may_stop)),
        );
        let candidates = [
            (failure, self.fail),
            (Fault::Slow(wait), self.slow),
            (Fault::Crash(moment), self.crash * stopping),
            (Fault::PowerLoss(moment), self.power_loss * stopping),
            (Fault::Pause(moment), self.pause * stopping),
        ];
        candidates
            .into_iter()
            .find_map(|(fault, odds)| random.random_bool(odds * weight).then_some(fault))
    }
}
