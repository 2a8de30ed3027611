//! Scans, counts and searches.

use std::sync::Arc;

use arrow::array::RecordBatch;
use axum::Json;
use axum::response::Response;
use futures::{StreamExt, TryStreamExt};
use memwal_decode::Encoding;
use memwal_query::{Cost, Rows, Scan, Search};
use memwal_schema::Metric;
use serde::Deserialize;
use serde_json::{Value, json};

use super::call::{Call, Options};
use super::unsupported;
use crate::http::api::reads::Accepted;
use crate::http::error::{ApiError, Result};

/// What a search adds to each row.
const MEASURES: [&str; 2] = ["_distance", "_score"];
/// Row ids and addresses, which change as a row is flushed and merged.
const ROW_PLACES: [&str; 3] = ["_rowid", "_rowaddr", "_rowoffset"];

pub(super) async fn count(call: Call) -> Result<Json<usize>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let scan = Scan {
            filter: options.take("predicate")?,
            columns: Some(Vec::new()),
            at: options.at()?,
        };
        options.finish()?;
        let rows = app
            .queries
            .scan(app.engine.reader(&name, None).await?, scan);
        let count = async {
            let batches = rows.await?.batches;
            let add =
                |count: usize, batch: RecordBatch| async move { Ok(count + batch.num_rows()) };
            batches.try_fold(0, add).await
        };
        Ok(Json(app.runner.compute(count).await?))
    })
    .await
}

pub(super) async fn run(call: Call) -> Result<Response> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let at = options.at()?;
        let filter: Option<String> = options.take("filter")?;
        let columns = columns(&mut options)?;
        let limit: usize = options.require("k")?;
        let offset: usize = options.take("offset")?.unwrap_or(0);
        let search = search(&mut options)?;
        if options.take("prefilter")? == Some(false) && search.is_some() && filter.is_some() {
            let what = "filtering after the search (`prefilter` = false)";
            return Err(unsupported(what));
        }
        options.allow(&json!({ "fast_search": false, "use_lsm": true }));
        options.finish()?;

        let reader = app.engine.reader(&name, None).await?;
        let as_file = Accepted(Encoding::ArrowFile);
        let Some(mut search) = search else {
            let scan = Scan {
                filter,
                columns,
                at,
            };
            let rows = app.queries.scan(reader, scan);
            let page = async move { Ok(rows.await?.page(offset, limit)) };
            return as_file.answer(&app, Cost::Scan, page).await;
        };
        search.filter = filter;
        search.k = Some(limit.saturating_add(offset).max(1));
        search.columns = columns.clone();
        if let Some(names) = &mut search.columns {
            names.retain(|name| !MEASURES.contains(&name.as_str()));
        }
        let hits = app.queries.search(reader, search, at);
        let columns = columns.unwrap_or_default();
        let page = async move { in_order(hits.await?.page(offset, limit), &columns) };
        as_file.answer(&app, Cost::Scan, page).await
    })
    .await
}

fn columns(options: &mut Options) -> Result<Option<Vec<String>>> {
    #[derive(Deserialize)]
    #[serde(untagged, deny_unknown_fields)]
    enum Selection {
        LanceDb(Vec<String>),
        Namespace { column_names: Option<Vec<String>> },
    }
    let names = match options.take("columns") {
        Ok(Some(Selection::LanceDb(names))) => Some(names),
        Ok(Some(Selection::Namespace { column_names })) => column_names,
        Ok(None) => None,
        Err(_) => return Err(unsupported("selecting anything but columns by their names")),
    };
    let is_row_place = |name: &String| ROW_PLACES.contains(&name.as_str());
    if options.take("with_row_id")? == Some(true) || names.iter().flatten().any(is_row_place) {
        // The client looks for this wording, and then joins the halves of a hybrid search by the key instead.
        let what = "the log does not support with_row_id, so asking for row ids or offsets";
        return Err(unsupported(what));
    }
    Ok(names)
}

