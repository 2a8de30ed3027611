//! The properties that librdkafka gets: our defaults, the source's own, and those that cannot be changed.

use std::collections::BTreeMap;

use rdkafka::ClientConfig;
use serde_json::Value as Json;

use super::secrets::Resolver;

/// Exactly-once delivery rests on these.
const FIXED: [(&str, &str); 5] = [
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("enable.partition.eof", "false"),
    ("auto.offset.reset", "error"),
    ("isolation.level", "read_committed"),
];
/// The beginnings of the properties that load a library, run a command, send a signal or start a server.
const PRIVILEGED: [&str; 6] = [
    "plugin.",
    "ssl.engine.",
    "ssl.providers",
    "sasl.kerberos.",
    "internal.",
    "test.",
];
const NAMING_A_FILE: [&str; 3] = [".location", ".file", ".path"];
/// As the location of CA certificates, it has librdkafka look in the usual places.
const PROBE: &str = "probe";

/// TOML reads an unquoted `sasl.username` as a table within a table.
pub(super) fn flatten<'a>(
    prefix: &str,
    properties: impl IntoIterator<Item = (&'a String, &'a Json)>,
    flat: &mut BTreeMap<String, String>,
) {
    for (key, value) in properties {
        let key = format!("{prefix}{key}");
        match value {
            Json::Object(inner) => flatten(&format!("{key}."), inner, flat),
            Json::String(text) => drop(flat.insert(key, text.clone())),
            other => drop(flat.insert(key, other.to_string())),
        }
    }
}

pub(super) fn client_config(
    given: BTreeMap<String, String>,
    memory_bytes: usize,
    resolver: &mut Resolver<'_>,
) -> Result<ClientConfig, String> {
    let queue_kilobytes = (memory_bytes / 32).min(32 << 20) >> 10;
    let mut client = ClientConfig::new();
    client
        .set("client.id", "memwal")
        .set("queued.max.messages.kbytes", queue_kilobytes.to_string())
        // The default of a second leaves the queue empty for most of that second.
        .set("fetch.queue.backoff.ms", "2")
        .set("reconnect.backoff.max.ms", "2000");
    for (key, value) in given {
        let value = resolve(&key, &value, resolver)?;
        // librdkafka takes a topic's properties with this prefix too.
        let name = key.strip_prefix("topic.").unwrap_or(&key);
        if FIXED
            .iter()
            .any(|fixed| fixed.0 == name && fixed.1 != value)
        {
            return Err(format!(
                "the property `{key}` cannot be changed; see `start` and `on_lost_offsets`"
            ));
        }
        client.set(key, value);
    }
    let mut defaults = Vec::new();
    // After a crash, the dead member holds its partitions for this long. In the newer protocol the broker decides.
    let protocol = client.get("group.protocol");
    if protocol.is_none_or(|protocol| protocol.eq_ignore_ascii_case("classic")) {
        defaults.extend([
            ("session.timeout.ms", "6000"),
            ("heartbeat.interval.ms", "1000"),
        ]);
    }
    // The bundled OpenSSL does not know where this system keeps its CA certificates.
    let has_ca_variable = ["SSL_CERT_FILE", "SSL_CERT_DIR"]
        .iter()
        .any(|name| std::env::var_os(name).is_some());
    for (location, pem) in [
        ("ssl.ca.location", "ssl.ca.pem"),
        ("https.ca.location", "https.ca.pem"),
    ] {
        if !has_ca_variable && client.get(pem).is_none() {
            defaults.push((location, PROBE));
        }
    }
    for (key, value) in defaults.into_iter().chain(FIXED) {
        if client.get(key).is_none() {
            client.set(key, value);
        }
    }
    Ok(client)
}

fn resolve(key: &str, value: &str, resolver: &mut Resolver<'_>) -> Result<String, String> {
    if PRIVILEGED.iter().any(|start| key.starts_with(start)) {
        resolver.check_from_file(key)?;
    }
    if key == "sasl.oauthbearer.metadata.authentication.type" && value != "none" {
        resolver.check_machine_identity(key)?;
    }
    let is_probe = key.ends_with(".ca.location") && value == PROBE;
    match NAMING_A_FILE.iter().any(|end| key.ends_with(end)) && !is_probe {
        true => resolver.file(key, value),
        false => resolver.property(key, value),
    }
}
