//! Keeps a page from another site from using the server through its visitor's browser.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, header};

/// LanceDB's client names its service's host, whatever address it was told to call.
const LANCEDB_HOSTS: &str = ".api.lancedb.com";

pub(crate) struct BrowserGuard {
    /// In lower case, without ports.
    allowed_hosts: Vec<String>,
    /// Set if there are no tokens and the server's names are known. This stops DNS rebinding: a site
    /// that points its own name at the server passes the origin check, and only `Host` reveals it.
    checks_host: bool,
    listening_host: Option<String>,
}

impl BrowserGuard {
    pub(super) fn new(
        allowed_hosts: Vec<String>,
        listen: &str,
        checks_host: bool,
    ) -> Result<Self, String> {
        let host = |text: &String| {
            host_of(text).ok_or_else(|| {
                format!("`allowed_hosts` takes names such as memwal.example.com, not `{text}`")
            })
        };
        Ok(Self {
            allowed_hosts: allowed_hosts.iter().map(host).collect::<Result<_, _>>()?,
            checks_host,
            listening_host: host_of(listen),
        })
    }

    /// Says why the request is refused. A link from elsewhere may lead to a route that `is_public`.
    pub(crate) fn check(&self, headers: &HeaderMap, is_public: bool) -> Result<(), &'static str> {
        let text = |name| Some(headers.get(name)?.to_str().unwrap_or_default());
        let host = text(header::HOST);
        let is_from_page =
            headers.contains_key(header::ORIGIN) || headers.contains_key("sec-fetch-site");
        let is_allowed =
            |host: &str| self.is_own_host(host) || (host.ends_with(LANCEDB_HOSTS) && !is_from_page);
        if self.checks_host && !host.is_none_or(is_allowed) {
            return Err(
                "this server has no tokens, and answers only to localhost, to addresses and to the names in `allowed_hosts`",
            );
        }
        let is_foreign =
            text(header::ORIGIN).is_some_and(|origin| !self.is_own_origin(origin, host));
        let is_cross_site = headers
            .get("sec-fetch-site")
            .is_some_and(|site| site == "cross-site" || site == "same-site");
        if is_foreign || (is_cross_site && !is_public) {
            return Err(
                "a page from another origin may not call this server; behind a proxy, list the public name in `allowed_hosts`",
            );
        }
        Ok(())
    }

    fn is_own_host(&self, authority: &str) -> bool {
        // The usual case, which needs no parsing.
        authority.starts_with("127.0.0.1:")
            || host_of(authority).is_some_and(|host| {
                host == "localhost"
                    || host.ends_with(".localhost")
                    || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
                    || self.allowed_hosts.contains(&host)
                    || self.listening_host.as_ref() == Some(&host)
            })
    }

    fn is_own_origin(&self, origin: &str, host: Option<&str>) -> bool {
        let authority = origin
            .strip_prefix("http://")
            .or(origin.strip_prefix("https://"));
        authority.is_some_and(|authority| {
            host.is_some_and(|host| host.eq_ignore_ascii_case(authority))
                || host_of(authority).is_some_and(|host| self.allowed_hosts.contains(&host))
        })
    }
}

fn host_of(authority: &str) -> Option<String> {
    let authority: Authority = authority.parse().ok()?;
    Some(authority.host().to_ascii_lowercase())
}
