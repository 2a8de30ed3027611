//! Scans, counts and searches, and their plans.

use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use axum::Json;
use axum::response::{IntoResponse, Response};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use memwal_decode::Encoding;
use memwal_query::{Cost, Explain, Ordering, Output, Read, Scan, Search};
use memwal_schema::{IndexKind, Metric};
use memwal_storage::TableName;
use memwal_table::snapshot::At;
use memwal_table::{Base, dotted_name};
use serde::Deserialize;
use serde_json::{Value, json};

use super::call::{Call, Options};
use super::{blobs, unsupported};
use crate::http::error::{ApiError, Result};
use crate::http::query_watch::{self, Subject};
use crate::http::response::Accepted;
use crate::http::{App, history};

pub(super) async fn count(call: Call) -> Result<Json<usize>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let (scan, mut at) = (
            Scan::of(Vec::new(), options.take("predicate")?),
            options.at()?,
        );
        options.finish()?;
        if scan.needs_version(&*app.base(&name).await?) {
            at = app.as_version(&name, at).await?;
        }
        let rows = app
            .queries
            .scan(app.engine.reader(&name, None).await?, scan, at);
        let count = async {
            let batches = rows.await?.batches;
            let add =
                |count: usize, batch: RecordBatch| async move { Ok(count + batch.num_rows()) };
            Ok(stream::once(batches.try_fold(0, add)).boxed())
        };
        let mut counts =
            query_watch::run(&app, Subject::Table("count", name), Cost::Scan, count).await?;
        Ok(Json(counts.try_next().await?.unwrap_or(0)))
    })
    .await
}

pub(super) async fn run(call: Call) -> Result<Response> {
    call.on_table(async |app, name, call| {
        let base = app.base(&name).await?;
        let (read, mut at) = parse(&base, call.options, call.is_lancedb)?;
        let needs_version = match &read {
            Read::Scan(scan) => scan.needs_version(&base),
            Read::Search(search) => search.needs_version(&base),
        };
        let mut headers = None;
        if needs_version {
            let (found, base) = history::resolve(&app, &name, at).await?;
            at = At::on_branch(found.branch, Some(found.version));
            headers = Some(blobs::snapshot_headers(&base));
        }
        let reader = app.engine.reader(&name, None).await?;
        let rows = match read {
            Read::Scan(scan) => app.queries.scan(reader, scan, at).boxed(),
            Read::Search(search) => app.queries.search(reader, *search, at).boxed(),
        };
        let answer = Accepted(Encoding::ArrowFile)
            .answer(&app, Subject::Table("query", name), Cost::Scan, rows)
            .await?;
        Ok((headers, answer).into_response())
    })
    .await
}

pub(super) async fn explain(call: Call) -> Result<Json<String>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let (verbose, query) = (
            options.take("verbose")?.unwrap_or(false),
            options.require("query")?,
        );
        options.finish()?;
        plan(&app, &name, query, Explain::Plan { verbose }).await
    })
    .await
}

pub(super) async fn analyze(call: Call) -> Result<Json<String>> {
    call.on_table(async |app, name, call| plan(&app, &name, call.options, Explain::Analyze).await)
        .await
}

async fn plan(app: &App, name: &TableName, query: Options, how: Explain) -> Result<Json<String>> {
    let (read, at) = parse(&*app.base(name).await?, query, false)?;
    let at = app.as_version(name, at).await?;
    let plan = app
        .queries
        .explain(app.engine.reader(name, None).await?, read, at, how);
    Ok(Json(app.runner.compute(plan).await?))
}

fn parse(base: &Base, mut options: Options, describes_blobs: bool) -> Result<(Read, At)> {
    let (at, filter, output) = (
        options.at()?,
        options.take("filter")?,
        output(&mut options, describes_blobs)?,
    );
    let search = search(base, &mut options)?;
    // These options choose whether a read sees unmerged writes. In memwal every read does.
    options.ignore(&["use_lsm", "use_rte"]);
    options.allow(&json!({ "approx_mode": "normal" }));
    options.finish()?;
    if search.vectors.is_empty() && search.text.is_none() && search.text_query.is_none() {
        return Ok((Read::Scan(Scan { filter, output }), at));
    }
    let search = Search {
        limit: output.limit,
        filter,
        columns: output.columns,
        select: output.expressions.into_iter().collect(),
        with_row_id: output.with_row_id,
        describes_blobs,
        order_by: output.order_by,
        offset: output.offset,
        ..search
    };
    Ok((Read::Search(search.into()), at))
}

fn output(options: &mut Options, describes_blobs: bool) -> Result<Output> {
    #[derive(Deserialize)]
    #[serde(untagged, deny_unknown_fields)]
    enum Selection {
        Names(Vec<String>),
        Namespace {
            column_names: Option<Vec<String>>,
            column_aliases: Option<BTreeMap<String, String>>,
        },
        Expressions(BTreeMap<String, String>),
    }
    #[derive(Deserialize)]
    struct SortKey {
        column_name: String,
        ascending: bool,
        nulls_first: bool,
    }
    let (columns, expressions) = match options.take("columns")? {
        Some(Selection::Names(names)) => (Some(names), None),
        Some(Selection::Namespace {
            column_names,
            column_aliases,
        }) => (column_names, column_aliases),
        Some(Selection::Expressions(expressions)) => (None, Some(expressions)),
        None => (None, None),
    };
    let ordering = |key: SortKey| Ordering {
        column: key.column_name,
        descending: !key.ascending,
        nulls_first: key.nulls_first,
    };
    let keys: Vec<SortKey> = options.take("order_by")?.unwrap_or_default();
    Ok(Output {
        columns,
        expressions: expressions.into_iter().flatten().collect(),
        with_row_id: options.take("with_row_id")?.unwrap_or(false),
        describes_blobs,
        order_by: keys.into_iter().map(ordering).collect(),
        offset: options.take("offset")?.unwrap_or(0),
        limit: Some(options.require("k")?),
    })
}

