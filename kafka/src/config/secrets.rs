//! What a source's settings take from the server's environment, and keeping its secrets out of messages.

use serde::Deserialize;

/// A property or a header is secret if its name has one of these.
const IN_SECRET_PROPERTIES: [&str; 6] = [
    "password",
    "passphrase",
    "secret",
    "key.pem",
    "jaas",
    "oauthbearer.config",
];
const IN_SECRET_HEADERS: [&str; 6] = ["password", "secret", "auth", "cookie", "key", "token"];

/// What the sources that requests define may take from the server. They can send it to any address.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Allowed {
    variables: Vec<String>,
    files: Vec<String>,
    /// The cloud credentials of the machine, pod or process.
    machine_identity: bool,
}

/// The secret values of one source.
#[derive(Clone, Default)]
pub(crate) struct Secrets(Vec<String>);

impl Secrets {
    pub(crate) fn redact(&self, message: impl std::fmt::Display) -> String {
        let secrets = self.0.iter().filter(|secret| !secret.is_empty());
        secrets.fold(message.to_string(), |message, secret| {
            message.replace(secret, "***")
        })
    }
}

/// Turns the text of settings into their values, and collects the secrets among them.
pub(crate) struct Resolver<'a> {
    /// `None` for a source of the configuration file, which is trusted and is not stored.
    allowed: Option<&'a Allowed>,
    secrets: Secrets,
}

impl<'a> Resolver<'a> {
    pub(crate) fn new(allowed: Option<&'a Allowed>) -> Self {
        let secrets = Secrets::default();
        Self { allowed, secrets }
    }

    pub(crate) fn into_secrets(mut self) -> Secrets {
        // Longest first, or one that is a part of another would leave the rest of that visible.
        self.secrets
            .0
            .sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        self.secrets
    }

    pub(crate) fn text(&mut self, text: &str) -> Result<String, String> {
        let Some(allowed) = self.allowed else {
            return expand_variables(text);
        };
        if password_in_url(text).is_some_and(|password| !is_one_variable(password)) {
            return Err(would_be_stored("the password of a URL"));
        }
        expand(text, |name| {
            if !allowed.variables.iter().any(|listed| listed == name) {
                return Err(not_allowed(
                    &format!("the variable `{name}`"),
                    "list it in `variables`",
                ));
            }
            let value = variable(name)?;
            self.secrets.0.push(value.clone());
            Ok(value)
        })
    }

    pub(crate) fn secret(&mut self, setting: &str, text: &str) -> Result<String, String> {
        if self.allowed.is_some() && !is_one_variable(text) {
            return Err(would_be_stored(&format!("the secret in `{setting}`")));
        }
        let value = self.text(text)?;
        self.secrets.0.push(value.clone());
        Ok(value)
    }

    pub(crate) fn property(&mut self, name: &str, text: &str) -> Result<String, String> {
        self.named(name, text, &IN_SECRET_PROPERTIES)
    }

    pub(crate) fn header(&mut self, name: &str, text: &str) -> Result<String, String> {
        self.named(name, text, &IN_SECRET_HEADERS)
    }

    fn named(&mut self, name: &str, text: &str, secret_words: &[&str]) -> Result<String, String> {
        let lowered = name.to_ascii_lowercase();
        match secret_words.iter().any(|word| lowered.contains(word)) {
            true => self.secret(name, text),
            false => self.text(text),
        }
    }

    /// The path of a file that the source may read.
    pub(crate) fn file(&mut self, setting: &str, text: &str) -> Result<String, String> {
        let path = self.text(text)?;
        if self
            .allowed
            .is_some_and(|allowed| !allowed.files.contains(&path))
        {
            return Err(not_allowed(
                &format!("the file `{text}` in `{setting}`"),
                "list it in `files`",
            ));
        }
        Ok(path)
    }

    pub(crate) fn check_machine_identity(&self, setting: &str) -> Result<(), String> {
        if self
            .allowed
            .is_some_and(|allowed| !allowed.machine_identity)
        {
            return Err(not_allowed(
                &format!("`{setting}`"),
                "set `machine_identity = true`",
            ));
        }
        Ok(())
    }

    pub(crate) fn check_from_file(&self, property: &str) -> Result<(), String> {
        match self.allowed {
            Some(_) => Err(format!(
                "only the config file may set the property `{property}`"
            )),
            None => Ok(()),
        }
    }
}

fn not_allowed(what: &str, remedy: &str) -> String {
    format!("{what} is not allowed; {remedy}, under `[sources]` in the config file")
}

fn would_be_stored(what: &str) -> String {
    format!("{what} would be stored; name an environment variable in its place, as `${{NAME}}`")
}

fn is_one_variable(text: &str) -> bool {
    let name = text
        .strip_prefix("${")
        .and_then(|rest| rest.strip_suffix('}'));
    name.is_some_and(|name| !name.contains('}'))
}

fn password_in_url(text: &str) -> Option<&str> {
    let (credentials, _) = text.split_once(':')?.1.rsplit_once('@')?;
    Some(credentials.split_once(':')?.1)
}

fn variable(name: &str) -> Result<String, String> {
    std::env::var(name).map_err(|_| format!("the environment variable `{name}` is not set"))
}

/// Replaces each `${NAME}` with that environment variable.
pub fn expand_variables(text: &str) -> Result<String, String> {
    expand(text, variable)
}

fn expand(
    text: &str,
    mut value_of: impl FnMut(&str) -> Result<String, String>,
) -> Result<String, String> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${")
        && let Some((name, after)) = after.split_once('}')
    {
        expanded.extend([before, &value_of(name)?]);
        rest = after;
    }
    Ok(expanded + rest)
}
