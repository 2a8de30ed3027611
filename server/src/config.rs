//! The server's settings. Flags beat `MEMWAL_*` variables, which beat the file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use memwal_embed::{Provider, ProviderConfig};
use memwal_ingest::{Options, Role};
use memwal_kafka::{Allowed, SourceConfig, Sources};
use memwal_memory::Accountant;
use memwal_query::Limits;
use memwal_schema::Definition;
use memwal_storage::TableName;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::auth::{self, Access, TokenConfig};
use crate::cli::ServeFlags;
use crate::messages::{with_suggestion, without_value};
use crate::process::logging::LogFormat;
use crate::process::machine::default_budget_bytes;
use crate::tls::{self, Tls};
use crate::{Failure, kubernetes};

const DEFAULT_QUERY_TIME: Duration = Duration::from_secs(60);
const DEFAULT_SLOW_QUERY: Duration = Duration::from_secs(5);
pub(crate) const DEFAULT_QUERY_SPILL: ByteSize = ByteSize::gib(10);
const DEFAULT_DISK_CACHE: ByteSize = ByteSize::gib(10);
const MAX_DURATION: Duration = Duration::from_secs(100 * 366 * 24 * 3600);
/// Well below the time after which a write is given up.
const MAX_WRITE_INTERVAL: Duration = Duration::from_secs(10);
const MIN_MEMORY: ByteSize = ByteSize::mib(16);

pub(crate) struct Config {
    pub(crate) data: PathBuf,
    pub(crate) listen: String,
    pub(crate) options: Options,
    pub(crate) access: Access,
    pub(crate) tls: Option<Tls>,
    pub(crate) log_format: LogFormat,
    pub(crate) sources: Vec<SourceConfig>,
    pub(crate) allowed_to_sources: Allowed,
    pub(crate) until_caught_up: bool,
    pub(crate) cluster: Option<kubernetes::Settings>,
    pub(crate) query_limits: Limits,
    pub(crate) slow_query: Duration,
    pub(crate) disk_cache_bytes: u64,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    data: Option<PathBuf>,
    listen: Option<String>,
    memory: Option<String>,
    disk_cache: Option<String>,
    memtable_size: Option<String>,
    gc_grace: Option<String>,
    write_interval: Option<String>,
    role: Option<Role>,
    log_format: Option<LogFormat>,
    no_auth: bool,
    allowed_hosts: Vec<String>,
    tokens: Vec<TokenConfig>,
    tls: tls::TlsFlags,
    cluster: kubernetes::ClusterFlags,
    limits: FileLimits,
    providers: BTreeMap<String, ProviderConfig>,
    tables: BTreeMap<String, Definition>,
    kafka: Vec<SourceConfig>,
    sources: Allowed,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct FileLimits {
    request_size: Option<String>,
    nesting: Option<u8>,
    columns: Option<usize>,
    query_time: Option<String>,
    query_spill: Option<String>,
    slow_query: Option<String>,
}

impl Config {
    pub(crate) fn load(flags: ServeFlags) -> Result<Self, Failure> {
        let file = match &flags.config {
            Some(path) => parse_toml(path, std::fs::read_to_string(path))?,
            None => File::default(),
        };
        let (options, mut tables) = (file.options(&flags)?, BTreeMap::new());
        let data = flags.data.or(file.data).unwrap_or_else(|| "./data".into());
        for (name, definition) in file.tables {
            let invalid = |error: &dyn std::error::Error| format!("[tables.{name}]: {error}");
            definition.schema().map_err(|error| invalid(&error))?;
            options
                .check_providers(&definition)
                .map_err(|error| invalid(&error))?;
            let table = name.parse::<TableName>().map_err(|error| invalid(&error))?;
            tables.insert(table, definition);
        }
        options.tables.replace(tables);
        if flags.until_caught_up && !options.role.writes() {
            return Err("a merger reads no source, so it takes no --until-caught-up".into());
        }
        let cluster = kubernetes::Settings::new(flags.cluster, file.cluster)?;
        let listen = flags.listen.or(file.listen);
        let listen = listen.unwrap_or_else(|| "127.0.0.1:8470".into());
        let access = auth::AuthFlags {
            root_token: flags.token,
            tokens: file.tokens,
            no_auth: flags.no_auth.unwrap_or(file.no_auth),
            allowed_hosts: file.allowed_hosts,
        };
        // Writers and mergers can share one file.
        let sources = if options.role.writes() {
            file.kafka
        } else {
            Vec::new()
        };
        Sources::check(sources.clone(), options.memory.budget_bytes())?;
        let query_spill = size("query_spill", &file.limits.query_spill)?;
        let query_limits = Limits {
            time: duration("query_time", &file.limits.query_time)?.unwrap_or(DEFAULT_QUERY_TIME),
            memory_bytes: options.memory.budget_bytes() / 8,
            spill_bytes: query_spill.unwrap_or(DEFAULT_QUERY_SPILL).as_u64(),
        };
        let disk_cache = size("disk_cache", &file.disk_cache)?.unwrap_or(DEFAULT_DISK_CACHE);
        Ok(Self {
            data,
            access: Access::new(access, &listen)?,
            tls: Tls::new(flags.tls, file.tls, cluster.is_some())?,
            log_format: flags.log_format.or(file.log_format).unwrap_or_default(),
            cluster,
            listen,
            sources,
            allowed_to_sources: file.sources,
            options,
            until_caught_up: flags.until_caught_up,
            query_limits,
            slow_query: duration("slow_query", &file.limits.slow_query)?
                .unwrap_or(DEFAULT_SLOW_QUERY),
            disk_cache_bytes: disk_cache.as_u64(),
        })
    }

