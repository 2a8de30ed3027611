//! Expressions over the columns that Lance's scanner gives in another form than memwal's readers see.
//! There is no I/O here.
//!
//! It gives Lance's JSON in a binary encoding, and a descriptor in the place of each blob.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use datafusion::prelude::{Expr, ident};
use lance_arrow::json::arrow_json_to_lance_json;
use memwal_schema::{contains, is_blob_bytes, is_lance_json};
use memwal_table::conform_array;

use crate::error::invalid;
use crate::{Error, Result};

pub(crate) fn differs(plain: &Field) -> bool {
    is_blob_bytes(plain) || contains(plain, is_lance_json)
}

/// A column that is no blob, from Lance's scanner, in its plain form.
pub(crate) fn plain_column(plain: &Field) -> Expr {
    match contains(plain, is_lance_json) {
        true => conformed(
            ident(plain.name()),
            arrow_json_to_lance_json(plain),
            plain.clone(),
        ),
        false => ident(plain.name()),
    }
}

pub(crate) fn conformed(value: Expr, from: Field, to: Field) -> Expr {
    let (argument, result) = (from.data_type().clone(), to.data_type().clone());
    // DataFusion takes functions with one name and signature for the same.
    let name = format!("as {result}");
    let conform = move |arguments: &[ColumnarValue]| {
        let values = conform_array(&from, &arguments[0].to_array(1)?, &to).map_err(Error::from)?;
        Ok(ColumnarValue::Array(values))
    };
    create_udf(
        &name,
        vec![argument],
        result,
        Volatility::Immutable,
        Arc::new(conform),
    )
    .call(vec![value])
}

/// A filter that has passed [`check_blobs`], for Lance's scanner.
pub(crate) fn for_scanner(filter: Expr, plain: &Schema) -> Result<Expr> {
    let replace = |expr: Expr| match column_of(&expr, plain) {
        Some(column) => Ok(Transformed::yes(plain_column(column))),
        None => Ok(Transformed::no(expr)),
    };
    Ok(filter.transform_up(replace)?.data)
}

/// A filter is evaluated without loading blobs.
pub(crate) fn check_blobs(filter: &Expr, plain: &Schema) -> Result<()> {
    filter.apply(|expr| match (expr, column_of(expr, plain)) {
        (Expr::IsNull(operand) | Expr::IsNotNull(operand), _) if operand.try_as_col().is_some() => {
            Ok(TreeNodeRecursion::Jump)
        }
        (_, Some(column)) if is_blob_bytes(column) => Err(invalid(format!(
            "it can ask only whether the blob `{}` is null",
            column.name()
        ))
        .into()),
        _ => Ok(TreeNodeRecursion::Continue),
    })?;
    Ok(())
}

fn column_of<'a>(expr: &Expr, columns: &'a Schema) -> Option<&'a Field> {
    columns.field_with_name(&expr.try_as_col()?.name).ok()
}
