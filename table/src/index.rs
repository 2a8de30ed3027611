//! The indexes that the base table has, and how much of it each covers.

use std::collections::BTreeMap;

use lance_linalg::distance::DistanceType;
use lance_table::format::{Fragment, IndexMetadata};
use lance_table::system_index::is_system_index;
use memwal_schema::{INDEX_NAME_PREFIX, IndexDefinition, IndexKind, Metric};
use serde::Serialize;

use crate::Base;

/// An index of the base table. Lance stores it as segments that each cover some fragments.
#[derive(Debug)]
pub struct StoredIndex<'a> {
    pub name: &'a str,
    /// Oldest first.
    pub segments: Vec<&'a IndexMetadata>,
}

/// How much of the base table an index covers.
#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
pub struct IndexStatus {
    pub name: String,
    pub column: String,
    /// `None` for another program's index of a type that a definition cannot name.
    #[serde(rename = "type")]
    pub kind: Option<IndexKind>,
    pub indexed_rows: usize,
    pub unindexed_rows: usize,
    pub segments: usize,
}

pub fn distance_type(metric: Metric) -> DistanceType {
    match metric {
        Metric::L2 => DistanceType::L2,
        Metric::Cosine => DistanceType::Cosine,
        Metric::Dot => DistanceType::Dot,
    }
}

impl StoredIndex<'_> {
    pub fn is_ours(&self) -> bool {
        self.name.starts_with(INDEX_NAME_PREFIX)
    }

    pub fn kind(&self) -> Option<IndexKind> {
        let details = self.segments.first()?.index_details.as_ref()?;
        match details.type_url.rsplit('.').next()? {
            "BTreeIndexDetails" => Some(IndexKind::Btree),
            "BitmapIndexDetails" => Some(IndexKind::Bitmap),
            "InvertedIndexDetails" => Some(IndexKind::Fts),
            "VectorIndexDetails" => Some(IndexKind::Vector),
            _ => None,
        }
    }

    pub fn covers(&self, fragment: &Fragment) -> bool {
        self.segments
            .iter()
            .any(|segment| segment_covers(segment, fragment))
    }
}

/// For each of other programs' indexes among `segments`, one segment that covers nothing. It keeps the
/// index's name and parameters, from which Lance builds it anew when it is next caught up.
pub(crate) fn emptied(segments: &[IndexMetadata]) -> Vec<IndexMetadata> {
    let theirs = segments
        .iter()
        .filter(|segment| !segment.name.starts_with(INDEX_NAME_PREFIX));
    let newest: BTreeMap<_, _> = theirs.map(|segment| (&segment.name, segment)).collect();
    let empty = |segment: &IndexMetadata| IndexMetadata {
        fragment_bitmap: Some(Default::default()),
        ..segment.clone()
    };
    newest.into_values().map(empty).collect()
}

pub fn segment_covers(segment: &IndexMetadata, fragment: &Fragment) -> bool {
    segment
        .fragment_bitmap
        .as_ref()
        .is_none_or(|covered| covered.contains(fragment.id as u32))
}

impl Base {
    /// All indexes but Lance's internal ones, whoever created them.
    pub fn indexes(&self) -> Vec<StoredIndex<'_>> {
        let mut by_name: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        for segment in self.index_segments() {
            by_name.entry(&segment.name).or_default().push(segment);
        }
        by_name
            .into_iter()
            .map(|(name, segments)| StoredIndex { name, segments })
            .collect()
    }

    pub fn index_segments(&self) -> impl Iterator<Item = &IndexMetadata> {
        self.index_metadata()
            .iter()
            .filter(|segment| !is_system_index(segment))
    }

    pub(crate) fn indexed_column(&self, index: &StoredIndex<'_>) -> String {
        let path = index.segments.first().and_then(|segment| {
            self.dataset()
                .schema()
                .field_ancestry_by_id(*segment.fields.first()?)
        });
        let names: Vec<_> = path
            .iter()
            .flatten()
            .map(|field| field.name.as_str())
            .collect();
        names.join(".")
    }

    /// The segments of the column's index of this kind that cover any row. The others may have no files.
    pub fn live_segments(&self, column: &str, kind: IndexKind) -> Vec<&IndexMetadata> {
        let index = self
            .indexes()
            .into_iter()
            .find(|index| index.kind() == Some(kind) && self.indexed_column(index) == column);
        let mut segments = index.map(|index| index.segments).unwrap_or_default();
        segments.retain(|segment| self.rows_in(|fragment| segment_covers(segment, fragment)) > 0);
        segments
    }

    /// The declared indexes that the table lacks. Another program's index of the same type and column counts.
    pub fn missing_indexes(&self) -> Vec<&IndexDefinition> {
        let stored = self.indexes();
        let is_met = |wanted: &IndexDefinition, index: &StoredIndex<'_>| match index.is_ours() {
            true => index.name == wanted.name(),
            false => {
                index.kind() == Some(wanted.kind) && self.indexed_column(index) == wanted.column
            }
        };
        let declared = self.settings().indexes.iter();
        declared
            .filter(|wanted| !stored.iter().any(|index| is_met(wanted, index)))
            .collect()
    }

    pub fn index_status(&self) -> Vec<IndexStatus> {
        let status = |name, column, kind, indexed_rows, segments| IndexStatus {
            name,
            column,
            kind,
            indexed_rows,
            unindexed_rows: self.rows() - indexed_rows,
            segments,
        };
        let stored = self.indexes().into_iter().map(|index| {
            let indexed_rows = self.rows_in(|fragment| index.covers(fragment));
            status(
                index.name.into(),
                self.indexed_column(&index),
                index.kind(),
                indexed_rows,
                index.segments.len(),
            )
        });
        let missing = self.missing_indexes().into_iter();
        stored
            .chain(missing.map(|wanted| {
                status(
                    wanted.name(),
                    wanted.column.clone(),
                    Some(wanted.kind),
                    0,
                    0,
                )
            }))
            .collect()
    }
}
