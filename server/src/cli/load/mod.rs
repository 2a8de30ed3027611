//! `memwal load`: files of any size, as a series of requests.
//!
//! A first pass over all the input chooses the types of new columns, so that no later row can
//! contradict them. The second sends it, one request at a time, so that the last row of a key wins.

mod input;
mod paths;
mod progress;
mod sender;

use arrow::datatypes::{DataType, Field, Schema};
use memwal_decode::{Inference, Limits, Parts, ReadOptions, joined};
use memwal_schema::{ColumnDefinition, Definition, extended};

use super::LoadFlags;
use crate::Failure;
use crate::process::exit;
use input::{Input, read_ahead};
use progress::Progress;
use sender::Sender;

pub(crate) async fn run(flags: LoadFlags) -> Result<(), Failure> {
    let options = ReadOptions::from_pairs(flags.read_options())?;
    let part_bytes = (flags.chunk_size.as_u64() as usize).max(1);
    super::serve::raise_open_files_limit();
    let mut inputs = Vec::new();
    for path in paths::expand(&flags.files)? {
        inputs.push(Input::open(&path)?);
    }
    let mut sender = Sender::new(&flags)?;
    let existing = sender.definition().await?;
    if existing.is_none() {
        inputs.iter_mut().try_for_each(Input::keep)?;
    }

    let known = existing.as_ref().map_or_else(Schema::empty, known_columns);
    let mut found = Schema::empty();
    let mut settled = Vec::new();
    let mut progress = Progress::new("reading", &inputs);
    for input in &inputs {
        let mut names = flags.key.clone();
        let others = found.fields().iter().map(|field| field.name());
        names.extend(others.filter(|name| !flags.key.contains(name)).cloned());
        let mut inference = Inference::for_table(&known, &names, &Limits::default());
        // A pipe can be read only once, so the server infers its types chunk by chunk.
        if input.can_be_read_again() && flags.op != "delete" {
            progress.start(input);
            let parts = input.parts(&options, part_bytes)?;
            survey(parts, &mut inference, &progress).map_err(|error| input.unread(error))?;
        }
        let inferred = inference.settled_options(&options);
        settled.push(inferred.map_err(|problem| input.unread(problem))?);
        found = joined(&found, &inference.finish());
    }
    drop(progress);
    // Infer from all paths together, since each has only one value of a column.
    let mut of_paths = Inference::for_table(&known, &[], &Limits::default());
    for input in &inputs {
        of_paths.observe_constants(&input.constants);
    }
    let found = extended(&found, &of_paths.finish());
    match &existing {
        None if found.fields().is_empty() => {
            return Err("the input has no values to create the table from".into());
        }
        None => sender.create(&found).await?,
        Some(definition) if definition.evolve == Some(true) && flags.op != "delete" => {
            sender.add_columns(&found, &known).await?
        }
        Some(_) => {}
    }

    let mut progress = Progress::new("writing", &inputs);
    let mut sent = Ok(());
    for (input, options) in inputs.iter().zip(&settled) {
        sent = send(input, options, part_bytes, &mut sender, &mut progress).await;
        if sent.is_err() {
            break;
        }
    }
    progress.summarise(&flags.table)?;
    let id = &sender.id;
    let advice = format!("to go on without writing a row twice, repeat the command with --id {id}");
    sent.map_err(|failure| exit::with_advice(&failure, &advice))?;
    progress.check_none_rejected()
}

fn survey(parts: Parts, inference: &mut Inference, progress: &Progress) -> Result<(), String> {
    for next in read_ahead(parts) {
        let (part, bytes_read) = next.map_err(|error| error.to_string())?;
        inference
            .observe_body(&part.body)
            .map_err(|error| input::with_file_line(error, &part).to_string())?;
        progress.reach(bytes_read);
    }
    Ok(())
}

async fn send(
    input: &Input,
    options: &ReadOptions,
    part_bytes: usize,
    sender: &mut Sender<'_>,
    progress: &mut Progress,
) -> Result<(), Failure> {
    let parts = input.parts(options, part_bytes)?;
    progress.start(input);
    for next in read_ahead(parts) {
        let (part, bytes_read) = next.map_err(|error| format!("{}: {error}", input.name))?;
        sender.send(part, &input.constants, progress).await?;
        progress.reach(bytes_read);
    }
    Ok(())
}

/// A type that memwal cannot parse is treated as a string, which implies no text format.
fn known_columns(definition: &Definition) -> Schema {
    let field = |column: &ColumnDefinition| {
        column
            .field()
            .unwrap_or_else(|_| Field::new(&column.name, DataType::Utf8, true))
    };
    Schema::new(definition.columns.iter().map(field).collect::<Vec<_>>())
}

impl LoadFlags {
    fn read_options(&self) -> [(&'static str, &Option<String>); 6] {
        [
            ("delimiter", &self.delimiter),
            ("header_line", &self.header_line),
            ("encoding", &self.encoding),
            ("decimal", &self.decimal),
            ("dates", &self.dates),
            ("epoch", &self.epoch),
        ]
    }
}
