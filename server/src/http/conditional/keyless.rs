//! Updates and deletes in a table without a key. The log cannot name such a row, so the table is synced,
//! and the change is one commit to the base table.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::UInt64Type;
use futures::TryStreamExt;
use memwal_query::{Cost, Scan};
use memwal_storage::TableName;
use memwal_table::snapshot::{At, Columns, TableReader};
use memwal_table::{
    Base, Error as TableError, RowAddress, conform, delete_addresses, update_addresses,
};
use roaring::RoaringTreemap;

use super::{Contention, Found, as_request};
use crate::http::App;
use crate::http::error::Result;

const ADDRESS: &str = "_rowaddr";

pub(super) async fn delete(app: &App, name: &TableName, filter: String) -> Result<u64> {
    let mut contention = Contention::default();
    loop {
        let (reader, read) = synced(app, name).await?;
        let scan = Scan::of(vec![ADDRESS.into()], Some(filter.clone()));
        let rows = app
            .queries
            .scan(reader.clone(), scan, At::Version(read.version()));
        let mut found = app
            .runner
            .run(Cost::Scan, async { Ok(rows.await?.batches) })
            .await?;
        let mut addresses = RoaringTreemap::new();
        while let Some(batch) = found.try_next().await? {
            addresses.extend(addresses_in(&batch));
        }
        match delete_addresses(reader.table(), &read, &addresses).await {
            Err(TableError::CommitLost | TableError::Resharded) => contention.check(0)?,
            outcome => return Ok(outcome?),
        }
    }
}

/// It rewrites the columns in `set`, in each fragment that has such a row.
pub(super) async fn update(
    app: &App,
    name: &TableName,
    set: Vec<(String, String)>,
    filter: Option<String>,
) -> Result<u64> {
    let names: Vec<_> = set.iter().map(|(column, _)| column.clone()).collect();
    let mut scan = Scan::of(vec![ADDRESS.into()], filter);
    scan.output.expressions = set;
    let mut contention = Contention::default();
    loop {
        let (reader, read) = synced(app, name).await?;
        let found = Found::new(app, name, scan.clone(), At::Version(read.version())).await?;
        if found.rows() == 0 {
            return Ok(0);
        }
        let addresses: Vec<_> = found
            .batches
            .iter()
            .flat_map(addresses_in)
            .map(RowAddress::from)
            .collect();
        let values = new_cells(app, &read, &names, &found).await?;
        match update_addresses(reader.table(), &read, &addresses, &values).await {
            Err(TableError::CommitLost | TableError::Resharded) => contention.check(0)?,
            outcome => return Ok(outcome.map(|()| addresses.len() as u64)?),
        }
    }
}

/// The computed values in the stored form of the columns `names`.
async fn new_cells(app: &App, base: &Base, names: &[String], found: &Found) -> Result<RecordBatch> {
    let convert = || {
        let computed: Vec<_> = (1..found.schema.fields().len()).collect();
        let batches = found.batches.iter().map(|batch| batch.project(&computed));
        let positions = names
            .iter()
            .map(|name| base.layout().columns().index_of(name));
        let columns = base
            .layout()
            .columns()
            .project(&positions.collect::<std::result::Result<Vec<_>, _>>()?)?;
        Ok::<_, TableError>((
            found.schema.project(&computed)?,
            batches.collect::<std::result::Result<_, _>>()?,
            columns,
        ))
    };
    let (schema, batches, columns) = convert()?;
    let request = as_request(schema.into(), batches).await?;
    let decoded = app
        .engine
        .writes()
        .creation()
        .preview(&request, &columns, &[])
        .await?;
    let stored = Columns::named(base, Some(names))?.stored;
    let cells = decoded.iter().map(|batch| conform(batch, &stored));
    let cells = cells.collect::<memwal_table::Result<Vec<_>>>()?;
    Ok(concat_batches(&stored, &cells).map_err(TableError::from)?)
}

async fn synced(app: &App, name: &TableName) -> Result<(Arc<TableReader>, Arc<Base>)> {
    app.engine.sync(name).await?;
    let reader = app.engine.reader(name, None).await?;
    let base = reader.table().refresh().await?;
    if base.layout().is_keyed() {
        return Err(TableError::Resharded.into());
    }
    Ok((reader, base))
}

fn addresses_in(found: &RecordBatch) -> impl Iterator<Item = u64> + '_ {
    found
        .column(0)
        .as_primitive::<UInt64Type>()
        .values()
        .iter()
        .copied()
}
