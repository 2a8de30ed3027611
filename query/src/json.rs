//! JSON in SQL and in filters. There is no I/O here.
//!
//! The operators mean what they do in PostgreSQL: `->` gives JSON, and `->>` gives text.

use std::convert::Infallible;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::DFSchema;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result as SqlResult;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::expr_rewriter::FunctionRewrite;
use datafusion::logical_expr::{Expr, ExprSchemable, ScalarUDF};
use datafusion::prelude::try_cast;
use datafusion::sql::sqlparser::ast::{self, BinaryOperator, VisitMut};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use datafusion_functions_json::udfs;
use lance_arrow::json::json_field;
use lance_datafusion::exec::{LanceExecutionOptions, get_session_context};

use crate::{Result, stored_form};

/// Lance's functions for JSON. They take its binary encoding.
const LANCE_FUNCTIONS: [&str; 10] = [
    "json_array_contains",
    "json_array_length",
    "json_exists",
    "json_extract",
    "json_extract_with_type",
    "json_get",
    "json_get_bool",
    "json_get_float",
    "json_get_int",
    "json_get_string",
];

/// The functions whose names Lance does not use.
fn shared_functions() -> [Arc<ScalarUDF>; 7] {
    [
        udfs::json_as_text_udf(),
        udfs::json_contains_udf(),
        udfs::json_get_array_udf(),
        udfs::json_get_json_udf(),
        udfs::json_get_str_udf(),
        udfs::json_length_udf(),
        udfs::json_object_keys_udf(),
    ]
}

pub(crate) fn register_for_sql(state: &mut SessionState) -> Result<()> {
    let typed = [
        udfs::json_get_bool_udf(),
        udfs::json_get_float_udf(),
        udfs::json_get_int_udf(),
    ];
    // The library's own `json_get` gives a union, which JSON and CSV cannot carry.
    let get = ScalarUDF::clone(&udfs::json_get_json_udf()).with_aliases(["json_get"]);
    for function in shared_functions()
        .into_iter()
        .chain(typed)
        .chain([get.into()])
    {
        state.register_udf(function)?;
    }
    state.register_function_rewrite(Arc::new(NumbersFromText))?;
    Ok(())
}

/// The library's functions for numbers give null for a negative one.
#[derive(Debug)]
struct NumbersFromText;

impl FunctionRewrite for NumbersFromText {
    fn name(&self) -> &str {
        "json_numbers_from_text"
    }

    fn rewrite(&self, expr: Expr, _: &DFSchema, _: &ConfigOptions) -> SqlResult<Transformed<Expr>> {
        let (arguments, number) = match &expr {
            Expr::ScalarFunction(call) if call.name() == "json_get_int" => {
                (&call.args, DataType::Int64)
            }
            Expr::ScalarFunction(call) if call.name() == "json_get_float" => {
                (&call.args, DataType::Float64)
            }
            _ => return Ok(Transformed::no(expr)),
        };
        let text = udfs::json_as_text_udf().call(arguments.clone());
        Ok(Transformed::yes(try_cast(text, number)))
    }
}

pub(crate) fn has_operators(sql: &str) -> bool {
    let tokens = Tokenizer::new(&GenericDialect, sql).tokenize();
    tokens.is_ok_and(|tokens| tokens.iter().any(is_operator))
}

pub(crate) fn is_operator(token: &Token) -> bool {
    matches!(token, Token::Arrow | Token::LongArrow)
}

pub(crate) fn operators_to_calls(syntax: &mut impl VisitMut) {
    let ControlFlow::Continue(()) = ast::visit_expressions_mut(syntax, |expr| {
        if let ast::Expr::BinaryOp { left, op, right } = expr {
            match op {
                BinaryOperator::Arrow => *expr = call("json_get_json", [left, right]),
                BinaryOperator::LongArrow => *expr = call("json_as_text", [left, right]),
                _ => {}
            }
        }
        ControlFlow::<Infallible>::Continue(())
    });
}

fn call(name: &str, arguments: [&ast::Expr; 2]) -> ast::Expr {
    let unnamed = |argument: &ast::Expr| ast::FunctionArg::Unnamed(argument.clone().into());
    ast::Expr::Function(ast::Function {
        name: ast::Ident::new(name).into(),
        args: ast::FunctionArguments::List(ast::FunctionArgumentList {
            args: arguments.map(unnamed).into(),
            duplicate_treatment: None,
            clauses: Vec::new(),
        }),
        uses_odbc_syntax: false,
        parameters: ast::FunctionArguments::None,
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

/// Lance's planner finds its functions in one shared session.
pub(crate) fn register_for_lance() {
    let session = get_session_context(&LanceExecutionOptions::default());
    for function in shared_functions() {
        session.register_udf(ScalarUDF::clone(&function));
    }
}

/// Lets Lance's functions take JSON as text, which is how memwal's readers have it.
pub(crate) fn encode_for_lance_functions(filter: Expr, schema: &DFSchema) -> Result<Expr> {
    let encode = |mut expr: Expr| {
        if let Expr::ScalarFunction(call) = &mut expr
            && LANCE_FUNCTIONS.contains(&call.name())
            && let Some(document) = call.args.first_mut()
            && document.get_type(schema)? == DataType::Utf8
        {
            let text = Field::new("json", DataType::Utf8, true);
            *document = stored_form::conformed(document.clone(), text, json_field("json", true));
        }
        Ok(Transformed::yes(expr))
    };
    Ok(filter.transform_up(encode)?.data)
}
