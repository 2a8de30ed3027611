//! Expressions over the columns that Lance's scanner gives in another form than memwal's readers see.
//! There is no I/O here.
//!
//! It gives Lance's JSON in a binary encoding, and a descriptor in the place of each blob.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{ColumnarValue, ScalarUDF, Signature, SimpleScalarUDF, Volatility};
use datafusion::prelude::{Expr, ident};
use lance_arrow::json::arrow_json_to_lance_json;
use memwal_schema::{children, contains, is_blob_bytes, is_lance_json};
use memwal_table::{blob, conform_array};

use crate::error::invalid;
use crate::{Error, Result};

pub(crate) fn differs(plain: &Field) -> bool {
    contains(plain, is_blob_bytes) || contains(plain, is_lance_json)
}

/// A column in any form as its plain type. An empty value stands in for each blob.
pub(crate) fn plain_column(plain: &Field) -> Expr {
    match differs(plain) {
        true => conformed(
            ident(plain.name()),
            arrow_json_to_lance_json(plain),
            plain.clone(),
        ),
        false => ident(plain.name()),
    }
}

pub(crate) fn conformed(value: Expr, from: Field, to: Field) -> Expr {
    let result = to.data_type().clone();
    // DataFusion takes functions with one name and signature for the same.
    let name = format!("as {result}");
    let conform = move |arguments: &[ColumnarValue]| {
        let cells = blob::emptied(&to, &arguments[0].to_array(1)?).map_err(Error::from)?;
        let values = conform_array(&from, &cells, &to).map_err(Error::from)?;
        Ok(ColumnarValue::Array(values))
    };
    let signature = Signature::any(1, Volatility::Immutable);
    let function = SimpleScalarUDF::new_with_signature(name, signature, result, Arc::new(conform));
    ScalarUDF::from(function).call(vec![value])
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
    filter.apply(|expr| match (expr, field_of(expr, plain)) {
        (Expr::IsNull(operand) | Expr::IsNotNull(operand), _)
            if field_of(operand, plain).is_some() =>
        {
            Ok(TreeNodeRecursion::Jump)
        }
        (_, Some(field)) if contains(field, is_blob_bytes) => Err(invalid(format!(
            "it can ask only whether the blob `{}` is null",
            field.name()
        ))
        .into()),
        (_, Some(_)) => Ok(TreeNodeRecursion::Jump),
        _ => Ok(TreeNodeRecursion::Continue),
    })?;
    Ok(())
}

fn column_of<'a>(expr: &Expr, columns: &'a Schema) -> Option<&'a Field> {
    columns.field_with_name(&expr.try_as_col()?.name).ok()
}

/// The column or the member of a struct that `expr` names.
fn field_of<'a>(expr: &Expr, columns: &'a Schema) -> Option<&'a Field> {
    let Expr::ScalarFunction(call) = expr else {
        return column_of(expr, columns);
    };
    let (parent, names) = call
        .args
        .split_first()
        .filter(|_| call.name() == "get_field")?;
    names
        .iter()
        .try_fold(field_of(parent, columns)?, |parent, name| {
            let name = name.as_literal()?.try_as_str()??;
            let member = children(parent).iter().find(|member| member.name() == name);
            member.map(AsRef::as_ref)
        })
}