    pub(crate) fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "https" } else { "http" }
    }

    /// What `memwal config check` prints.
    pub(crate) fn summary(&self) -> String {
        format!(
            "ok: {}://{} on {}; declared tables: {}, sources: {}, tokens: {}\n",
            self.scheme(),
            self.listen,
            self.data.display(),
            self.options.tables.all().len(),
            self.sources.len(),
            self.access.token_count()
        )
    }
}

impl File {
    fn options(&self, flags: &ServeFlags) -> Result<Options, String> {
        let mut options = Options::default();
        let memory = flags.memory.or(size("memory", &self.memory)?);
        let memory = memory.unwrap_or_else(|| ByteSize(default_budget_bytes()).max(MIN_MEMORY));
        if memory < MIN_MEMORY {
            return Err(format!("`memory` must be at least {MIN_MEMORY}"));
        }
        options.memory = Accountant::new(memory.as_u64() as usize);
        if let Some(size) = size("memtable_size", &self.memtable_size)? {
            options.memtable_bytes = size.as_u64() as usize;
        }
        if let Some(size) = size("request_size", &self.limits.request_size)? {
            options.request_bytes = size.as_u64() as usize;
        }
        if let Some(nesting) = self.limits.nesting {
            options.limits.nesting = nesting.into();
        }
        options.limits.columns = self.limits.columns.unwrap_or(options.limits.columns);
        let grace = duration("gc_grace", &self.gc_grace)?;
        options.role = flags.role.or(self.role).unwrap_or_default();
        options.write_interval =
            duration("write_interval", &self.write_interval)?.unwrap_or_default();
        if options.write_interval > MAX_WRITE_INTERVAL {
            return Err("`write_interval` must be at most 10s".into());
        }
        options.gc_grace = flags.gc_grace.or(grace).unwrap_or(options.gc_grace);
        for (name, config) in &self.providers {
            let provider = provider(config.clone())
                .map_err(|problem| format!("[providers.{name}]: {problem}"))?;
            options.providers.insert(name.clone(), provider.into());
        }
        Ok(options)
    }
}

/// `text` is what reading `path` gave.
pub(crate) fn parse_toml<T: DeserializeOwned>(
    path: &Path,
    text: std::io::Result<String>,
) -> Result<T, String> {
    let name = path.display();
    let text = text.map_err(|error| format!("{name}: {error}"))?;
    // TOML's own report quotes the line, which may hold a password.
    toml::from_str(&text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start));
        let line = before.unwrap_or_default().matches('\n').count() + 1;
        let problem = without_value(&with_suggestion(error.message()));
        format!("{name}, line {line}: {problem}")
    })
}

fn provider(mut config: ProviderConfig) -> Result<Provider, String> {
    config.url = memwal_kafka::expand_variables(&config.url)?;
    config.api_key = config
        .api_key
        .as_deref()
        .map(memwal_kafka::expand_variables)
        .transpose()?;
    Provider::new(config)
}

pub(crate) fn duration(key: &str, text: &Option<String>) -> Result<Option<Duration>, String> {
    match text.as_deref().map(humantime::parse_duration) {
        None => Ok(None),
        Some(Ok(duration)) if duration <= MAX_DURATION => Ok(Some(duration)),
        _ => Err(format!("`{key}` must be a duration such as \"60s\"")),
    }
}

fn size(key: &str, text: &Option<String>) -> Result<Option<ByteSize>, String> {
    let parsed = text.as_deref().map(str::parse).transpose();
    parsed.map_err(|_| format!("`{key}` must be a size such as \"64MiB\""))
}
