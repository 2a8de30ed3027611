//! Changes a column's type, by widening it or by converting it to or from text.
//!
//! The caller must have merged all earlier writes, and must block new ones meanwhile.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use futures::TryStreamExt;
use futures::future::BoxFuture;
use lance::dataset::transaction::Operation;
use memwal_decode::Widening;
use memwal_schema::{
    FieldPath, IndexKind, as_declared, children, converted, decimal_digits, is_blob, is_inferred,
    parse_type, satisfies, shorten, type_name, validate, wider_column,
};

use super::alter::lance_schema;
use super::rename::{check_not_key, find_field};
use super::rewrite::rewrite;
use crate::commit::Precondition;
use crate::gc::sweeps::count_sweeps;
use crate::index::emptied;
use crate::lance_schema::{to_lance, without_ids};
use crate::snapshot::{Extent, RowStore};
use crate::{
    Base, Commit, CommitLock, Error, IndexStatus, Layout, MAX_COMMIT_ATTEMPTS, Result, Table,
    conform, deleted_rows, retry_on_conflict,
};

/// How far incoming rows may widen this column without a change of the definition.
pub fn allowed_widening(base: &Base, column: &Field) -> Widening {
    let (settings, name) = (base.settings(), column.name());
    if !settings.evolve || settings.key.contains(name) {
        return Widening::Never;
    }
    // Remembered deletes hold sequences, which compare only with those of their own kind.
    if settings.sequence.as_ref() == Some(name) {
        return match column.data_type().is_integer() {
            true => Widening::Width,
            false => Widening::Never,
        };
    }
    match is_inferred(column) && !is_indexed_vector(base, column) {
        true => Widening::Kind,
        false => Widening::Width,
    }
}

/// Such a column must not widen into a list, on which vector search does not work.
fn is_indexed_vector(base: &Base, column: &Field) -> bool {
    let is_its_index = |index: &IndexStatus| {
        index.kind.is_some_and(IndexKind::is_vector) && index.column == *column.name()
    };
    IndexKind::Vector.works_on(column) && base.indexes().status().iter().any(is_its_index)
}

/// Fails if the column of that name cannot become `wanted`.
pub(super) fn check_retyping(base: &Base, wanted: &Field) -> Result<()> {
    let (name, stored) = (wanted.name(), base.column(wanted.name())?);
    check_not_key(base, name)?;
    // Remembered deletes hold sequences as numbers of one kind, scale and unit.
    let (from, to) = (stored.data_type(), wanted.data_type());
    let scale = |data_type| decimal_digits(data_type).map(|(_, scale)| scale);
    let is_comparable = (from.is_integer() && to.is_integer())
        || (from.is_floating() && to.is_floating())
        || (matches!(to, DataType::Decimal128(..)) && scale(from) == scale(to));
    if base.settings().sequence.as_ref() == Some(name) && !is_comparable {
        return Err(Error::Conflict(format!(
            "column `{name}` is the sequence, and must keep its kind, scale and unit"
        )));
    }
    let columns =
        FieldPath(vec![name.clone()]).change(base.layout().columns(), |_| Some(wanted.clone()));
    Ok(validate(&columns, base.settings())?)
}

/// The column as it must be for the field at `dotted` to have the named type. `None` if it has that.
pub fn retyped_column(base: &Base, dotted: &str, type_text: &str) -> Result<Option<Field>> {
    let columns = base.layout().columns();
    let (path, stored) = find_field(base, dotted)?;
    let wanted = parse_type(stored.name(), type_text).map_err(Error::Invalid)?;
    if type_name(stored) == type_name(&wanted) {
        return Ok(None);
    }
    let involves_text = [stored, &wanted]
        .iter()
        .any(|field| field.data_type().is_string());
    let are_numbers = [stored, &wanted]
        .iter()
        .all(|field| field.data_type().is_numeric());
    let changed = match wider_column(stored, &wanted) {
        Some(wider) if satisfies(&wider, &wanted) => wider,
        _ if involves_text && !is_blob(stored) && !is_blob(&wanted) => converted(stored, wanted),
        _ if are_numbers => converted(stored, wanted),
        _ if satisfies(stored, &wanted) => return Ok(None),
        _ => {
            return Err(Error::Conflict(format!(
                "column `{dotted}` is {} and cannot become {}",
                type_name(stored),
                type_name(&wanted)
            )));
        }
    };
    let columns = as_declared(
        &path.change(columns, |_| Some(changed.clone())),
        path.column(),
    );
    let column = columns.field_with_name(path.column())?;
    check_retyping(base, column).map(|()| Some(column.clone()))
}

/// Gives the column of that name the types in `wanted` that are wider than its own.
pub async fn widen_column(table: &Table, wanted: &Field) -> Result<()> {
    rewrite_column(table, &|base| {
        let wider = wider_column(base.column(wanted.name())?, wanted);
        wider
            .map(|wider| check_retyping(base, &wider).map(|()| wider))
            .transpose()
    })
    .await
}

