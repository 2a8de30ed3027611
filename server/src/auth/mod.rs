//! Who may do what: the tokens, and the web pages that may call.

mod browser;
mod grant;

use std::collections::HashMap;
use std::net::ToSocketAddrs;
use std::sync::Arc;

use axum::http::{HeaderMap, header};
use memwal_kafka::expand_variables;
use serde::Deserialize;

pub(crate) use browser::BrowserGuard;
pub(crate) use grant::{Grant, Right};

const MIN_TOKEN_LENGTH: usize = 16;

/// A `[[tokens]]` section.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TokenConfig {
    name: String,
    token: String,
    rights: Vec<Right>,
    tables: Option<Vec<String>>,
}

/// What the flags and the file say.
pub(crate) struct AuthFlags {
    pub(crate) root_token: Option<String>,
    pub(crate) tokens: Vec<TokenConfig>,
    pub(crate) no_auth: bool,
    pub(crate) allowed_hosts: Vec<String>,
}

pub(crate) struct Access {
    /// By the hash of the token, so that the time of a lookup tells nothing about any token.
    grants: HashMap<blake3::Hash, Arc<Grant>>,
    /// What everybody may do, if there are no tokens.
    open: Option<Arc<Grant>>,
    pub(crate) browsers: BrowserGuard,
}

impl Access {
    pub(crate) fn new(given: AuthFlags, listen: &str) -> Result<Self, String> {
        let mut grants = HashMap::new();
        if let Some(token) = given.root_token.filter(|token| !token.is_empty()) {
            add(&mut grants, &token, Grant::all())
                .map_err(|problem| format!("--token: {problem}"))?;
        }
        for section in given.tokens {
            let added = Grant::new(section.rights, section.tables)
                .and_then(|grant| add(&mut grants, &expand_variables(&section.token)?, grant));
            added.map_err(|problem| format!("[[tokens]] `{}`: {problem}", section.name))?;
        }
        let (is_open, is_loopback) = (grants.is_empty(), is_loopback(listen)?);
        if given.no_auth && !is_open {
            return Err("--no-auth contradicts the tokens; remove one or the other".into());
        }
        if is_open && !is_loopback && !given.no_auth {
            return Err(format!(
                "anybody who reaches {listen} could read and change every table; set MEMWAL_TOKEN, or give --no-auth"
            ));
        }
        let checks_host = is_open && (is_loopback || !given.allowed_hosts.is_empty());
        Ok(Self {
            grants,
            open: is_open.then(|| Grant::all().into()),
            browsers: BrowserGuard::new(given.allowed_hosts, listen, checks_host)?,
        })
    }

    pub(crate) fn token_count(&self) -> usize {
        self.grants.len()
    }

    /// `None` if the request needs a token, and has none that is known.
    pub(crate) fn grant(&self, headers: &HeaderMap) -> Option<&Arc<Grant>> {
        self.open.as_ref().or_else(|| {
            let text = |name: &str| headers.get(name)?.to_str().ok();
            let bearer = text(header::AUTHORIZATION.as_str())
                .and_then(|value| value.split_once(' '))
                .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
            let bearer = bearer.map(|(_, token)| token);
            let mut tokens = bearer.into_iter().chain(text("x-api-key"));
            tokens.find_map(|token| self.grants.get(&blake3::hash(token.trim().as_bytes())))
        })
    }
}

fn add(
    grants: &mut HashMap<blake3::Hash, Arc<Grant>>,
    token: &str,
    grant: Grant,
) -> Result<(), String> {
    if token.len() < MIN_TOKEN_LENGTH || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(format!(
            "a token has at least {MIN_TOKEN_LENGTH} ASCII characters, all visible"
        ));
    }
    match grants.insert(blake3::hash(token.as_bytes()), grant.into()) {
        Some(_) => Err("another token has the same text".into()),
        None => Ok(()),
    }
}

fn is_loopback(listen: &str) -> Result<bool, String> {
    let mut addresses = listen
        .to_socket_addrs()
        .map_err(|error| format!("cannot listen on {listen}: {error}"))?;
    Ok(addresses.all(|address| address.ip().to_canonical().is_loopback()))
}
