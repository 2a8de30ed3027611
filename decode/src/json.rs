//! Reads JSON and NDJSON into values.

use std::borrow::Cow;

use jiter::{Jiter, JiterError, Peek};

use crate::{Error, Limits, MAX_VALUES_PER_ROW, Value};

/// Parses a document that holds exactly one JSON value.
pub fn parse_json<'a>(bytes: &'a [u8], limits: &Limits) -> Result<Value<'a>, Error> {
    let mut parser = Parser::new(bytes, limits)?;
    let value = parser.next_row().map_err(|stop| parser.explain(stop))?;
    let end = parser.reader.finish();
    end.map_err(|error| parser.explain(error.into()))?;
    Ok(value)
}

/// Calls `visit` with each row of one array of rows, or of rows that follow one another.
pub(crate) fn for_each_row(
    bytes: &[u8],
    limits: &Limits,
    mut visit: impl FnMut(&Value<'_>) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut parser = Parser::new(bytes, limits)?;
    let visited = parser.rows(&mut visit);
    visited.map_err(|stop| parser.explain(stop))
}

enum Stop {
    Syntax(JiterError),
    Refused(Error),
}

impl From<JiterError> for Stop {
    fn from(error: JiterError) -> Self {
        Self::Syntax(error)
    }
}

struct Parser<'a> {
    text: &'a str,
    reader: Jiter<'a>,
    max_nesting: usize,
    values_in_row: usize,
}

impl<'a> Parser<'a> {
    fn new(bytes: &'a [u8], limits: &Limits) -> Result<Self, Error> {
        let text = std::str::from_utf8(bytes)
            .map_err(|error| Error::Malformed(format!("JSON must be UTF-8: {error}")))?;
        let text = text.trim_start_matches('\u{feff}');
        Ok(Self {
            text,
            reader: Jiter::new(text.as_bytes()),
            max_nesting: limits.nesting,
            values_in_row: 0,
        })
    }

    fn rows(
        &mut self,
        visit: &mut impl FnMut(&Value<'_>) -> Result<(), Error>,
    ) -> Result<(), Stop> {
        if self.reader.peek().is_ok_and(|first| first == Peek::Array) {
            let mut next = self.reader.known_array()?;
            while next.is_some() {
                visit(&self.next_row()?).map_err(Stop::Refused)?;
                next = self.reader.array_step()?;
            }
            return Ok(self.reader.finish()?);
        }
        while self.reader.peek().is_ok() {
            visit(&self.next_row()?).map_err(Stop::Refused)?;
        }
        Ok(())
    }

    fn next_row(&mut self) -> Result<Value<'a>, Stop> {
        self.values_in_row = 0;
        self.value(0)
    }

    fn value(&mut self, depth: usize) -> Result<Value<'a>, Stop> {
        self.values_in_row += 1;
        if depth > self.max_nesting || self.values_in_row > MAX_VALUES_PER_ROW {
            return Err(Stop::Refused(Error::TooLarge(format!(
                "a row may nest {} deep and hold {MAX_VALUES_PER_ROW} values",
                self.max_nesting
            ))));
        }
        let text = self.text;
        Ok(match self.reader.peek()? {
            Peek::Null => self.reader.known_null().map(|()| Value::Null)?,
            flag @ (Peek::True | Peek::False) => Value::Bool(self.reader.known_bool(flag)?),
            Peek::String => Value::Quoted(rebind(text, self.reader.known_str()?)),
            Peek::Array => {
                let mut items = Vec::new();
                let mut next = self.reader.known_array()?;
                while next.is_some() {
                    items.push(self.value(depth + 1)?);
                    next = self.reader.array_step()?;
                }
                Value::List(items)
            }
            Peek::Object => {
                let mut fields = Vec::with_capacity(if depth == 0 { 16 } else { 0 });
                let mut next = self.reader.known_object()?.map(|name| rebind(text, name));
                while let Some(name) = next {
                    fields.push((name, self.value(depth + 1)?));
                    next = self.reader.next_key()?.map(|name| rebind(text, name));
                }
                Value::Object(fields)
            }
            first => {
                let start = self.reader.current_index();
                self.reader.known_number_bytes(first)?;
                Value::Number(&text[start..self.reader.current_index()])
            }
        })
    }

    fn explain(&self, stop: Stop) -> Error {
        match stop {
            Stop::Refused(error) => error,
            Stop::Syntax(error) => {
                let place = self.reader.error_position(error.index);
                Error::Malformed(format!("invalid JSON: {} at {place}", error.error_type))
            }
        }
    }
}

/// The reader lends a string only until its next call. One without escapes lies in the document,
/// and can be borrowed from there instead.
#[inline]
fn rebind<'a>(document: &'a str, lent: &str) -> Cow<'a, str> {
    let start = (lent.as_ptr() as usize).wrapping_sub(document.as_ptr() as usize);
    match document.get(start..start.saturating_add(lent.len())) {
        Some(same) => Cow::Borrowed(same),
        None => Cow::Owned(lent.to_owned()),
    }
}