/// `None` for a scan.
fn search(options: &mut Options) -> Result<Option<Search>> {
    let vector = vector(options)?;
    let mut search = Search {
        column: options.take("vector_column")?.filter(|_| vector.is_some()),
        vector,
        metric: metric(options, "distance_type")?,
        nprobes: options
            .take("minimum_nprobes")?
            .or(options.take("nprobes")?),
        refine_factor: options.take("refine_factor")?,
        exact: options.take("bypass_vector_index")?.unwrap_or(false),
        ..Search::default()
    };
    // To search more partitions finds no worse rows, and `ef` tunes a kind of index that we never build.
    options.ignore(&["maximum_nprobes", "ef"]);
    if let Some(query) = options.take::<Value>("full_text_query")? {
        if search.vector.is_some() {
            return Err(unsupported("a vector and a text in one query"));
        }
        let (text, column) = text(&query)?;
        (search.text, search.column) = (Some(text), column);
    }
    Ok((search.vector.is_some() || search.text.is_some()).then_some(search))
}

pub(super) fn metric(options: &mut Options, name: &str) -> Result<Option<Metric>> {
    let parse = |word: String| {
        Metric::deserialize(json!(word)).map_err(|_| unsupported(format!("the distance `{word}`")))
    };
    options.word(name)?.map(parse).transpose()
}

fn vector(options: &mut Options) -> Result<Option<Vec<f64>>> {
    let given: Value = options.take("vector")?.unwrap_or_default();
    if given[0].is_array() || given["multi_vector"][0].is_array() {
        return Err(unsupported("a search for several vectors"));
    }
    let numbers = match given.is_object() {
        true => &given["single_vector"],
        false => &given,
    };
    let vector = Option::<Vec<f64>>::deserialize(numbers)
        .map_err(|error| ApiError::bad_request(format!("`vector`: {error}")))?;
    Ok(vector.filter(|vector| !vector.is_empty()))
}

/// The words of a plain query, and the column if it names one.
fn text(query: &Value) -> Result<(String, Option<String>)> {
    let query = ["string_query", "structured_query"]
        .iter()
        .find_map(|name| query.get(name))
        .unwrap_or(query);
    let options = |value| {
        Options::deserialize(value)
            .map_err(|_| unsupported("a text query other than a plain match"))
    };
    if query["query"].is_string() {
        let mut options = options(query)?;
        let words = options.require("query")?;
        let mut columns: Vec<String> = options.take("columns")?.unwrap_or_default();
        if columns.len() > 1 {
            return Err(unsupported("a text search in several columns"));
        }
        return options.finish().map(|()| (words, columns.pop()));
    }
    let mut options = options(&query["query"]["match"])?;
    let (words, column) = (options.require("terms")?, options.take("column")?);
    if let Some(operator) = options.word("operator")?
        && operator != "or"
    {
        return Err(unsupported(format!("the operator `{operator}`")));
    }
    // A null leaves the fuzziness to the words' lengths.
    if query["query"]["match"].get("fuzziness") == Some(&Value::Null) {
        return Err(unsupported("a fuzzy search"));
    }
    // These two bound a fuzzy search.
    options.ignore(&["max_expansions", "prefix_length"]);
    options.allow(&json!({ "boost": 1.0, "fuzziness": 0 }));
    options.finish().map(|()| (words, column))
}

/// A search puts its measure last, unless `names` lists it elsewhere.
fn in_order(rows: Rows, names: &[String]) -> memwal_query::Result<Rows> {
    let mut indices: Vec<_> = (0..rows.schema.fields().len()).collect();
    indices.sort_by_key(|index| {
        let name = rows.schema.field(*index).name();
        let position = names.iter().position(|listed| listed == name);
        position.unwrap_or(usize::MAX)
    });
    let schema = Arc::new(rows.schema.project(&indices)?);
    let batches = rows.batches.map(move |batch| Ok(batch?.project(&indices)?));
    Ok(Rows {
        schema,
        batches: batches.boxed(),
    })
}