/// Fails if a stored value does not fit `wider`, the new form of its column. It writes nothing.
pub async fn check_values_fit(base: &Base, wider: &Field) -> Result<()> {
    let position = base.layout().columns().index_of(wider.name())?;
    let old = Arc::new(base.layout().nullable().project(&[position])?);
    let new: SchemaRef = Schema::new(vec![without_ids(wider).with_nullable(true)]).into();
    for fragment in base.dataset().get_fragments() {
        let dead = deleted_rows(&fragment).await?;
        let mut chunks =
            RowStore::File(fragment.into()).scan(old.clone(), Extent { rows: 0, dead });
        while let Some(chunk) = chunks.try_next().await? {
            conform(&chunk.batch, &new).map_err(|error| naming_column(error, wider))?;
        }
    }
    Ok(())
}

fn naming_column(error: Error, column: &Field) -> Error {
    let Error::Conflict(why) = error else {
        return error;
    };
    let (name, wanted) = (column.name(), shorten(&type_name(column)));
    Error::Conflict(format!("column `{name}` cannot become {wanted}: {why}"))
}

/// Widens or converts the field at `dotted`.
pub async fn retype_field(table: &Table, dotted: &str, type_text: &str) -> Result<()> {
    rewrite_column(table, &|base| retyped_column(base, dotted, type_text)).await
}

type Plan<'a> = &'a (dyn Fn(&Base) -> Result<Option<Field>> + Sync);

/// Rewrites the column that `plan` gives in that type. Its indexes lose their rows, and maintenance builds
/// them again.
fn rewrite_column<'a>(table: &'a Table, plan: Plan<'a>) -> BoxFuture<'a, Result<()>> {
    Box::pin(async move {
        let lock = CommitLock::acquire(table).await;
        retry_on_conflict(MAX_COMMIT_ATTEMPTS, || async {
            let base = table.refresh().await?;
            let Some(column) = plan(&base)? else {
                return Ok(Some(()));
            };
            let outcome = try_retyping(&lock, base, &column).await;
            let outcome = outcome.inspect_err(|_| table.flag_orphans());
            outcome
                .map(Some)
                .map_err(|error| naming_column(error, &column))
        })
        .await
    })
}

async fn try_retyping(lock: &CommitLock<'_>, mut base: Arc<Base>, wider: &Field) -> Result<()> {
    let table = lock.table();
    let columns = base.layout().columns();
    let position = columns.index_of(wider.name())?;
    let old = Arc::new(base.layout().nullable().project(&[position])?);
    let mut fields = columns.fields().to_vec();
    // Lance cannot turn a field into a list and keep its id, so such a column is replaced by a new one.
    let is_replaced = field_count(wider) != field_count(&fields[position]);
    let unnumbered: SchemaRef = Schema::new(vec![without_ids(wider).with_nullable(true)]).into();
    fields[position] = Arc::new(match is_replaced {
        true => without_ids(wider),
        false => wider.clone(),
    });
    let schema = lance_schema(&base, &Schema::new(fields))?;
    let layout = Layout::new(&schema, &base.settings().key)?;
    let new = Arc::new(layout.nullable().project(&[position])?);

    let (sweeps, mut fragments) = (count_sweeps(table).await?, Vec::new());
    for fragment in base.dataset().get_fragments() {
        let widen = |_, rows: RecordBatch| conform(&conform(&rows, &unnumbered)?, &new);
        fragments.push(rewrite(table, &fragment, &old, &new, widen).await?);
    }
    let ids = to_lance(&old)?.field_ids();
    let removed_indices: Vec<_> = base
        .indexes()
        .segments()
        .filter(|segment| segment.fields.iter().any(|id| ids.contains(id)))
        .cloned()
        .collect();
    let as_owner = |operation| Commit::from(operation).requiring(Precondition::OwnsShards);
    if !removed_indices.is_empty() {
        let version = base.version();
        let new_indices = match is_replaced {
            true => Vec::new(),
            false => emptied(&removed_indices),
        };
        let removal = as_owner(Operation::CreateIndex {
            new_indices,
            removed_indices,
        });
        base = lock.commit(&base, removal).await?;
        if base.version() != version + 1 {
            return Err(Error::CommitLost);
        }
    }
    let widening = as_owner(Operation::Merge {
        fragments,
        schema,
        preserves_nullability: true,
    });
    let commit = widening.requiring(Precondition::NoSweepSince(sweeps));
    lock.commit(&base, commit).await.map(drop)
}

/// How many Lance fields this one takes, itself included. A vector's items have no field of their own.
fn field_count(field: &Field) -> usize {
    match field.data_type() {
        DataType::FixedSizeList(..) => 1,
        _ => {
            1 + children(field)
                .iter()
                .map(|child| field_count(child))
                .sum::<usize>()
        }
    }
}
