//! Makes messages safe and helpful to show. Serde's errors are only text, so the tests pin its wording.

/// Control characters in users' text must not reach a terminal.
pub(crate) fn printable(text: &str) -> String {
    let escape = |next: char| match next.is_control() {
        true => next.escape_debug().to_string(),
        false => next.into(),
    };
    text.chars().map(escape).collect()
}

/// Serde quotes a value that it refuses, which may be a token in the wrong place.
pub(crate) fn without_value(message: &str) -> String {
    let kinds = ["invalid type", "invalid value", "unknown variant"];
    let kind = kinds.into_iter().find(|kind| message.starts_with(kind));
    match (kind, message.rsplit_once(", expected ")) {
        (Some(kind), Some((_, expected))) => format!("{kind}, expected {expected}"),
        _ => message.into(),
    }
}

/// Serde reports "unknown field `x`, expected one of `a`, `b`". This names the nearest field or
/// variant instead, if it is near enough to be meant.
pub(crate) fn with_suggestion(message: &str) -> String {
    if let Some((problem, expected)) = message.split_once(", expected ")
        && let Some((_, unknown)) = problem
            .split_once("unknown field `")
            .or(problem.split_once("unknown variant `"))
    {
        let unknown = unknown.trim_end_matches('`');
        let known = expected.split('`').skip(1).step_by(2);
        let distance = |known: &&str| strsim::damerau_levenshtein(&unknown.to_lowercase(), known);
        let is_near = |known: &&str| 3 * distance(known) <= unknown.len().max(known.len());
        if let Some(nearest) = known.filter(is_near).min_by_key(distance) {
            return format!("{problem}; did you mean `{nearest}`?");
        }
    }
    message.into()
}

#[cfg(test)]
mod tests {
    use serde::de::value::Error;
    use serde::de::{Error as _, Unexpected};

    use super::*;

    #[test]
    fn no_refused_value_is_shown() {
        for error in [
            Error::invalid_type(Unexpected::Str("secret"), &"`read`"),
            Error::invalid_value(Unexpected::Str("secret"), &"`read`"),
            Error::unknown_variant("secret", &["read"]),
        ] {
            let shown = without_value(&error.to_string());
            assert!(
                shown.ends_with(", expected `read`") && !shown.contains("secret"),
                "{shown}"
            );
        }
    }

    #[test]
    fn only_a_near_field_is_suggested() {
        let shown =
            |field| with_suggestion(&Error::unknown_field(field, &["data", "listen"]).to_string());
        assert_eq!(
            shown("listne"),
            "unknown field `listne`; did you mean `listen`?"
        );
        assert_eq!(
            shown("port"),
            "unknown field `port`, expected `data` or `listen`"
        );
    }
}
