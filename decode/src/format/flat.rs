//! A fast path for the commonest JSON row: one object of scalars, with no escapes.
//!
//! It never decides that a row is bad. Whatever it does not know is left to the full parser.

use std::borrow::Cow;

use super::word::Word;
use crate::{MAX_VALUES_PER_ROW, Value};

struct Scanner<'a> {
    text: &'a str,
    at: usize,
}

/// Appends the fields of the object that `text` starts with, and returns the object's length.
#[inline]
pub(crate) fn read_row<'a>(
    text: &'a str,
    fields: &mut Vec<(Cow<'a, str>, Value<'a>)>,
) -> Option<usize> {
    let mut scanner = Scanner { text, at: 0 };
    let mut opening = b'{';
    while scanner.next_mark()? == opening && fields.len() + 1 < MAX_VALUES_PER_ROW {
        (scanner.next_mark()? == b'"').then_some(())?;
        let name = Cow::Borrowed(scanner.rest_of_string()?);
        (scanner.next_mark()? == b':').then_some(())?;
        match scanner.next_mark()? {
            b'"' => fields.push((name, Value::Quoted(scanner.rest_of_string()?.into()))),
            b'-' | b'0'..=b'9' => fields.push((name, Value::Number(scanner.rest_of_number()?))),
            b't' => fields.push((name, scanner.word("rue", Value::Bool(true))?)),
            b'f' => fields.push((name, scanner.word("alse", Value::Bool(false))?)),
            b'n' => fields.push((name, scanner.word("ull", Value::Null)?)),
            _ => return None,
        }
        opening = b',';
    }
    (opening == b',' && text.as_bytes()[scanner.at - 1] == b'}').then_some(scanner.at)
}

impl<'a> Scanner<'a> {
    /// Takes the next byte that is not white space.
    #[inline(always)]
    fn next_mark(&mut self) -> Option<u8> {
        loop {
            let byte = *self.text.as_bytes().get(self.at)?;
            self.at += 1;
            if !matches!(byte, b' ' | b'\t' | b'\n' | b'\r') {
                return Some(byte);
            }
        }
    }

    #[inline(always)]
    fn rest_of_string(&mut self) -> Option<&'a str> {
        let (bytes, start) = (self.text.as_bytes(), self.at);
        let stops = |word: Word| word.equal(b'"') | word.equal(b'\\') | word.below(b' ');
        let end = start + Word::find(bytes.get(start..)?, stops)?;
        self.at = end + 1;
        self.text.get(start..end).filter(|_| bytes[end] == b'"')
    }

    #[inline(always)]
    fn rest_of_number(&mut self) -> Option<&'a str> {
        let (bytes, start) = (self.text.as_bytes(), self.at - 1);
        let first = start + usize::from(bytes[start] == b'-');
        self.at = first;
        if self.digits()? > 1 && bytes[first] == b'0' {
            return None;
        }
        if self.takes(b".") {
            self.digits()?;
        }
        if self.takes(b"eE") {
            self.takes(b"+-");
            self.digits()?;
        }
        self.text.get(start..self.at)
    }

    /// Takes one or more digits, and returns how many.
    #[inline(always)]
    fn digits(&mut self) -> Option<usize> {
        let rest = self.text.as_bytes().get(self.at..)?;
        let count = rest.iter().position(|byte| !byte.is_ascii_digit())?;
        self.at += count;
        (count > 0).then_some(count)
    }

    #[inline(always)]
    fn takes<const N: usize>(&mut self, one_of: &[u8; N]) -> bool {
        let next = self.text.as_bytes().get(self.at);
        let is_there = next.is_some_and(|next| one_of.iter().any(|byte| byte == next));
        self.at += usize::from(is_there);
        is_there
    }

    fn word(&mut self, rest: &str, value: Value<'a>) -> Option<Value<'a>> {
        let is_there = self.text.get(self.at..)?.starts_with(rest);
        self.at += rest.len();
        is_there.then_some(value)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::{Limits, parse_json};

    #[test]
    fn whatever_it_reads_the_full_parser_reads_the_same() {
        let row =
            r#"{"a": -10.5e+3, "name is long":"é, and more","t":true ,"f":false,"n":null,"z":0}"#;
        let (mut random, mut agreed) = (StdRng::seed_from_u64(0), 0);
        for _ in 0..20_000 {
            let mut letters: Vec<_> = row.chars().collect();
            let at = random.random_range(0..letters.len());
            letters[at] = *[
                '"', '\\', '\n', ' ', '0', '-', '.', 'e', ',', ':', '}', '{', '[', 'é',
            ]
            .choose(&mut random)
            .unwrap();
            let text = String::from_iter(letters);
            let mut fields = Vec::new();
            if let Some(length) = read_row(&text, &mut fields) {
                // The space keeps the text from the fast path.
                let padded = format!(" {}", &text[..length]);
                let parsed = parse_json(padded.as_bytes(), &Limits::default());
                assert_eq!(parsed.unwrap(), Value::Object(fields), "{text}");
                agreed += 1;
            }
        }
        assert!(agreed > 2000);
    }
}
