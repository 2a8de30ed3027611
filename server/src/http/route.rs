//! All that is known of one route. Both the router and the OpenAPI document are made from it.

use std::sync::Arc;

use axum::extract::Request;
use axum::handler::Handler;
use axum::http::Method;
use axum::response::Response;
use futures::future::BoxFuture;
use schemars::JsonSchema;
use schemars::r#gen::SchemaGenerator;
use schemars::schema::Schema;

use super::App;
use crate::auth::Right;

/// Whom a route admits. A token needs all the rights that are listed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Need {
    Nothing,
    /// A node of the cluster, and no token.
    Node,
    /// The handler keeps to the token's tables.
    OnSomeTable(&'static [Right]),
    /// The table is the path's `{table}`.
    OnTheTable(&'static [Right]),
    OnAllTables(&'static [Right]),
}

pub(super) type Describe = fn(&mut SchemaGenerator) -> Schema;

#[derive(Clone, Copy)]
pub(super) enum Content {
    Json(Describe),
    /// In any of the formats that can be written or read.
    Rows,
    Other(&'static str),
}

type Handle = dyn Fn(Request, Arc<App>) -> BoxFuture<'static, Response> + Send + Sync;

pub(super) struct Route {
    pub(super) method: Method,
    pub(super) path: String,
    pub(super) need: Need,
    pub(super) summary: &'static str,
    pub(super) handle: Box<Handle>,
    /// A read stops when its client leaves. Anything else runs to its end.
    pub(super) is_read: bool,
    pub(super) is_for_mergers: bool,
    pub(super) query: Option<Describe>,
    pub(super) is_repeatable: bool,
    pub(super) takes: Option<Content>,
    pub(super) gives: Option<Content>,
}

impl Route {
    pub(super) fn new<T: 'static>(
        method: Method,
        path: &str,
        need: Need,
        handler: impl Handler<T, Arc<App>>,
        summary: &'static str,
    ) -> Self {
        Self {
            is_read: method == Method::GET,
            method,
            path: path.into(),
            need,
            summary,
            handle: Box::new(move |request, app| Box::pin(handler.clone().call(request, app))),
            is_for_mergers: false,
            query: None,
            is_repeatable: false,
            takes: None,
            gives: None,
        }
    }

    /// For a `POST` that changes nothing.
    pub(super) fn read(mut self) -> Self {
        self.is_read = true;
        self
    }

    pub(super) fn for_mergers(mut self) -> Self {
        self.is_for_mergers = true;
        self
    }

    /// It takes an `Idempotency-Key`.
    pub(super) fn repeatable(mut self) -> Self {
        self.is_repeatable = true;
        self
    }

    pub(super) fn query<T: JsonSchema>(mut self) -> Self {
        self.query = Some(T::json_schema);
        self
    }

    pub(super) fn takes(mut self, content: Content) -> Self {
        self.takes = Some(content);
        self
    }

    pub(super) fn gives(mut self, content: Content) -> Self {
        self.gives = Some(content);
        self
    }
}

pub(super) fn json<T: JsonSchema>() -> Content {
    Content::Json(SchemaGenerator::subschema_for::<T>)
}
