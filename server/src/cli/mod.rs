//! The command line.

pub(crate) mod blob;
pub(crate) mod change;
pub(crate) mod check;
mod client;
pub(crate) mod load;
pub(crate) mod read;
mod rows;
pub(crate) mod serve;
pub(crate) mod source;
pub(crate) mod sql;
pub(crate) mod status;
pub(crate) mod table;
pub(crate) mod terminal;
mod upload;

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use memwal_ingest::Role;
use memwal_storage::TableName;

use crate::process::logging::LogFormat;

/// Streams Kafka topics and HTTP posts into Lance tables.
#[derive(Debug, Parser)]
#[command(name = "memwal", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Run the server
    #[command(after_help = examples(&["memwal serve", "memwal serve --data s3://bucket/tables --config memwal.toml", "MEMWAL_TOKEN=$(openssl rand -hex 24) memwal serve --listen 0.0.0.0:8470"]))]
    Serve(Box<ServeFlags>),
    #[command(flatten)]
    Table(table::TableCommand),
    /// Load CSV, JSON, Arrow or Parquet files of any size into a table
    #[command(after_help = examples(&["memwal load orders orders.csv --key id", "cat events.ndjson | memwal load events -"]))]
    Load(Box<LoadFlags>),
    /// Run a read-only SQL query
    #[command(after_help = examples(&["memwal sql 'SELECT count(*) FROM orders'", "memwal sql 'SELECT * FROM orders' --data ./data --format csv"]))]
    Sql(SqlFlags),
    #[command(flatten)]
    Read(read::ReadCommand),
    /// Write one blob or binary value to standard output
    #[command(after_help = examples(&["memwal blob photos image 17 > 17.jpg", "memwal blob clips video eu 17 --range 0-1023 | file -"]))]
    Blob(BlobFlags),
    #[command(flatten)]
    Change(change::ChangeCommand),
    /// Show all tables and sources, or one table in full
    #[command(after_help = examples(&["memwal status", "memwal status orders --format json", "memwal status --check"]))]
    Status(StatusFlags),
    /// List the last errors, newest first
    #[command(after_help = examples(&["memwal errors"]))]
    Errors(Report),
    /// List the nodes of the cluster
    #[command(after_help = examples(&["memwal nodes"]))]
    Nodes(Report),
    /// Wait until every acknowledged write is in the base table
    #[command(after_help = examples(&["memwal sync orders"]))]
    Sync {
        table: TableName,
        #[command(flatten)]
        report: Report,
    },
    /// Sync, compact, catch up indexes and collect garbage
    #[command(after_help = examples(&["memwal optimize orders"]))]
    Optimize {
        table: TableName,
        #[command(flatten)]
        report: Report,
    },
    /// List, add, pause, reset or remove Kafka sources
    #[command(subcommand)]
    Source(source::SourceCommand),
    /// Try a source's dead letters again
    #[command(after_help = examples(&["memwal replay orders"]))]
    Replay {
        /// The source's name
        source: String,
        #[command(flatten)]
        report: Report,
    },
    /// Erase deleted and replaced rows from every file of a table, with all its old versions
    #[command(after_help = examples(&["memwal purge customers"]))]
    Purge {
        table: TableName,
        #[command(flatten)]
        report: Report,
    },
    /// Verify tables from their files, and change nothing
    #[command(after_help = examples(&["memwal check", "memwal check orders --data s3://bucket/tables"]))]
    Check {
        /// [default: all tables]
        table: Option<TableName>,
        #[command(flatten)]
        data: Directory,
    },
    /// Mend a damaged table: say what would be lost, ask, and set the damaged files aside
    #[command(after_help = examples(&["memwal repair orders --data ./data"]))]
    Repair {
        table: TableName,
        /// Do not ask
        #[arg(long)]
        yes: bool,
        #[command(flatten)]
        data: Directory,
    },
    /// Work with the server's settings
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Print a script that completes commands and flags in a shell
    #[command(after_help = examples(&["source <(memwal completions bash)", "memwal completions fish | source"]))]
    Completions { shell: clap_complete::Shell },
}

