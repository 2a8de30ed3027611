//! Reading some of a table's columns from a fragment whose schema may be older or newer than the table's.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use lance::dataset::fragment::{FileFragment, FragReadConfig};
use lance_core::datatypes::{Field as LanceField, LANCE_FIELD_ID_KEY, Schema as LanceSchema};

use super::file::{batch_rows_of, read_physical_rows, with_descriptors};
use crate::blob::as_locations;
use crate::conform::new_batch;
use crate::lance_schema::columns_of;
use crate::layout::TOMBSTONE;
use crate::{Result, conform};

/// Every row in order, deleted ones too. `wanted` is a part of [`crate::Layout::nullable`].
pub async fn scan_columns(
    fragment: &FileFragment,
    wanted: &SchemaRef,
) -> Result<BoxStream<'static, Result<RecordBatch>>> {
    let (present, wanted) = (present_columns(fragment, wanted), wanted.clone());
    if present.fields.is_empty() {
        let rows = fragment.physical_rows().await?;
        let step = batch_rows_of(fragment.metadata(), &wanted) as usize;
        let nulls = move |first: usize| only_nulls(&wanted, step.min(rows - first));
        return Ok(stream::iter((0..rows).step_by(step)).map(nulls).boxed());
    }
    let with_ids = Arc::new(columns_of(&present));
    let batches = read_physical_rows(fragment, &present).await?;
    let batches = batches.map(move |batch| conform(&conform(&batch?, &with_ids)?, &wanted));
    Ok(batches.boxed())
}

/// The rows at these ascending offsets, deleted or not.
pub(crate) fn take_columns<'a>(
    fragment: &'a FileFragment,
    wanted: &'a SchemaRef,
    offsets: &'a [u32],
) -> BoxFuture<'a, Result<RecordBatch>> {
    Box::pin(async move {
        let present = present_columns(fragment, wanted);
        if present.fields.is_empty() {
            return only_nulls(wanted, offsets.len());
        }
        let config = FragReadConfig::default().with_ignore_deletions(true);
        let reader = fragment.open(&with_descriptors(&present), config).await?;
        let batch = as_locations(
            fragment,
            &present,
            reader.take_as_batch(offsets, None).await?,
        )
        .await?;
        let with_ids = Arc::new(columns_of(&present));
        conform(&conform(&batch, &with_ids)?, wanted)
    })
}

fn present_columns(fragment: &FileFragment, wanted: &Schema) -> LanceSchema {
    let ids: HashSet<i32> = wanted
        .fields()
        .iter()
        .filter_map(|field| field.metadata().get(LANCE_FIELD_ID_KEY)?.parse().ok())
        .collect();
    let stored = fragment.schema();
    let mut fields = Vec::new();
    for field in &stored.fields {
        if ids.contains(&field.id) && field.name != TOMBSTONE {
            // In a file adopted from a generation, a delete has nulls even in non-nullable columns.
            fields.push(LanceField {
                nullable: true,
                ..field.clone()
            });
        }
    }
    let metadata = stored.metadata.clone();
    LanceSchema { fields, metadata }
}

fn only_nulls(wanted: &SchemaRef, rows: usize) -> Result<RecordBatch> {
    let no_columns = new_batch(Schema::empty().into(), Vec::new(), rows)?;
    conform(&no_columns, wanted)
}
