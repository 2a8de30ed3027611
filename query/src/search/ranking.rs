//! Keeping the best hits, and joining two rankings. There is no I/O here.

use std::collections::HashMap;

use memwal_table::snapshot::Location;

/// The constant of reciprocal rank fusion. It keeps a first place from outweighing all else.
const FUSION_OFFSET: f32 = 60.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Hit {
    pub(super) location: Location,
    pub(super) measure: f32,
}

/// The `k` best of any number of hits, in memory for twice as many.
pub(super) struct Best {
    k: usize,
    /// 1 where less is better, and -1 where more is.
    sign: f32,
    hits: Vec<Hit>,
    /// The measure times the sign, beyond which a hit is known not to be among the best.
    cutoff: f32,
}

impl Best {
    pub(super) fn nearest(k: usize) -> Self {
        Self {
            k,
            sign: 1.0,
            hits: Vec::new(),
            cutoff: f32::INFINITY,
        }
    }

    pub(super) fn highest(k: usize) -> Self {
        Self {
            k,
            sign: -1.0,
            hits: Vec::new(),
            cutoff: f32::INFINITY,
        }
    }

    /// Whether a hit could still be among the best. One without a measure, such as the cosine to a zero vector, cannot.
    pub(super) fn may_take(&self, measure: f32) -> bool {
        self.sign * measure <= self.cutoff
    }

    pub(super) fn offer(&mut self, location: Location, measure: f32) {
        if self.may_take(measure) {
            self.hits.push(Hit { location, measure });
        }
        if self.hits.len() >= 2 * self.k.max(16) {
            self.trim();
            self.cutoff = self
                .hits
                .last()
                .map_or(self.cutoff, |worst| self.sign * worst.measure);
        }
    }

    pub(super) fn finish(mut self) -> Vec<Hit> {
        self.trim();
        self.hits
    }

    fn trim(&mut self) {
        let sign = self.sign;
        self.hits.sort_by(|one, other| {
            let by_measure = (sign * one.measure).total_cmp(&(sign * other.measure));
            by_measure.then(one.location.cmp(&other.location))
        });
        self.hits.truncate(self.k);
    }
}

pub(super) fn fuse(rankings: &[Vec<Hit>]) -> Vec<Hit> {
    let mut scores: HashMap<Location, f32> = HashMap::new();
    for ranking in rankings {
        for (index, hit) in ranking.iter().enumerate() {
            *scores.entry(hit.location).or_default() += 1.0 / (FUSION_OFFSET + (index + 1) as f32);
        }
    }
    let mut best = Best::highest(scores.len());
    for (location, score) in scores {
        best.offer(location, score);
    }
    best.finish()
}
