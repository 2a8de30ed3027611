//! What Lance can tell about an index from its files.

use futures::future::BoxFuture;
use lance::index::{DatasetIndexExt, DatasetIndexInternalExt};
use lance_index::metrics::NoOpMetricsCollector;
use lance_linalg::distance::DistanceType;
use memwal_schema::IndexKind;

use crate::{Base, Result, distance_type, field_path};

#[derive(Debug)]
pub struct IndexDetails {
    pub name: String,
    /// Such as `BTree` or `IVF_PQ`.
    pub lance_type: String,
    /// The parameters that it was built with, as JSON.
    pub parameters: Option<String>,
}

impl Base {
    pub fn index_details(&self) -> BoxFuture<'_, Result<Vec<IndexDetails>>> {
        Box::pin(async {
            let described = self.dataset().describe_indices(None).await?;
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
    pub async fn default_metric(&self, column: &str) -> Result<DistanceType> {
        if let Some(index) = self.declared_index(column, IndexKind::Vector) {
            return Ok(distance_type(index.metric.unwrap_or_default()));
        }
        let segments = self.live_segments(column, IndexKind::Vector);
        let Some(segment) = segments.first() else {
            return Ok(DistanceType::L2);
        };
        let (dataset, path) = (self.dataset(), field_path(self, column));
        let index = dataset.open_vector_index(&path, &segment.uuid, &NoOpMetricsCollector);
        Ok(index.await?.metric_type())
    }

    /// Loads the index into the cache, as far as that has room.
    pub fn prewarm_index<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<()>> {
        Box::pin(async { Ok(self.dataset().prewarm_index(name).await?) })
    }
}
