//! The columns by which Lance names a row's place: `_rowid`, `_rowaddr` and `_rowoffset`.
//!
//! Only a row of the base table has them, so a read that uses one is made on a version.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, UInt64Array};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use lance::dataset::rowids::{get_row_id_index, load_row_id_sequence};
use lance_core::{ROW_ADDR, ROW_ID, ROW_OFFSET};
use memwal_table::snapshot::{Columns, Level, Location};
use memwal_table::{Base, RowAddress, deleted_rows};

use crate::error::invalid;
use crate::{Error, Result};

pub(crate) const NAMES: [&str; 3] = [ROW_ID, ROW_ADDR, ROW_OFFSET];

/// Whether a name or an expression may use one of them.
pub(crate) fn are_named_in(text: &str) -> bool {
    let mut words = text.split(|next: char| !next.is_alphanumeric() && next != '_');
    words.any(|word| NAMES.contains(&word))
}

pub(crate) fn field(name: &str) -> Field {
    Field::new(name, DataType::UInt64, true)
}

/// The columns that `filter` may read.
pub(crate) fn filter_columns(base: &Base, filter: &str) -> Result<SchemaRef> {
    let plain = Columns::all(base)?.plain;
    if !are_named_in(filter) {
        return Ok(plain);
    }
    let ids = NAMES.map(|name| field(name).into());
    Ok(Schema::new(
        plain
            .fields()
            .iter()
            .cloned()
            .chain(ids)
            .collect::<Fields>(),
    )
    .into())
}

/// The column of this name, for the rows at `locations`.
pub(crate) async fn column(base: &Base, name: &str, locations: &[Location]) -> Result<ArrayRef> {
    let mut rows_by_fragment: HashMap<u64, Vec<usize>> = HashMap::new();
    for (row, Location(level, _)) in locations.iter().enumerate() {
        let Level::Fragment(id) = level else {
            return Err(invalid(format!("a row that is not merged has no `{name}`")));
        };
        rows_by_fragment.entry(*id).or_default().push(row);
    }
    let (dataset, mut values) = (base.dataset(), vec![None; locations.len()]);
    for (id, rows) in rows_by_fragment {
        let fragment = dataset.get_fragment(id as usize).ok_or(Error::Crashed)?;
        let value_at: Box<dyn Fn(u32) -> Option<u64> + Send> = match name {
            ROW_OFFSET => {
                let before = base.rows_in(|other| other.id < id) as u64;
                let deleted = deleted_rows(&fragment).await?;
                Box::new(move |offset| Some(before + u64::from(offset) - deleted.rank(offset)))
            }
            ROW_ID if base.has_stable_row_ids() => {
                let ids = load_row_id_sequence(dataset, fragment.metadata()).await?;
                Box::new(move |offset| ids.get(offset as usize))
            }
            _ => Box::new(move |offset| {
                Some(
                    RowAddress {
                        fragment: id,
                        offset,
                    }
                    .into(),
                )
            }),
        };
        for row in rows {
            values[row] = value_at(locations[row].1);
        }
    }
    Ok(Arc::new(UInt64Array::from(values)))
}

/// Where the rows with these `_rowid`s are. With stable ids, `None` for one that is gone.
pub(crate) async fn locate(base: &Base, ids: &[u64]) -> Result<Vec<Option<Location>>> {
    let (index, mut locations) = (get_row_id_index(base.dataset()).await?, Vec::new());
    for &id in ids {
        let address = match &index {
            Some(index) => index.get(id)?.map(u64::from),
            None => Some(id),
        };
        locations.push(address.map(|address| RowAddress::from(address).into()));
    }
    Ok(locations)
}
