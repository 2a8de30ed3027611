//! The net changes between two versions of a table with stable row ids.
//!
//! A row that is in the same place in both versions has not changed. Of the others, the row id
//! tells an insert or a delete from a row that moved, and the version of its last update tells an
//! update from a compaction.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use futures::{StreamExt, TryStreamExt, stream};
use lance_core::{ROW_ADDR, ROW_ID, ROW_LAST_UPDATED_AT_VERSION};
use memwal_table::snapshot::{Columns, FETCH_ROWS, Location, Snapshot, TableReader};
use memwal_table::{Base, Error as TableError, RowAddress, live_rows};
use roaring::RoaringTreemap;
use serde::Deserialize;

use crate::error::invalid;
use crate::{Result, Rows};

const CHANGE_COLUMN: &str = "_change";

#[derive(Clone, Debug, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ChangesRequest {
    /// 0 stands for the empty table.
    pub from: u64,
    /// The latest version by default.
    pub to: Option<u64>,
    /// The order of the changes between two versions is fixed, so a reader can go on where it was.
    #[serde(default)]
    pub offset: u64,
    pub limit: Option<u64>,
}

pub struct Changes {
    pub to: u64,
    /// The number of changes between the two versions, whatever the offset and the limit.
    pub total: u64,
    /// Deletes, with the row as it was; then updates; then inserts.
    pub rows: Rows,
}

pub async fn changes(reader: &TableReader, request: ChangesRequest) -> Result<Changes> {
    let new = reader
        .version(request.to.unwrap_or(reader.refresh().await?.version()))
        .await?;
    if !new.has_stable_row_ids() {
        return Err(TableError::Conflict(
            "only a table with `stable_row_ids` has a change feed".into(),
        )
        .into());
    }
    if request.from > new.version() {
        return Err(invalid(format!(
            "`from` is after version {}",
            new.version()
        )));
    }
    let old = match request.from {
        0 => None,
        from => Some(reader.version(from).await?),
    };
    let [deletes, updates, inserts] = classify(old.as_deref(), &new).await?;
    let total = deletes.len() + updates.len() + inserts.len();

    let columns = Columns::all(&new)?;
    let mut fields = columns.plain.fields().to_vec();
    fields.insert(0, Field::new(CHANGE_COLUMN, DataType::Utf8, false).into());
    let schema = Arc::new(Schema::new(fields));
    let to = new.version();
    let (before, after) = (
        Arc::new(Snapshot::of_base(old.unwrap_or(new.clone()))),
        Arc::new(Snapshot::of_base(new)),
    );
    let kinds = [
        ("delete", before, deletes),
        ("update", after.clone(), updates),
        ("insert", after, inserts),
    ];

    let (mut to_skip, mut to_take, mut parts) = (
        request.offset,
        request.limit.unwrap_or(u64::MAX),
        Vec::new(),
    );
    for (kind, snapshot, addresses) in kinds {
        let skipped = to_skip.min(addresses.len());
        let taken = to_take.min(addresses.len() - skipped);
        (to_skip, to_take) = (to_skip - skipped, to_take - taken);
        let chosen = stream::iter(
            addresses
                .into_iter()
                .skip(skipped as usize)
                .take(taken as usize),
        );
        let (columns, schema) = (columns.clone(), schema.clone());
        parts.push(chosen.chunks(FETCH_ROWS).then(move |addresses| {
            fetch(
                kind,
                snapshot.clone(),
                columns.clone(),
                schema.clone(),
                addresses,
            )
        }));
    }
    Ok(Changes {
        to,
        total,
        rows: Rows {
            schema,
            batches: stream::iter(parts).flatten().boxed(),
        },
    })
}

async fn fetch(
    kind: &'static str,
    snapshot: Arc<Snapshot>,
    columns: Columns,
    schema: SchemaRef,
    addresses: Vec<u64>,
) -> Result<RecordBatch> {
    let locations: Vec<Location> = addresses
        .into_iter()
        .map(|address| RowAddress::from(address).into())
        .collect();
    let rows = snapshot.fetch(&columns, &locations).await?;
    let kinds: ArrayRef = Arc::new(StringArray::from(vec![kind; rows.num_rows()]));
    Ok(RecordBatch::try_new(
        schema,
        [&[kinds], rows.columns()].concat(),
    )?)
}

/// The addresses of the deleted rows in `old`, and of the updated and the inserted ones in `new`.
async fn classify(old: Option<&Base>, new: &Base) -> Result<[RoaringTreemap; 3]> {
    let (mut deletes, mut updates, mut inserts) = Default::default();
    let mut departed: HashMap<u64, RoaringTreemap> = HashMap::new();
    if let Some(old) = old {
        for_each_moved(old, Some(new), |_, id, updated_at| {
            departed.entry(updated_at).or_default().insert(id);
        })
        .await?;
    }
    let mut unmatched = departed
        .values()
        .fold(RoaringTreemap::new(), |all, ids| all | ids);
    for_each_moved(new, old, |address, id, updated_at| {
        let is_unchanged = departed
            .get(&updated_at)
            .is_some_and(|ids| ids.contains(id));
        match unmatched.remove(id) {
            true if is_unchanged => false,
            true => RoaringTreemap::insert(&mut updates, address),
            false => RoaringTreemap::insert(&mut inserts, address),
        };
    })
    .await?;
    if let Some(old) = old.filter(|_| !unmatched.is_empty()) {
        for_each_moved(old, Some(new), |address, id, _| {
            RoaringTreemap::extend(&mut deletes, unmatched.contains(id).then_some(address))
        })
        .await?;
    }
    Ok([deletes, updates, inserts])
}

/// Visits the address, id and last update of each row of `base` that is not in its place in `other`.
async fn for_each_moved(
    base: &Base,
    other: Option<&Base>,
    mut visit: impl FnMut(u64, u64, u64),
) -> Result<()> {
    for fragment in base.dataset().get_fragments() {
        let twin = other.and_then(|other| other.dataset().get_fragment(fragment.id()));
        let is_same = |twin: &lance::dataset::fragment::FileFragment| {
            twin.metadata().files == fragment.metadata().files
                && twin.metadata().overlays == fragment.metadata().overlays
        };
        let mut moved = live_rows(&fragment).await?;
        if let Some(twin) = twin.filter(is_same) {
            moved -= live_rows(&twin).await?;
        }
        if moved.is_empty() {
            continue;
        }
        let mut scanner = fragment.scan();
        let mut batches = scanner
            .project(&[ROW_ADDR, ROW_ID, ROW_LAST_UPDATED_AT_VERSION])?
            .try_into_stream()
            .await?;
        while let Some(batch) = batches.try_next().await? {
            let [addresses, ids, versions] = [ROW_ADDR, ROW_ID, ROW_LAST_UPDATED_AT_VERSION]
                .map(|name| batch[name].as_primitive::<UInt64Type>().values());
            for row in (0..batch.num_rows())
                .filter(|row| moved.contains(RowAddress::from(addresses[*row]).offset))
            {
                visit(addresses[row], ids[row], versions[row]);
            }
        }
    }
    Ok(())
}
