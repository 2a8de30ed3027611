//! Splits CSV text into records.
//!
//! The `csv` crate does not tell whether a field was quoted, and that is the only difference
//! between an empty string and a null.

use std::borrow::Cow;

use memchr::memchr;

use crate::Value;
use crate::format::word::Word;

#[derive(Clone, Debug, Default)]
pub(crate) struct Record<'a> {
    /// An unquoted field has lost the spaces around it, and is null if nothing is left.
    pub(super) cells: Vec<Value<'a>>,
    /// Where it starts in the text.
    pub(crate) start: usize,
    pub(super) follows_blank: bool,
    pub(super) flaw: Option<Flaw>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Flaw {
    /// The record runs to the end of the text.
    UnclosedQuote,
    TextAfterQuote,
    TooManyFields,
}

impl Record<'_> {
    /// The number of fields up to the last that is filled.
    pub(super) fn width(&self) -> usize {
        let is_filled = |cell: &Value<'_>| !matches!(cell, Value::Null);
        let last = self.cells.iter().rposition(is_filled);
        last.map_or(0, |last| last + 1)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Records<'a> {
    text: &'a str,
    at: usize,
    delimiter: u8,
    max_fields: usize,
    /// Whether the search for some closing quote ran to the end of the text.
    lacks_closing_quote: bool,
}

impl<'a> Records<'a> {
    pub(crate) fn new(text: &'a str, at: usize, delimiter: u8, max_fields: usize) -> Self {
        Self {
            text,
            at,
            delimiter,
            max_fields,
            lacks_closing_quote: false,
        }
    }

    pub(crate) fn position(&self) -> usize {
        self.at
    }

    /// Whether more text could change how the last record reads.
    pub(crate) fn has_reached_end(&self) -> bool {
        self.lacks_closing_quote || self.at == self.text.len()
    }

    /// Reads the next record that is not blank. False at the end.
    #[inline]
    pub(crate) fn read(&mut self, record: &mut Record<'a>) -> bool {
        record.follows_blank = false;
        while self.at < self.text.len() {
            self.read_any(record);
            if record.flaw.is_some() || record.width() > 0 {
                return true;
            }
            record.follows_blank = true;
        }
        false
    }

    /// Reads the next line if it has at most `most` fields, none of them padded or escaped. A null
    /// is `None`. Otherwise the position stays, for [`Self::read`].
    #[inline]
    pub(super) fn read_plain(
        &mut self,
        fields: &mut Vec<Option<&'a str>>,
        most: usize,
    ) -> Option<()> {
        let (text, bytes, delimiter, mut at) =
            (self.text, self.text.as_bytes(), self.delimiter, self.at);
        fields.clear();
        while fields.len() < most {
            let start = at;
            if *bytes.get(at)? == b'"' {
                at += memchr(b'"', &bytes[at + 1..])? + 2;
                fields.push(Some(text.get(start + 1..at - 1)?));
            } else {
                at += field_length(&bytes[at..], delimiter)?;
                let is_bare = at == start || (bytes[start] > b' ' && bytes[at - 1] > b' ');
                let field = text.get(start..at).filter(|_| is_bare)?;
                fields.push((at > start).then_some(field));
            }
            self.at = match bytes[at..] {
                [next, ..] if next == delimiter => {
                    at += 1;
                    continue;
                }
                [b'\n', ..] => at + 1,
                [b'\r', b'\n', ..] => at + 2,
                _ => return None,
            };
            return Some(());
        }
        None
    }

    #[inline]
    fn read_any(&mut self, record: &mut Record<'a>) {
        let bytes = self.text.as_bytes();
        record.cells.clear();
        (record.start, record.flaw) = (self.at, None);
        loop {
            self.skip_spaces();
            let cell = match bytes.get(self.at) {
                Some(b'"') => self.quoted(&mut record.flaw),
                _ => self.unquoted(),
            };
            if record.cells.len() < self.max_fields {
                record.cells.push(cell);
            } else if cell != Value::Null {
                record.flaw.get_or_insert(Flaw::TooManyFields);
            }
            match bytes[self.at..] {
                [] => return,
                [b'\r', b'\n', ..] => return self.at += 2,
                [b'\r' | b'\n', ..] => return self.at += 1,
                _ => self.at += 1,
            }
        }
    }

    #[inline]
    fn is_space(&self, byte: u8) -> bool {
        (byte == b' ' || byte == b'\t') && byte != self.delimiter
    }

    #[inline]
    fn ends_field(&self, byte: u8) -> bool {
        byte == self.delimiter || byte == b'\n' || byte == b'\r'
    }

    #[inline]
    fn skip_spaces(&mut self) {
        let bytes = self.text.as_bytes();
        while bytes.get(self.at).is_some_and(|byte| self.is_space(*byte)) {
            self.at += 1;
        }
    }

    #[inline]
    fn unquoted(&mut self) -> Value<'a> {
        let (bytes, start) = (self.text.as_bytes(), self.at);
        let rest = &bytes[start..];
        let length = rest.iter().position(|byte| self.ends_field(*byte));
        self.at = length.map_or(bytes.len(), |length| start + length);
        let mut end = self.at;
        while end > start && self.is_space(bytes[end - 1]) {
            end -= 1;
        }
        if end == start {
            return Value::Null;
        }
        Value::Cell(Cow::Borrowed(&self.text[start..end]))
    }

    fn quoted(&mut self, flaw: &mut Option<Flaw>) -> Value<'a> {
        let (bytes, opening) = (self.text.as_bytes(), self.at);
        let (mut from, mut has_escapes) = (opening + 1, false);
        let closing = loop {
            match memchr(b'"', &bytes[from..]).map(|found| from + found) {
                Some(quote) if bytes.get(quote + 1) == Some(&b'"') => {
                    (from, has_escapes) = (quote + 2, true)
                }
                closing => break closing,
            }
        };
        self.lacks_closing_quote |= closing.is_none();
        self.at = closing.map_or(bytes.len(), |closing| closing + 1);
        self.skip_spaces();
        let is_closed = bytes.get(self.at).is_none_or(|byte| self.ends_field(*byte));
        if let Some(closing) = closing.filter(|_| is_closed) {
            let inner = &self.text[opening + 1..closing];
            return Value::Cell(if has_escapes {
                inner.replace("\"\"", "\"").into()
            } else {
                inner.into()
            });
        }
        // Most programs that write tabs never quote, so there a stray quote is part of the text.
        if self.delimiter == b'\t' {
            self.at = opening;
            return self.unquoted();
        }
        if closing.is_none() {
            *flaw = Some(Flaw::UnclosedQuote);
            return Value::Null;
        }
        // The quote that seemed to close this field may open one in a later line, which is not bad.
        *flaw = Some(Flaw::TextAfterQuote);
        self.at = opening;
        self.unquoted()
    }
}

/// The bytes before the first delimiter or line end.
#[inline(always)]
fn field_length(bytes: &[u8], delimiter: u8) -> Option<usize> {
    let stops = |word: Word| word.equal(delimiter) | word.equal(b'\n') | word.equal(b'\r');
    Word::find(bytes, stops)
}
