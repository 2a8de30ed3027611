//! Read-only SQL over all tables.

pub(crate) mod comparisons;
pub(crate) mod literals;
mod partitions;
mod provider;
mod resources;
pub(crate) mod spill_pool;
mod tables;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use datafusion::execution::SessionStateBuilder;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::optimizer::Analyzer;
use datafusion::prelude::{SQLOptions, SessionConfig, SessionContext};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use futures::{StreamExt, TryStreamExt, stream};
use memwal_table::snapshot::At;

use crate::error::invalid;
use crate::{Error, Result, Rows, json};
use comparisons::TypedComparisons;
use datafusion::config::Dialect;
use tables::Tables;

pub(crate) use provider::SnapshotTable;
pub(crate) use resources::{Resources, Strategy};
pub use tables::Catalog;
pub(crate) use tables::{Mention, Snapshots, TableSource};

const CATALOG: &str = "memwal";
const SCHEMA: &str = "public";
/// A chain of operators is as deep as it is long, and DataFusion recurses over it. Lists of
/// literals are flat, and may be as long as a request.
const MAX_TOKENS: usize = 4096;
/// The time that planning takes grows with the square of an expression's depth.
const MAX_DEPTH: usize = 256;
/// For the batches that the final merge of a sort holds of each partition. A worker's allowance covers it.
const MERGING_BYTES: usize = 64 << 20;

pub(crate) async fn run_here(
    catalog: Arc<dyn Catalog>,
    sql: String,
    at: At,
    resources: Resources,
) -> Result<Rows> {
    let names = table_names(&*catalog).await?;
    let source = Arc::new(Snapshots::new(catalog, at));
    run(source, &names, &sql, resources).await
}

/// Returns once there is a first batch. A query that runs out of memory before that is planned again.
pub(crate) async fn run(
    source: Arc<dyn TableSource>,
    names: &[String],
    sql: &str,
    resources: Resources,
) -> Result<Rows> {
    let attempt = async |strategy| {
        let pool = resources.pool(strategy);
        let (config, environment) = (
            resources.config(strategy),
            resources.environment(pool.clone())?,
        );
        let Rows { schema, batches } =
            start(source.clone(), names.to_vec(), sql, config, environment).await?;
        let mut batches = batches.fuse();
        let first = batches.try_next().await?;
        // Once rows are sent the query cannot be planned again, so a refused allocation would cut the
        // answer short.
        pool.allow_unspillable(resources.max_bytes + MERGING_BYTES);
        Ok(Rows::new(
            schema,
            stream::iter(first.map(Ok)).chain(batches),
        ))
    };
    match attempt(Strategy::Fast).await {
        Err(Error::OutOfMemory) => attempt(Strategy::Frugal).await,
        outcome => outcome,
    }
}

async fn start(
    source: Arc<dyn TableSource>,
    names: Vec<String>,
    sql: &str,
    config: SessionConfig,
    environment: Arc<RuntimeEnv>,
) -> Result<Rows> {
    let config = config
        .with_default_catalog_and_schema(CATALOG, SCHEMA)
        .with_information_schema(true);
    let mut rules = Analyzer::new().rules;
    rules.insert(0, Arc::new(TypedComparisons));
    let mut state = SessionStateBuilder::new()
        .with_config(config)
        .with_runtime_env(environment)
        .with_default_features()
        .with_analyzer_rules(rules)
        .build();
    json::register_for_sql(&mut state)?;
    let functions = state.table_functions().keys().cloned().collect();
    let context = SessionContext::new_with_state(state);
    let tables = Arc::new(Tables {
        source: source.clone(),
        names,
        functions,
        is_planned: false.into(),
    });
    if let Some(catalog) = context.catalog(CATALOG) {
        catalog.register_schema(SCHEMA, tables.clone())?;
    }
    let statement = parse(&context, sql)?;
    let plan = context.state().statement_to_plan(statement).await?;
    tables.is_planned.store(true, Relaxed);
    let read_only = SQLOptions::new()
        .with_allow_ddl(false)
        .with_allow_dml(false)
        .with_allow_statements(false);
    read_only.verify_plan(&plan).map_err(|_| not_a_query())?;

    let frame = context.execute_logical_plan(plan).await?;
    let batches = frame.execute_stream().await?;
    let schema = batches.schema();
    let batches = batches.map(move |batch| {
        // The snapshots keep their files for as long as the stream lives.
        let _ = &source;
        batch.map_err(Error::from)
    });
    Ok(Rows::new(schema, batches))
}

pub(crate) fn check_length(sql: &str, max_tokens: usize) -> Result<()> {
    let mut tokens = Tokenizer::new(&GenericDialect, sql)
        .tokenize()
        .map_err(|error| invalid(format!("invalid SQL: {error}")))?;
    tokens.retain(|token| !matches!(token, Token::Whitespace(_)));
    let is_flat = |token: &&Token| {
        matches!(
            token,
            Token::Comma | Token::Number(..) | Token::SingleQuotedString(_)
        )
    };
    let is_sign =
        |three: &&[Token]| matches!(three, [Token::Comma, Token::Minus, Token::Number(..)]);
    let signs = tokens.windows(3).filter(is_sign).count();
    if tokens.iter().filter(|token| !is_flat(token)).count() - signs > max_tokens {
        return Err(invalid(format!(
            "it may have at most {max_tokens} words and operators; use IN for many values"
        )));
    }
    Ok(())
}

fn parse(context: &SessionContext, sql: &str) -> Result<Statement> {
    check_length(sql, MAX_TOKENS)?;
    // The generic dialect would read `a->>'b' = 'c'` as `a->>('b' = 'c')`.
    let dialect = if json::has_operators(sql) {
        Dialect::PostgreSQL
    } else {
        Dialect::Generic
    };
    let mut statement = context.state().sql_to_statement(sql, &dialect)?;
    let query = query_in(&mut statement)?;
    if let ControlFlow::Break(too_deep) = ast::Visit::visit(query, &mut Depth(0)) {
        return Err(too_deep);
    }
    json::operators_to_calls(query);
    literals::cast_long_numbers(query);
    Ok(statement)
}

/// Other statements are refused before they are planned, since planning some looks at files.
fn query_in(statement: &mut Statement) -> Result<&mut ast::Statement> {
    use ast::Statement::*;
    match statement {
        Statement::Explain(explain) => query_in(&mut explain.statement),
        Statement::Statement(inner)
            if matches!(
                **inner,
                Query(_) | ExplainTable { .. } | ShowTables { .. } | ShowColumns { .. }
            ) =>
        {
            Ok(inner)
        }
        _ => Err(not_a_query()),
    }
}

struct Depth(usize);

impl ast::Visitor for Depth {
    type Break = Error;

    fn pre_visit_expr(&mut self, _: &ast::Expr) -> ControlFlow<Error> {
        self.0 += 1;
        match self.0 > MAX_DEPTH {
            true => ControlFlow::Break(invalid(format!(
                "an expression may chain at most {MAX_DEPTH} operators; use IN for many values"
            ))),
            false => ControlFlow::Continue(()),
        }
    }

    fn post_visit_expr(&mut self, _: &ast::Expr) -> ControlFlow<Error> {
        self.0 -= 1;
        ControlFlow::Continue(())
    }
}

fn not_a_query() -> Error {
    invalid("SQL is read-only: it takes one SELECT, EXPLAIN, DESCRIBE or SHOW TABLES")
}

pub(crate) async fn table_names(catalog: &dyn Catalog) -> Result<Vec<String>> {
    let names = catalog.names().await?;
    Ok(names.iter().map(ToString::to_string).collect())
}
