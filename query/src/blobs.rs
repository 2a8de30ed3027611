//! Reads of single blobs, by key or by row id, and the descriptors that Lance gives in their place.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, make_array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Field, Fields, Schema, UInt64Type};
use datafusion::prelude::{ident, lit};
use futures::StreamExt;
use lance::dataset::ProjectionRequest;
use lance_core::ROW_ID;
use memwal_schema::{FieldPath, is_binary, type_name};
use memwal_table::blob::Blob;
use memwal_table::snapshot::{At, Columns, FETCH_ROWS, Location, Snapshot, TableReader};
use memwal_table::{Base, dotted_name, field_path};

use crate::error::invalid;
use crate::lookup::fetch_all;
use crate::search::scope::locations;
use crate::{Error, Result, Rows, row_ids};

/// The value in a blob or binary column, or struct member, of the row with this key. `None` if there is no
/// row, or a null.
pub async fn blob(
    reader: &TableReader,
    key: &RecordBatch,
    column: &str,
    at: At,
) -> Result<Option<Blob>> {
    let (snapshot, locations) = reader.locate_at(key, at).await?;
    blob_at(&snapshot, &locations, column).await
}

/// Like [`blob`], for the row of `base` that has this id.
pub async fn blob_by_id(base: Arc<Base>, id: u64, column: &str) -> Result<Option<Blob>> {
    let locations = locate(&base, &[id]).await?;
    blob_at(&Snapshot::of_base(base), &locations, column).await
}

/// The values of the rows with these ids, in one column that is named by Lance's `path`.
pub async fn blobs_by_id(base: Arc<Base>, ids: Vec<u64>, path: String) -> Result<Rows> {
    let (member, field) = find_blob(&base, &dotted_name(&path)?)?;
    let schema = Arc::new(Schema::new(vec![Field::new(
        path,
        field.data_type().clone(),
        true,
    )]));
    let columns = Columns::named(&base, Some(&[member.column().into()]))?;
    let (locations, named) = (locate(&base, &ids).await?, schema.clone());
    let batches =
        fetch_all(Snapshot::of_base(base).into(), columns, locations).map(move |fetched| {
            let cells = cells_at(&fetched?.1, &member)?;
            Ok(RecordBatch::try_new(named.clone(), vec![cells])?)
        });
    Ok(Rows::new(schema, batches))
}

async fn blob_at(
    snapshot: &Snapshot,
    locations: &[Location],
    column: &str,
) -> Result<Option<Blob>> {
    let (path, _) = find_blob(&snapshot.base, column)?;
    let columns = Columns::named(&snapshot.base, Some(&[path.column().into()]))?;
    let cell = cells_at(&snapshot.fetch(&columns.stored, locations).await?, &path)?;
    match cell.len() {
        0 => Ok(None),
        _ => Ok(Blob::new(&snapshot.base, &cell, 0)?),
    }
}

fn find_blob<'a>(base: &'a Base, column: &str) -> Result<(FieldPath, &'a Field)> {
    let Some((path, field)) = FieldPath::find(base.layout().plain(), column) else {
        return Err(invalid(format!("there is no column `{column}`")));
    };
    if !is_binary(field) && !matches!(field.data_type(), DataType::FixedSizeBinary(_)) {
        return Err(invalid(format!(
            "column `{column}` is {}, not a blob or binary",
            type_name(field)
        )));
    }
    Ok((path, field))
}

/// The member at `path` of the batch's one column. It is null where a struct around it is.
fn cells_at(rows: &RecordBatch, path: &FieldPath) -> Result<ArrayRef> {
    let mut cells = rows.column(0).clone();
    for name in &path.0[1..] {
        let in_list = || {
            invalid(format!(
                "`{}` is within a list, so it is not one value",
                path.dotted()
            ))
        };
        let members = cells.as_struct_opt().ok_or_else(in_list)?;
        let member = &members[name.as_str()];
        let nulls = NullBuffer::union(members.nulls(), member.nulls());
        cells = make_array(member.to_data().into_builder().nulls(nulls).build()?);
    }
    Ok(cells)
}

async fn locate(base: &Arc<Base>, ids: &[u64]) -> Result<Vec<Location>> {
    if ids.len() > FETCH_ROWS {
        return Err(invalid(format!(
            "ask for at most {FETCH_ROWS} rows at a time"
        )));
    }
    let mut scanner = base.dataset().scan();
    let is_wanted = ident(ROW_ID).in_list(ids.iter().copied().map(lit).collect(), false);
    scanner
        .empty_project()?
        .with_row_id()
        .with_row_address()
        .filter_expr(is_wanted);
    let found = scanner.try_into_batch().await?;
    let found_ids = found[ROW_ID].as_primitive::<UInt64Type>().values();
    let by_id: HashMap<_, _> = found_ids.iter().zip(locations(&found)).collect();
    let missing = |id: &u64| invalid(format!("no row has the id {id}"));
    let location = |id| by_id.get(id).copied().ok_or_else(|| missing(id));
    let found: Vec<_> = ids.iter().map(location).collect::<Result<_>>()?;
    match Snapshot::of_base(base.clone())
        .expired_among(&found)
        .await?
        .min()
    {
        Some(position) => Err(missing(&ids[position as usize])),
        None => Ok(found),
    }
}

/// These columns as Lance's scanner gives them, with a descriptor for each blob.
pub(crate) async fn described_fields(base: &Base, names: &[String]) -> Result<Fields> {
    if names.is_empty() {
        return Ok(Fields::empty());
    }
    let paths: Vec<_> = names.iter().map(|name| field_path(base, name)).collect();
    let schema = base.dataset().scan().project(&paths)?.schema().await?;
    let named = schema.fields().iter().zip(names);
    Ok(named
        .map(|(field, name)| Field::clone(field).with_name(name))
        .collect())
}

/// One of the [`described_fields`], for rows of the base table.
pub(crate) async fn described_column(
    base: &Base,
    field: &Field,
    locations: &[Location],
) -> Result<ArrayRef> {
    if locations.is_empty() {
        return Ok(arrow::array::new_empty_array(field.data_type()));
    }
    let ids = row_ids::column(base, ROW_ID, locations).await?;
    let projection = ProjectionRequest::Schema(
        base.dataset()
            .schema()
            .project(&[field_path(base, field.name())])?
            .into(),
    );
    let rows = Box::pin(
        base.dataset()
            .take_rows(ids.as_primitive::<UInt64Type>().values(), projection),
    )
    .await?;
    rows.columns().first().cloned().ok_or(Error::Crashed)
}
