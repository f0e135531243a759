//! Adds the names of the command's options to the library's error messages.

use zk_mutex::Error;

use crate::exit::Failure;

/// A phrase in the library's error messages, and the options that it refers to.
const OPTION_HINTS: [(&str, &str); 12] = [
    ("connection string", "--hosts or ZK_HOSTS"),
    ("speaks plain text", "--hosts or ZK_HOSTS"),
    ("the session timeout", "--session-timeout"),
    ("the connect timeout", "--connect-timeout"),
    ("the label", "--label"),
    ("the digest", "--auth-file or ZK_AUTH"),
    ("SASL user", "--sasl-file or ZK_SASL"),
    ("choose `zookeeper-client`", "--backend or ZK_BACKEND"),
    ("expects TLS", "--tls-ca or ZK_TLS_CA"),
    ("the CA bundle", "--tls-ca or ZK_TLS_CA"),
    ("client certificate", "--tls-cert or ZK_TLS_CERT"),
    ("client key", "--tls-key or ZK_TLS_KEY"),
];

/// Appends the options that set the subject of `error`, which the library does not know.
pub fn add_option_hint(mut error: Error) -> Failure {
    if let Error::InvalidInput(message) | Error::PermissionDenied(message) | Error::Tls(message) =
        &mut error
    {
        if message.ends_with("verbatim credentials") {
            *message += r#", in the JSON form ["USER","PASSWORD"]"#;
        }
        let hints = OPTION_HINTS.iter();
        let matches = hints.filter_map(|(phrase, options)| Some((message.find(phrase)?, options)));
        if let Some((_, options)) = matches.min() {
            *message += &format!(" (see {options})");
        }
    }
    error.into()
}
