//! `memwal check` and `memwal repair`.

use memwal_storage::{Storage, TableName};
use memwal_table::Error;
use memwal_table::fsck::{self, SET_ASIDE_DIR};

use super::terminal::{ask, print};
use crate::Failure;
use crate::messages::printable;

/// A repair can uncover further damage. More rounds than this mean that the repairs do not hold.
const MAX_ROUNDS: usize = 100;

pub(crate) async fn check(storage: &Storage, only: Option<TableName>) -> Result<(), Failure> {
    let names = match &only {
        Some(name) => vec![name.clone()],
        None => storage.table_names().await?,
    };
    let mut unsound = 0;
    for name in &names {
        let problems = match fsck::check(storage, name).await {
            Ok(faults) => faults
                .iter()
                .map(|fault| fault.problem().to_owned())
                .collect(),
            Err(Error::NotFound) if only.is_none() => continue,
            Err(error @ Error::NotFound) => return Err(about(name, error)),
            Err(error) => vec![format!("cannot be checked: {error}")],
        };
        unsound += usize::from(!problems.is_empty());
        problems.iter().try_for_each(|problem| say(name, problem))?;
        if problems.is_empty() {
            say(name, "sound")?;
        }
    }
    match unsound {
        0 => Ok(()),
        _ => Err(format!(
            "tables with faults: {unsound}; `memwal repair TABLE` says what mending one would lose"
        )
        .into()),
    }
}

pub(crate) async fn repair(
    storage: &Storage,
    name: &TableName,
    is_agreed: bool,
) -> Result<(), Failure> {
    for round in 0..MAX_ROUNDS {
        let faults = fsck::check(storage, name)
            .await
            .map_err(|error| about(name, error))?;
        if faults.is_empty() {
            if round > 0 {
                let dir = storage.table_dir(name);
                let advice = format!("if a server is running, go on with `memwal resume {name}`");
                let text = format!("the old files are in /{dir}/{SET_ASIDE_DIR}; {advice}");
                say(name, &text)?;
            }
            return say(name, "sound");
        }
        for fault in &faults {
            say(name, fault.problem())?;
            if let Some(loss) = fault.loss() {
                print(format!("  lost: {loss}\n"))?;
            }
        }
        if faults.iter().any(|fault| fault.loss().is_none()) {
            let problem =
                "this memwal cannot repair that; upgrade if it says so, or restore a backup";
            return Err(about(name, problem));
        }
        if !is_agreed && !ask("Set the damaged files aside, and lose that? [y/N] ")? {
            return Err(about(name, "not repaired"));
        }
        fsck::repair(storage, name, &faults)
            .await
            .map_err(|error| about(name, error))?;
    }
    let problem = "it still has faults; is something else writing to it?";
    Err(about(name, problem))
}

fn say(name: &TableName, text: &str) -> Result<(), Failure> {
    print(format!("{name}: {}\n", printable(text)))
}

fn about(name: &TableName, problem: impl std::fmt::Display) -> Failure {
    format!("table `{name}`: {problem}").into()
}
