//! What Lance can tell about an index from its files.

use futures::future::BoxFuture;
use lance::index::{DatasetIndexExt, DatasetIndexInternalExt};
use lance_index::metrics::NoOpMetricsCollector;
use lance_linalg::distance::DistanceType;
use memwal_schema::IndexKind;

use crate::{Indexes, Result, distance_type, field_path};

#[derive(Debug)]
pub struct IndexDetails {
    pub name: String,
    /// Such as `BTree` or `IVF_PQ`.
    pub lance_type: String,
    /// The parameters that it was built with, as JSON.
    pub parameters: Option<String>,
}

impl<'a> Indexes<'a> {
    pub fn details(self) -> BoxFuture<'a, Result<Vec<IndexDetails>>> {
        Box::pin(async move {
            let described = self.0.dataset().describe_indices(None).await?;
            let details = described.iter().map(|index| IndexDetails {
                name: index.name().into(),
                lance_type: index.index_type().into(),
                parameters: index.details().ok(),
            });
            Ok(details.collect())
        })
    }

    /// The distance of the column's vector index, or else `l2`. The definition decides even while its index
    /// is not trained yet.
    pub async fn default_metric(self, column: &str) -> Result<DistanceType> {
        if let Some(index) = self.declared_on(column, IndexKind::Vector) {
            return Ok(distance_type(index.metric.unwrap_or_default()));
        }
        Ok(self
            .trained_metric(column)
            .await?
            .unwrap_or(DistanceType::L2))
    }

    /// The distance of the column's vector index, if that covers any row.
    pub async fn trained_metric(self, column: &str) -> Result<Option<DistanceType>> {
        let segments = self.live_segments(column, IndexKind::Vector);
        let Some(segment) = segments.first() else {
            return Ok(None);
        };
        let (dataset, path) = (self.0.dataset(), field_path(self.0, column));
        let index = dataset.open_vector_index(&path, &segment.uuid, &NoOpMetricsCollector);
        Ok(Some(index.await?.metric_type()))
    }

    /// Loads the index into the cache, as far as that has room.
    pub fn prewarm(self, name: &'a str) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move { Ok(self.0.dataset().prewarm_index(name).await?) })
    }
}
