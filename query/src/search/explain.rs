//! Lance's plan for a scan or a search of the base table.

use std::sync::Arc;

use lance::dataset::scanner::{ColumnOrdering, Scanner};
use memwal_table::snapshot::{At, Snapshot, TableReader};
use memwal_table::{Base, field_path};

use super::scope::Scope;
use super::{DEFAULT_K, Search, depth, text, vector};
use crate::worker::Workers;
use crate::{Output, Result, Scan};

#[derive(Clone, Debug)]
pub enum Read {
    Scan(Scan),
    Search(Box<Search>),
}

#[derive(Clone, Copy, Debug)]
pub enum Explain {
    Plan {
        verbose: bool,
    },
    /// Runs the plan, and gives it with the rows and the time of each step.
    Analyze,
}

pub(crate) async fn explain(
    workers: &Arc<Workers>,
    reader: &TableReader,
    read: Read,
    at: At,
    how: Explain,
) -> Result<String> {
    let snapshot = Snapshot::of_base(reader.versions().at(at).await?);
    let (mut scanners, output) = scanners(workers, reader, &snapshot, &read).await?;
    let mut plans = Vec::new();
    for scanner in &mut scanners {
        shape(scanner, &snapshot.base, &output)?;
        plans.push(match how {
            Explain::Plan { verbose } => scanner.explain_plan(verbose).await?,
            Explain::Analyze => Box::pin(scanner.analyze_plan()).await?,
        });
    }
    Ok(plans.join("\n"))
}

async fn scanners(
    workers: &Arc<Workers>,
    reader: &TableReader,
    snapshot: &Snapshot,
    read: &Read,
) -> Result<(Vec<Scanner>, Output)> {
    let search = match read {
        Read::Search(search) => search,
        Read::Scan(scan) => {
            let scope = Scope::new(workers, reader, snapshot, scan.filter.as_deref()).await?;
            return Ok((vec![scope.scanner()?], scan.output.clone()));
        }
    };
    let scope = Scope::new(workers, reader, snapshot, search.filter.as_deref()).await?;
    let (depth, mut scanners) = (depth(search)?, Vec::new());
    for query in vector::queries(&snapshot.base, search).await? {
        scanners.push(query.scanner(&scope, search, depth)?);
    }
    if search.has_text() {
        scanners.push(text::scanner(&scope, search, depth)?);
    }
    let output = Output {
        offset: search.offset,
        limit: search.limit.or(search.k).or(Some(DEFAULT_K)),
        ..search.output()
    };
    Ok((scanners, output))
}

/// Expressions are left out: only a worker may plan them.
fn shape(scanner: &mut Scanner, base: &Base, output: &Output) -> Result<()> {
    let names = base.layout().column_names();
    let is_selected = |name: &&String| {
        output
            .columns
            .as_ref()
            .is_none_or(|columns| columns.contains(name))
    };
    let paths: Vec<_> = names
        .filter(is_selected)
        .map(|name| field_path(base, name))
        .collect();
    let ordering = output.order_by.iter().map(|key| ColumnOrdering {
        ascending: !key.descending,
        nulls_first: key.nulls_first,
        column_name: key.column.clone(),
    });
    let bounded = |rows: usize| rows.min(u32::MAX as usize) as i64;
    scanner
        .project(&paths)?
        .order_by(Some(ordering.collect()))?
        .limit(output.limit.map(bounded), Some(bounded(output.offset)))?;
    Ok(())
}