#[derive(Debug, Subcommand)]
pub(crate) enum ConfigCommand {
    /// Judge the settings as `serve` would, and touch no storage, broker or port
    #[command(after_help = examples(&["memwal config check --config memwal.toml"]))]
    Check(Box<ServeFlags>),
}

/// These have no defaults here, so that `config` can tell an unset flag from one that overrides the file.
#[derive(Clone, Debug, Args)]
pub(crate) struct ServeFlags {
    /// What holds the tables: a directory, s3://bucket/prefix, gs://bucket/prefix or az://container/prefix [default: ./data]
    #[arg(long, env = "MEMWAL_DATA", value_name = "DIR")]
    pub(crate) data: Option<PathBuf>,
    /// The address to listen on; port 0 takes a free one [default: 127.0.0.1:8470]
    #[arg(long, env = "MEMWAL_LISTEN", value_name = "ADDR")]
    pub(crate) listen: Option<String>,
    /// A TOML file with settings, tables and Kafka sources
    #[arg(long, env = "MEMWAL_CONFIG", value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// The budget for all buffers, indexes and caches [default: a quarter of the machine's memory, or half of the container's]
    #[arg(long, env = "MEMWAL_MEMORY", value_name = "SIZE")]
    pub(crate) memory: Option<ByteSize>,
    /// How long a file stays after nothing refers to it, for readers elsewhere [default: 60s]
    #[arg(long, env = "MEMWAL_GC_GRACE", value_name = "TIME", value_parser = humantime::parse_duration)]
    pub(crate) gc_grace: Option<Duration>,
    /// Read every Kafka source to its current end, sync, and exit
    #[arg(long, env = "MEMWAL_UNTIL_CAUGHT_UP")]
    pub(crate) until_caught_up: bool,
    /// A writer leaves the base tables to mergers, which take no writes [default: all]
    #[arg(long, env = "MEMWAL_ROLE", value_name = "all|writer|merger", value_parser = parse_role)]
    pub(crate) role: Option<Role>,
    /// A token with all rights, which requests then need; the file can list others
    #[arg(long, env = "MEMWAL_TOKEN", hide_env_values = true)]
    pub(crate) token: Option<String>,
    /// Listen beyond loopback without any token
    #[arg(long, env = "MEMWAL_NO_AUTH", value_parser = BoolishValueParser::new(), value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(crate) no_auth: Option<bool>,
    /// [default: text]
    #[arg(long, env = "MEMWAL_LOG_FORMAT", value_enum, value_name = "FORMAT")]
    pub(crate) log_format: Option<LogFormat>,
    #[command(flatten)]
    pub(crate) tls: crate::tls::TlsFlags,
    #[command(flatten)]
    pub(crate) cluster: crate::kubernetes::ClusterFlags,
}

#[derive(Debug, Args)]
pub(crate) struct LoadFlags {
    pub(crate) table: TableName,
    /// The files or directories; files may be gzip or zstd, and `-` is standard input
    #[arg(required = true)]
    pub(crate) files: Vec<PathBuf>,
    /// The key of a table that does not exist yet; without one it is append-only
    #[arg(long, value_name = "COL,...", value_delimiter = ',')]
    pub(crate) key: Vec<String>,
    /// What each row does
    #[arg(long, default_value = "upsert", value_parser = ["upsert", "patch", "delete"])]
    pub(crate) op: String,
    /// List bad rows and go on, or stop at the first
    #[arg(long, default_value = "skip", value_parser = ["skip", "reject"])]
    pub(crate) on_error: String,
    /// What separates CSV fields: one sign, or `tab`
    #[arg(long, value_name = "SIGN")]
    pub(crate) delimiter: Option<String>,
    /// The line that names the CSV columns
    #[arg(long, value_name = "LINE")]
    pub(crate) header_line: Option<String>,
    /// The text's encoding, such as windows-1251
    #[arg(long, value_name = "NAME")]
    pub(crate) encoding: Option<String>,
    /// The decimal mark: point or comma
    #[arg(long, value_name = "MARK")]
    pub(crate) decimal: Option<String>,
    /// The order of a date's numbers: dmy, mdy or ymd
    #[arg(long, value_name = "ORDER")]
    pub(crate) dates: Option<String>,
    /// The unit of numbers in timestamp columns: s, ms, us or ns
    #[arg(long, value_name = "UNIT")]
    pub(crate) epoch: Option<String>,
    /// About how much each request holds
    #[arg(long, value_name = "SIZE", default_value = "8MiB")]
    pub(crate) chunk_size: ByteSize,
    /// How long to retry a request after a temporary failure
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    pub(crate) retry_for: Duration,
    /// Running a load again under the same id writes nothing twice [default: a new id]
    #[arg(long)]
    pub(crate) id: Option<String>,
    #[command(flatten)]
    pub(crate) server: Server,
}

