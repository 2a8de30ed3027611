//! Keeps counters and histograms apart by the table or the source that they are about, so that they can go
//! when that does. The Prometheus exporter itself can forget only series that are idle.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use metrics::{
    Counter, Gauge, Histogram, Key, KeyName, Label, Metadata, Recorder, SharedString, Unit,
};
use metrics_exporter_prometheus::PrometheusRecorder;
use parking_lot::Mutex;

/// A table has series a moment before it is in the catalog, so an absent one is not forgotten at once.
const KEEP_ABSENT: Duration = Duration::from_secs(600);

/// The label `table` or `source`. `None` is the process itself.
type Subject = Option<Label>;

pub(super) struct SubjectRecorder {
    new_recorder: fn() -> PrometheusRecorder,
    /// Each with the time at which it was last known to exist.
    subjects: Mutex<HashMap<Subject, (PrometheusRecorder, Instant)>>,
}

impl SubjectRecorder {
    /// `new_recorder` also describes the metrics.
    pub(super) fn new(new_recorder: fn() -> PrometheusRecorder) -> Self {
        let subjects = Mutex::default();
        Self {
            new_recorder,
            subjects,
        }
    }

    /// Forgets subjects that are long gone, and folds samples into their buckets.
    pub(super) fn upkeep(&self, exists: impl Fn(&Label) -> bool) {
        self.subjects.lock().retain(|subject, (recorder, seen)| {
            recorder.handle().run_upkeep();
            if subject.as_ref().is_none_or(&exists) {
                *seen = Instant::now();
            }
            seen.elapsed() < KEEP_ABSENT
        });
    }

    /// The text format wants all series of a metric together, under one header.
    pub(super) fn render(&self, exists: impl Fn(&Label) -> bool) -> String {
        let mut handles = Vec::new();
        for (subject, (recorder, _)) in self.subjects.lock().iter() {
            if subject.as_ref().is_none_or(&exists) {
                handles.push(recorder.handle());
            }
        }
        let mut by_header = BTreeMap::<String, String>::new();
        for handle in handles {
            for metric in handle.render().split_inclusive("\n\n") {
                let lines = metric.split_inclusive('\n').filter(|line| *line != "\n");
                let (header, series): (Vec<_>, _) = lines.partition(|line| line.starts_with('#'));
                by_header.entry(header.concat()).or_default().extend(series);
            }
        }
        by_header
            .into_iter()
            .map(|(header, series)| header + &series)
            .collect()
    }

    fn register<T>(&self, key: &Key, register: impl FnOnce(&PrometheusRecorder) -> T) -> T {
        let subject = key
            .labels()
            .find(|label| matches!(label.key(), "table" | "source"));
        let mut subjects = self.subjects.lock();
        let entry = subjects.entry(subject.cloned());
        let (recorder, seen) = entry.or_insert_with(|| ((self.new_recorder)(), Instant::now()));
        *seen = Instant::now();
        register(recorder)
    }
}

impl Recorder for SubjectRecorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, metadata: &Metadata<'_>) -> Counter {
        self.register(key, |recorder| recorder.register_counter(key, metadata))
    }

    fn register_gauge(&self, key: &Key, metadata: &Metadata<'_>) -> Gauge {
        self.register(key, |recorder| recorder.register_gauge(key, metadata))
    }

    fn register_histogram(&self, key: &Key, metadata: &Metadata<'_>) -> Histogram {
        self.register(key, |recorder| recorder.register_histogram(key, metadata))
    }
}