/// What to search for. For a scan it has neither vectors nor text.
fn search(base: &Base, options: &mut Options) -> Result<Search> {
    let (vectors, column) = (vectors(options)?, options.take::<String>("vector_column")?);
    let nprobes = options.take("nprobes")?;
    let mut search = Search {
        column: column
            .filter(|_| !vectors.is_empty())
            .map(|path| dotted_name(&path))
            .transpose()?,
        vectors,
        metric: metric(options, "distance_type")?,
        lower_bound: options.take("lower_bound")?,
        upper_bound: options.take("upper_bound")?,
        nprobes: options.take("minimum_nprobes")?.or(nprobes),
        // 0 stands for no limit.
        max_nprobes: options
            .take("maximum_nprobes")?
            .or(nprobes)
            .filter(|most| *most > 0),
        ef: options.take("ef")?,
        refine_factor: options.take("refine_factor")?,
        exact: options.take("bypass_vector_index")?.unwrap_or(false),
        fast_search: options.take("fast_search")?.unwrap_or(false),
        postfilter: options.take("prefilter")? == Some(false),
        ..Search::default()
    };
    if let Some(query) = options.take::<Value>("full_text_query")? {
        if !search.vectors.is_empty() {
            return Err(unsupported("a vector and a text in one query"));
        }
        let query = structured(&query)?;
        match plain_match(base, &query) {
            Some((_, None)) if text_indexes(base) == 0 => {
                let advice = "Cannot perform full text search unless an INVERTED index has been created, or a column is named";
                return Err(ApiError::bad_request(advice));
            }
            Some((words, column)) => {
                (search.text, search.column) =
                    (Some(words.into()), column.map(dotted_name).transpose()?)
            }
            None => search.text_query = Some(query),
        }
    }
    Ok(search)
}

pub(super) fn metric(options: &mut Options, name: &str) -> Result<Option<Metric>> {
    let parse = |word: String| {
        Metric::deserialize(json!(word)).map_err(|_| unsupported(format!("the distance `{word}`")))
    };
    options.word(name)?.map(parse).transpose()
}

fn vectors(options: &mut Options) -> Result<Vec<Vec<f64>>> {
    let mut given: Value = options.take("vector")?.unwrap_or_default();
    if given.is_object() {
        let name = if given["multi_vector"][0].is_array() {
            "multi_vector"
        } else {
            "single_vector"
        };
        given = given[name].take();
    }
    let list = match &given[0] {
        Value::Null if given.is_null() || given == json!([]) => json!([]),
        Value::Array(_) => given,
        _ => json!([given]),
    };
    serde_json::from_value(list)
        .map_err(|error| ApiError::bad_request(format!("`vector`: {error}")))
}

/// A text query of either dialect as one of Lance's.
fn structured(query: &Value) -> Result<Value> {
    let wrappers = ["string_query", "structured_query"];
    let query = wrappers
        .iter()
        .find_map(|name| query.get(name).filter(|inner| !inner.is_null()))
        .unwrap_or(query);
    let Some(words) = query["query"].as_str() else {
        return Ok(query["query"].clone());
    };
    let columns =
        Option::<Vec<String>>::deserialize(&query["columns"]).map_err(ApiError::bad_request)?;
    Ok(match columns.unwrap_or_default().as_slice() {
        columns @ [_, _, ..] => json!({ "multi_match": { "query": words, "columns": columns } }),
        columns => {
            json!({ "match": { "terms": words, "column": columns.first(), "fuzziness": 0 } })
        }
    })
}

/// The words and the column of a `match` query with default options, which can search unmerged rows.
fn plain_match<'a>(base: &Base, query: &'a Value) -> Option<(&'a str, Option<&'a str>)> {
    let is_plain = |(name, value): (&String, &Value)| match name.as_str() {
        // The last two bound a fuzzy search.
        "terms" | "column" | "max_expansions" | "prefix_length" => true,
        "operator" => value
            .as_str()
            .is_some_and(|word| word.eq_ignore_ascii_case("or")),
        "boost" => *value == 1.0,
        // A null leaves the fuzziness to the words' lengths.
        "fuzziness" => *value == 0,
        _ => value.is_null(),
    };
    let (options, column) = (
        query["match"].as_object()?,
        query["match"]["column"].as_str(),
    );
    // With no column, Lance searches all that have a text index.
    let is_one_column = column.is_some() || text_indexes(base) < 2;
    let words = options.get("terms")?.as_str()?;
    (is_one_column && options.iter().all(is_plain)).then_some((words, column))
}

fn text_indexes(base: &Base) -> usize {
    let indexes = base.indexes().status().into_iter();
    indexes
        .filter(|index| index.kind == Some(IndexKind::Fts))
        .count()
}
