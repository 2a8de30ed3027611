//! Adds columns whose values SQL expressions compute from each row.

use std::sync::Arc;

use arrow::datatypes::{Field, FieldRef, Fields, Schema};
use futures::{FutureExt, StreamExt};
use memwal_query::{Error as QueryError, Expressions, Scan};
use memwal_storage::TableName;
use memwal_table::Error as TableError;
use memwal_table::ddl::{Computed, new_columns};
use memwal_table::snapshot::{At, Columns};

use super::App;
use super::error::{ApiError, Result};

/// `columns` has each one's name and expression. Without `are_nullable`, a column takes nulls only if its
/// expression can give one, and otherwise every later write must have it.
pub(super) async fn add_columns(
    app: &Arc<App>,
    name: &TableName,
    columns: Vec<(String, String)>,
    are_nullable: bool,
) -> Result<()> {
    if columns.is_empty() {
        return Err(ApiError::bad_request("name at least one column to add"));
    }
    // A mistake is found before writes are held up.
    let base = app.base(name).await?;
    let expressions = Expressions {
        condition: None,
        columns: columns.clone(),
    };
    new_columns(
        &base,
        app.queries
            .project(expressions, &Columns::all(&base)?.plain)
            .await?
            .schema(),
    )?;
    drop(base);

    // A scan that reads addresses gives the rows in storage order.
    let mut scan = Scan::of(vec!["_rowaddr".into()], None);
    scan.output.expressions = columns;
    let compute = |version| {
        let (app, name, scan) = (app.clone(), name.clone(), scan.clone());
        let computed = async move {
            let reader = app.engine.reader(&name, None).await?;
            let rows = app.queries.scan(reader, scan, At::Version(version)).await?;
            let new: Vec<_> = (1..rows.schema.fields().len()).collect();
            let declared = |field: &FieldRef| {
                Field::clone(field).with_nullable(are_nullable || field.is_nullable())
            };
            Ok(Computed {
                columns: Schema::new(
                    rows.schema.fields()[1..]
                        .iter()
                        .map(declared)
                        .collect::<Fields>(),
                )
                .into(),
                rows: rows
                    .batches
                    .map(move |batch| Ok(batch.map_err(of_table)?.project(&new)?))
                    .boxed(),
            })
        };
        computed.map(|outcome| outcome.map_err(of_table)).boxed()
    };
    app.engine
        .ddl()
        .add_computed_columns(name, &compute)
        .await?;
    Ok(())
}

fn of_table(error: QueryError) -> TableError {
    match error {
        QueryError::Table(error) => error,
        QueryError::Invalid(problem) => TableError::Invalid(problem),
        other => TableError::Conflict(other.to_string()),
    }
}
