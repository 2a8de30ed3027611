//! Read-only SQL over all tables.

mod provider;

use std::ops::ControlFlow;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{SchemaProvider, TableProvider};
use datafusion::logical_expr::TableType;
use datafusion::prelude::{SQLOptions, SessionConfig, SessionContext};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use futures::StreamExt;
use memwal_table::TableName;
use parking_lot::Mutex;

use crate::error::invalid;
use crate::{At, Error, Result, Rows, Runner, TableReader};
pub(crate) use provider::SnapshotTable;

const CATALOG: &str = "memwal";
const SCHEMA: &str = "public";
/// A chain of operators is as deep as it is long, and DataFusion recurses over it. Lists of
/// literals are flat, and may be as long as a request.
const MAX_TOKENS: usize = 4096;
/// Planning cannot be interrupted, and its time grows with the square of an expression's depth.
const MAX_DEPTH: usize = 256;

/// Where SQL finds its tables.
#[async_trait]
pub trait Catalog: std::fmt::Debug + Send + Sync {
    async fn names(&self) -> Result<Vec<TableName>>;

    /// `None` if there is no such table.
    async fn reader(&self, name: &TableName) -> Result<Option<Arc<TableReader>>>;
}

impl Runner {
    /// Plans `sql`; pass the future to [`Runner::run`]. `at` applies to the tables whose names have
    /// no `@version` or `@time` of their own.
    pub fn sql(
        &self,
        catalog: Arc<dyn Catalog>,
        sql: String,
        at: At,
    ) -> impl Future<Output = Result<Rows>> + Send + use<> {
        let config = session_config()
            .with_default_catalog_and_schema(CATALOG, SCHEMA)
            .with_information_schema(true);
        let environment = self.environment.clone();
        async move {
            let context = SessionContext::new_with_config_rt(config, environment);
            let tables = Arc::new(Tables {
                names: catalog.names().await?,
                catalog,
                at,
                opened: Mutex::default(),
                functions: context.state().table_functions().keys().cloned().collect(),
            });
            if let Some(catalog) = context.catalog(CATALOG) {
                catalog.register_schema(SCHEMA, tables.clone())?;
            }
            let plan = context
                .state()
                .statement_to_plan(parse(&context, &sql)?)
                .await?;
            let read_only = SQLOptions::new()
                .with_allow_ddl(false)
                .with_allow_dml(false)
                .with_allow_statements(false);
            read_only.verify_plan(&plan).map_err(|_| not_a_query())?;

            let batches = context
                .execute_logical_plan(plan)
                .await?
                .execute_stream()
                .await?;
            let schema = batches.schema();
            let batches = batches.map(move |batch| {
                // The snapshots keep their files for as long as the stream lives.
                let _ = &tables;
                batch.map_err(Error::from)
            });
            Ok(Rows {
                schema,
                batches: batches.boxed(),
            })
        }
    }
}

pub(crate) fn session_config() -> SessionConfig {
    let mut config = SessionConfig::new();
    let execution = &mut config.options_mut().execution;
    // Lance's plans and ours agree on names and types, but not on metadata.
    execution.skip_physical_aggregate_schema_check = true;
    // Nothing spills, so no memory is set aside for that.
    execution.sort_spill_reservation_bytes = 0;
    config
}

pub(crate) fn check_length(sql: &str, max_tokens: usize) -> Result<()> {
    let tokens = Tokenizer::new(&GenericDialect, sql)
        .tokenize()
        .map_err(|error| invalid(format!("invalid SQL: {error}")))?;
    let is_flat = |token: &&Token| {
        matches!(
            token,
            Token::Whitespace(_) | Token::Comma | Token::Number(..) | Token::SingleQuotedString(_)
        )
    };
    if tokens.iter().filter(|token| !is_flat(token)).count() > max_tokens {
        return Err(invalid(format!(
            "it may have at most {max_tokens} words and operators; use IN for many values"
        )));
    }
    Ok(())
}

fn parse(context: &SessionContext, sql: &str) -> Result<Statement> {
    check_length(sql, MAX_TOKENS)?;
    let statement = context.state().sql_to_statement(sql, &Default::default())?;
    check(&statement)?;
    Ok(statement)
}

/// Other statements are refused before they are planned, since planning some looks at files.
fn check(statement: &Statement) -> Result<()> {
    use ast::Statement::*;
    match statement {
        Statement::Explain(explain) => check(&explain.statement),
        Statement::Statement(inner)
            if matches!(
                **inner,
                Query(_) | ExplainTable { .. } | ShowTables { .. } | ShowColumns { .. }
            ) =>
        {
            ast::Visit::visit(&**inner, &mut Depth(0))
                .break_value()
                .map_or(Ok(()), Err)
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

/// The tables of one query.
#[derive(Debug)]
struct Tables {
    catalog: Arc<dyn Catalog>,
    names: Vec<TableName>,
    at: At,
    /// DataFusion first asks for a table function as if it were a table.
    functions: Vec<String>,
    /// A table that the query names twice is read at one moment.
    opened: Mutex<Vec<(String, Arc<SnapshotTable>)>>,
}

impl Tables {
    async fn open(&self, reference: &str) -> Result<Option<Arc<SnapshotTable>>> {
        if let Some((_, table)) = self
            .opened
            .lock()
            .iter()
            .find(|(known, _)| known == reference)
        {
            return Ok(Some(table.clone()));
        }
        let (name, at) = match reference.split_once('@') {
            Some((name, at)) => (name, at.parse()?),
            None => (reference, self.at),
        };
        let Ok(name) = name.parse() else {
            return Ok(None);
        };
        let reader = match self.catalog.reader(&name).await {
            Ok(Some(reader)) => reader,
            Ok(None) => return Ok(None),
            Err(Error::Forbidden) if self.functions.contains(&name.to_string()) => return Ok(None),
            Err(error) => return Err(error),
        };
        let table = Arc::new(SnapshotTable::new(reader.snapshot(at).await?)?);
        self.opened.lock().push((reference.into(), table.clone()));
        Ok(Some(table))
    }
}

#[async_trait]
impl SchemaProvider for Tables {
    fn table_names(&self) -> Vec<String> {
        self.names.iter().map(TableName::to_string).collect()
    }

    async fn table(&self, name: &str) -> datafusion::error::Result<Option<Arc<dyn TableProvider>>> {
        Ok(self
            .open(name)
            .await
            .map_err(|error| error.in_table(name))?
            .map(|table| table as _))
    }

    async fn table_type(&self, name: &str) -> datafusion::error::Result<Option<TableType>> {
        Ok(self.table_exist(name).then_some(TableType::Base))
    }

    fn table_exist(&self, name: &str) -> bool {
        self.names.iter().any(|known| known.as_str() == name)
    }
}
