//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{Args, Parser, Subcommand, ValueEnum};
use memwal_table::TableName;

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
    Serve(ServeFlags),
    /// Run a read-only SQL query
    Sql(SqlFlags),
    #[command(flatten)]
    Client(ClientCommand),
}

/// The defaults are applied in `config`, after the file has had its say.
#[derive(Debug, Args)]
pub(crate) struct ServeFlags {
    /// The directory that holds the tables [default: ./data]
    #[arg(long, env = "MEMWAL_DATA", value_name = "DIR")]
    pub(crate) data: Option<PathBuf>,
    /// The address to listen on; port 0 takes a free one [default: 127.0.0.1:8470]
    #[arg(long, env = "MEMWAL_LISTEN", value_name = "ADDR")]
    pub(crate) listen: Option<String>,
    /// A TOML file with settings, tables and Kafka sources
    #[arg(long, env = "MEMWAL_CONFIG", value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// The budget for all buffers, indexes and caches [default: 1GiB]
    #[arg(long, env = "MEMWAL_MEMORY", value_name = "SIZE")]
    pub(crate) memory: Option<ByteSize>,
    /// How long a file stays after nothing refers to it, for readers elsewhere [default: 60s]
    #[arg(long, env = "MEMWAL_GC_GRACE", value_name = "TIME", value_parser = humantime::parse_duration)]
    pub(crate) gc_grace: Option<Duration>,
    /// Read every Kafka source to its current end, sync, and exit
    #[arg(long, env = "MEMWAL_UNTIL_CAUGHT_UP")]
    pub(crate) until_caught_up: bool,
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

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum OutputFormat {
    Table,
    /// A text that starts like a spreadsheet formula gets an apostrophe before it
    Csv,
    /// Every text as it is
    RawCsv,
    Json,
}

#[derive(Debug, Subcommand)]
pub(crate) enum ClientCommand {
    /// Show all tables and sources, or one table in full
    Status {
        table: Option<TableName>,
        #[command(flatten)]
        server: Server,
    },
    /// Wait until every acknowledged write is in the base table
    Sync(OneTable),
    /// Sync, compact, catch up indexes and collect garbage
    Optimize(OneTable),
    /// Try a source's dead letters again
    Replay {
        /// The source's name
        source: String,
        #[command(flatten)]
        server: Server,
    },
}

#[derive(Debug, Args)]
pub(crate) struct OneTable {
    pub(crate) table: TableName,
    #[command(flatten)]
    pub(crate) server: Server,
}

#[derive(Debug, Args)]
pub(crate) struct Server {
    /// The server's address
    #[arg(long, env = "MEMWAL_URL", default_value = "http://127.0.0.1:8470")]
    pub(crate) url: reqwest::Url,
}
