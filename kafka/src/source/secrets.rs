//! Keeps passwords out of messages.

const SECRET_WORDS: [&str; 6] = [
    "password",
    "passphrase",
    "secret",
    "key.pem",
    "jaas",
    "oauthbearer.config",
];

/// The secret values of one source.
#[derive(Clone, Default)]
pub(crate) struct Secrets(Vec<String>);

impl Secrets {
    pub(crate) fn note_property(&mut self, key: &str, value: &str) {
        if SECRET_WORDS.iter().any(|word| key.contains(word)) && !value.is_empty() {
            self.0.push(value.into());
        }
    }

    pub(crate) fn redact(&self, message: impl std::fmt::Display) -> String {
        self.0.iter().fold(message.to_string(), |message, secret| {
            message.replace(secret, "***")
        })
    }
}

/// Replaces each `${NAME}` with that environment variable.
pub fn expand_variables(text: &str) -> Result<String, String> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${")
        && let Some((name, after)) = after.split_once('}')
    {
        let value = std::env::var(name)
            .map_err(|_| format!("the environment variable `{name}` is not set"))?;
        expanded.extend([before, &value]);
        rest = after;
    }
    Ok(expanded + rest)
}
