//! The commands that add, show and remove Kafka sources.

use std::path::PathBuf;

use clap::Subcommand;
use reqwest::Method;

use super::{Report, examples};
use crate::Failure;
use crate::config::parse_toml;

#[derive(Debug, Subcommand)]
pub(crate) enum SourceCommand {
    /// Add a source, or change it
    #[command(after_help = examples(&["memwal source put orders orders.toml"]))]
    Put {
        name: String,
        /// A TOML file with the keys of a [[kafka]] section, or - for standard input
        file: PathBuf,
        #[command(flatten)]
        report: Report,
    },
    /// Show a source's status and definition
    #[command(after_help = examples(&["memwal source show orders"]))]
    Show {
        name: String,
        #[command(flatten)]
        report: Report,
    },
    /// Remove a source; its tables and offsets stay
    #[command(after_help = examples(&["memwal source delete orders"]))]
    Delete {
        name: String,
        #[command(flatten)]
        report: Report,
    },
}

pub(crate) async fn run(command: SourceCommand) -> Result<(), Failure> {
    let (method, name, body, report) = match command {
        SourceCommand::Put { name, file, report } => {
            let text = match file.as_os_str() == "-" {
                true => std::io::read_to_string(std::io::stdin()),
                false => std::fs::read_to_string(&file),
            };
            (Method::PUT, name, Some(parse_toml(&file, text)?), report)
        }
        SourceCommand::Show { name, report } => (Method::GET, name, None, report),
        SourceCommand::Delete { name, report } => (Method::DELETE, name, None, report),
    };
    report.send(method, &["sources", &name], body).await
}