#[derive(Debug, Args)]
pub(crate) struct SqlFlags {
    pub(crate) sql: String,
    #[arg(long, value_enum, default_value = "table")]
    pub(crate) format: OutputFormat,
    /// Read this data directory itself, whether or not a server is running on it
    #[arg(long, value_name = "DIR")]
    pub(crate) data: Option<PathBuf>,
    /// With --data, the memory for sorts, joins and aggregates
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    pub(crate) memory: ByteSize,
    #[command(flatten)]
    pub(crate) server: Server,
}

#[derive(Debug, Args)]
pub(crate) struct BlobFlags {
    pub(crate) table: TableName,
    pub(crate) column: String,
    /// One value for each key column
    #[arg(required = true, allow_negative_numbers = true)]
    pub(crate) key: Vec<String>,
    /// Only these bytes, as in HTTP: 0-1023, 1024- or -512
    #[arg(long, value_name = "FIRST-LAST", allow_hyphen_values = true, value_parser = blob::parse_range)]
    pub(crate) range: Option<String>,
    #[command(flatten)]
    pub(crate) server: Server,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum OutputFormat {
    Table,
    /// A text that starts like a spreadsheet formula gets an apostrophe before it
    Csv,
    /// Every text as it is
    RawCsv,
    Json,
}

#[derive(Debug, Args)]
pub(crate) struct StatusFlags {
    pub(crate) table: Option<TableName>,
    /// Exit with 3 if a table or source has a problem
    #[arg(long)]
    pub(crate) check: bool,
    /// Show the pools of the memory budget instead
    #[arg(long, conflicts_with_all = ["table", "check"])]
    pub(crate) memory: bool,
    #[command(flatten)]
    pub(crate) report: Report,
}

/// For a command that asks a server, and prints its answer.
#[derive(Debug, Args)]
pub(crate) struct Report {
    /// [default: table on a terminal, and for the list of all tables; otherwise json]
    #[arg(long, value_enum)]
    pub(crate) format: Option<ReportFormat>,
    #[command(flatten)]
    pub(crate) server: Server,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum ReportFormat {
    Table,
    Json,
}

#[derive(Debug, Args)]
pub(crate) struct Server {
    /// The server's address
    #[arg(long, env = "MEMWAL_URL", default_value = "http://127.0.0.1:8470")]
    pub(crate) url: reqwest::Url,
    /// The token to send
    #[arg(long, env = "MEMWAL_TOKEN", hide_env_values = true)]
    pub(crate) token: Option<String>,
    /// A PEM file with the authority of the server's certificate
    #[arg(long, env = "MEMWAL_CA_CERT", value_name = "FILE")]
    pub(crate) ca_cert: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub(crate) struct Directory {
    /// What holds the tables: a directory, s3://bucket/prefix, gs://bucket/prefix or az://container/prefix
    #[arg(
        long,
        env = "MEMWAL_DATA",
        value_name = "DIR",
        default_value = "./data"
    )]
    pub(crate) data: PathBuf,
}

fn examples(commands: &[&str]) -> String {
    format!("Examples:\n  {}", commands.join("\n  "))
}

fn parse_role(text: &str) -> serde_json::Result<Role> {
    serde_json::from_value(text.into())
}
