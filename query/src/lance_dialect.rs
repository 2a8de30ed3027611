//! Rewrites an expression's text into what Lance's planner takes. There is no I/O here.

use std::any::TypeId;

use datafusion::sql::sqlparser::dialect::{Dialect, GenericDialect, Precedence};
use datafusion::sql::sqlparser::parser::{Parser, ParserError, ParserOptions};
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};

use crate::Result;
use crate::error::invalid;
use crate::json::{self, is_operator};
use crate::sql::literals;

/// Lance knows no JSON operators, and rounds long numbers.
pub(crate) fn for_lance(text: &str) -> Result<String> {
    let needs_rewriting = |token: &Token| match token {
        // Some integers are long only with a sign.
        Token::Number(digits, _) => literals::is_long(&format!("-{digits}")),
        other => is_operator(other),
    };
    let tokens = Tokenizer::new(&FilterDialect, text).tokenize();
    if !tokens.is_ok_and(|tokens| tokens.iter().any(needs_rewriting)) {
        return Ok(text.into());
    }
    let parse = || {
        // Strings keep their escapes, so that they are printed as they were written.
        let parser =
            Parser::new(&FilterDialect).with_options(ParserOptions::new().with_unescape(false));
        let mut parser = parser.try_with_sql(text)?;
        let expr = parser.parse_expr()?;
        parser.expect_token(&Token::EOF).map(|_| expr)
    };
    let mut expr = parse().map_err(|error| invalid(error.to_string()))?;
    json::operators_to_calls(&mut expr);
    literals::cast_long_numbers(&mut expr);
    Ok(expr.to_string())
}

/// Lance's dialect, in which the JSON operators bind more tightly than any other but `::`.
#[derive(Debug)]
struct FilterDialect;

impl Dialect for FilterDialect {
    fn dialect(&self) -> TypeId {
        GenericDialect.dialect()
    }

    fn is_identifier_start(&self, sign: char) -> bool {
        GenericDialect.is_identifier_start(sign)
    }

    fn is_identifier_part(&self, sign: char) -> bool {
        GenericDialect.is_identifier_part(sign)
    }

    fn is_delimited_identifier_start(&self, sign: char) -> bool {
        sign == '`'
    }

    fn supports_bitwise_shift_operators(&self) -> bool {
        true
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<std::result::Result<u8, ParserError>> {
        is_operator(&parser.peek_token_ref().token)
            .then(|| Ok(self.prec_value(Precedence::DoubleColon) - 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operators_in_a_filter_become_calls_and_all_else_stays() {
        let filter = r#"1 = `a b`->'x'->>0 AND name <> 'it''s -> \' AND tag = "t""#;
        let expected = r#"1 = json_as_text(json_get_json(`a b`, 'x'), 0) AND name <> 'it''s -> \' AND tag = "t""#;
        assert_eq!(for_lance(filter).unwrap(), expected);
        assert!(for_lance("a->>'x' = 'y' trailing").is_err());
    }
}
