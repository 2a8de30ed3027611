//! `/openapi.json`, made from the routes and the types that they take and give.

use std::sync::LazyLock;

use axum::Json;
use schemars::r#gen::{SchemaGenerator, SchemaSettings};
use serde_json::{Map, Value, json};

use super::error::Refusal;
use super::response::ARROW_STREAM;
use super::route::{Content, Describe, Need, Route};
use super::{lancedb, routes};

static DOCUMENT: LazyLock<Value> = LazyLock::new(|| describe(&routes::all()));

pub(super) async fn document() -> Json<&'static Value> {
    Json(&DOCUMENT)
}

fn describe(routes: &[Route]) -> Value {
    let mut schemas = Schemas(SchemaSettings::openapi3().into_generator());
    let mut paths = json!({});
    for route in routes.iter().filter(|route| route.need != Need::Node) {
        let method = route.method.as_str().to_lowercase();
        paths[route.path.replace("{*", "{")][method] = operation(route, &mut schemas);
    }
    json!({
        "openapi": "3.0.3",
        "info": {"title": "memwal", "version": env!("CARGO_PKG_VERSION"), "description": env!("CARGO_PKG_DESCRIPTION")},
        "paths": paths,
        "components": {
            "schemas": schemas.finish(),
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    })
}

fn operation(route: &Route, schemas: &mut Schemas) -> Value {
    let mut operation = json!({
        "summary": route.summary,
        "parameters": parameters(route, schemas),
        "responses": {"200": {"description": "Done"}, "default": {"description": "An error"}},
        "x-right": "none",
    });
    if let Need::OnSomeTable(rights) | Need::OnTheTable(rights) | Need::OnAllTables(rights) =
        route.need
    {
        let names: Vec<_> = rights.iter().map(|right| right.name()).collect();
        operation["x-right"] = match names.is_empty() {
            true => "any".into(),
            false => names.join(" and ").into(),
        };
        operation["security"] = json!([{"bearer": []}, {"apiKey": []}]);
    }
    if let Some(taken) = route.takes {
        operation["requestBody"] =
            json!({"required": true, "content": content(taken, true, schemas)});
    }
    if let Some(given) = route.gives {
        operation["responses"]["200"]["content"] = content(given, false, schemas);
    }
    let error = match route.path.starts_with(lancedb::PREFIX) {
        true => super::route::json::<lancedb::Refusal>(),
        false => super::route::json::<Refusal>(),
    };
    operation["responses"]["default"]["content"] = content(error, false, schemas);
    operation
}

fn parameters(route: &Route, schemas: &mut Schemas) -> Vec<Value> {
    let text = |name: &str, place: &str| {
        let is_required = place == "path";
        json!({"name": name, "in": place, "required": is_required, "schema": {"type": "string"}})
    };
    let mut all = Vec::new();
    for segment in route.path.split('/').filter(|part| part.starts_with('{')) {
        all.push(text(segment.trim_matches(['{', '*', '}']), "path"));
    }
    let query = route.query.map_or(Value::Null, |query| schemas.of(query));
    let required = query["required"].as_array();
    for (name, schema) in query["properties"].as_object().into_iter().flatten() {
        let is_required = required.is_some_and(|names| names.contains(&json!(name)));
        all.push(json!({"name": name, "in": "query", "required": is_required, "schema": schema}));
    }
    if route.is_repeatable {
        all.push(text("Idempotency-Key", "header"));
    }
    all
}

fn content(content: Content, is_request: bool, schemas: &mut Schemas) -> Value {
    let row = json!({"type": "object"});
    let rows = json!({"type": "array", "items": row});
    match content {
        Content::Json(describe) => json!({"application/json": {"schema": schemas.of(describe)}}),
        Content::Other(media_type) => json!({media_type: {}}),
        Content::Rows if is_request => json!({
            "application/json": {"schema": {"oneOf": [row, rows]}},
            "application/x-ndjson": {},
            "text/csv": {},
            ARROW_STREAM: {},
            "application/vnd.apache.parquet": {},
            "multipart/form-data": {},
        }),
        Content::Rows => json!({
            "application/json": {"schema": {"type": "object", "properties": {"rows": rows}}},
            "text/csv": {},
            ARROW_STREAM: {},
        }),
    }
}

/// Schemars brings only a root schema into OpenAPI's form, and this document has none.
struct Schemas(SchemaGenerator);

impl Schemas {
    fn of(&mut self, describe: Describe) -> Value {
        let schema = describe(&mut self.0);
        self.converted(schema)
    }

    fn converted(&mut self, mut schema: schemars::schema::Schema) -> Value {
        for visitor in self.0.visitors_mut() {
            visitor.visit_schema(&mut schema);
        }
        let mut schema = json!(schema);
        remove_null_defaults(&mut schema);
        schema
    }

    fn finish(mut self) -> Map<String, Value> {
        let named = self.0.take_definitions().into_iter();
        named
            .map(|(name, schema)| (name, self.converted(schema)))
            .collect()
    }
}

/// Null defaults say only that a field may be left out, and are not valid beside a reference.
fn remove_null_defaults(schema: &mut Value) {
    if let Some(members) = schema.as_object_mut() {
        members.retain(|name, value| name != "default" || !value.is_null());
        members.values_mut().for_each(remove_null_defaults);
    }
}
