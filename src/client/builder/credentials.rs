//! Validates user names and passwords.
//!
//! A server accepts any digest credentials as some identity, and the nodes that this identity
//! creates then exclude the intended account. So credentials that contain syntax from a
//! configuration file are rejected. No error message quotes a credential.

use crate::connection::{Credentials, Settings};

/// The server copies the user name into the ACL of each node that the client creates.
const MAX_USER_BYTES: usize = 1024;

/// Checks the digest and SASL credentials. With `is_verbatim`, checks only the hard limits.
pub(super) fn validate_credentials(settings: &Settings, is_verbatim: bool) -> Result<(), String> {
    for (scheme, credentials) in [("digest", &settings.digest), ("SASL", &settings.sasl)] {
        let Some(credentials) = credentials else { continue };
        let user_bytes = credentials.user.len();
        if !(1..=MAX_USER_BYTES).contains(&user_bytes) {
            return Err(format!(
                "the {scheme} user name has {user_bytes} bytes: give 1 to {MAX_USER_BYTES}"
            ));
        }
        if let Some(problem) = find_user_syntax(credentials).filter(|_| !is_verbatim) {
            return Err(describe_problem(&format!("the {scheme} user name {problem}")));
        }
    }
    // The server rejects a wrong SASL password, so only a digest password needs this check.
    let Some(digest) = &settings.digest else { return Ok(()) };
    if digest.user.contains(':') {
        return Err("the digest user name contains a colon".to_owned());
    }
    match find_password_syntax(&digest.password).filter(|_| !is_verbatim) {
        Some(problem) => Err(describe_problem(&format!("the digest password {problem}"))),
        None => Ok(()),
    }
}

fn describe_problem(problem: &str) -> String {
    format!(
        "{problem}: give the bare user name and password or, if the account really has this \
         spelling, pass them as verbatim credentials"
    )
}

fn find_user_syntax(Credentials { user, password }: &Credentials) -> Option<&'static str> {
    let is_scheme = ["digest", "sasl", "auth"].iter().any(|name| user.eq_ignore_ascii_case(name));
    if is_scheme && password.contains(':') {
        return Some("is the name of an authentication scheme, as in SCHEME:USER:PASSWORD");
    }
    let is_ordinary = |c: char| c.is_alphanumeric() || "-_.@+/\\".contains(c);
    Some(match user.chars().find(|&c| !is_ordinary(c))? {
        '=' => "contains `=`, as in VARIABLE=USER:PASSWORD",
        c if is_quote(c) => "contains a quote",
        c if c.is_whitespace() => "contains white space",
        _ => "contains a character other than a letter, a digit or one of - _ . @ + / \\",
    })
}

fn find_password_syntax(password: &str) -> Option<&'static str> {
    Some(if password.is_empty() {
        "is empty"
    } else if password.trim() != password {
        "starts or ends with white space or a line break"
    } else if password.ends_with("\\n") {
        "ends with the escape sequence \\n"
    } else if password.contains(is_invisible) {
        "contains a control or invisible character"
    } else if password.starts_with(is_quote) && password.ends_with(is_quote) {
        "is enclosed in quotes"
    } else if password.contains(" #") {
        "is followed by a # comment"
    } else if is_placeholder(password) {
        "is an unexpanded variable"
    } else {
        return None;
    })
}

fn is_quote(c: char) -> bool {
    matches!(c, '"' | '\'' | '`' | '\u{2018}'..='\u{201f}')
}

/// Includes the non-breaking spaces and zero-width characters that copying from a web page adds.
fn is_invisible(c: char) -> bool {
    let is_zero_width = matches!(c, '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}');
    c.is_control() || is_zero_width || (c.is_whitespace() && c != ' ')
}

/// Whether all of `text` has the form `$NAME`, `${…}`, `$(…)` or `{{…}}`.
fn is_placeholder(text: &str) -> bool {
    let is_variable_name =
        |name: &str| name.len() > 1 && name.chars().all(|c| c.is_ascii_uppercase() || c == '_');
    let delimiters = [("${", "}"), ("$(", ")"), ("{{", "}}")];
    text.strip_prefix('$').is_some_and(is_variable_name)
        || delimiters.iter().any(|(open, close)| text.starts_with(open) && text.ends_with(close))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn validate_digest(line: &str, is_verbatim: bool) -> Result<(), String> {
        let (user, password) = line.split_once(':').unwrap();
        let digest = Some(Credentials { user: user.to_owned(), password: password.to_owned() });
        validate_credentials(&Settings { digest, ..Settings::default() }, is_verbatim)
    }

    #[test]
    fn configuration_syntax_is_rejected_unless_verbatim() {
        for (line, expected) in [
            ("digest:billing:s3cret", "scheme"),
            ("Digest://billing:s3cret", "scheme"),
            ("\"billing:s3cret\"", "quote"),
            ("\u{201c}billing:s3cret\u{201d}", "quote"),
            ("ZK_AUTH=billing:s3cret", "`=`"),
            ("addauth digest billing:s3cret", "white space"),
            ("\u{feff}billing:s3cret", "other than a letter"),
            ("${USER}:s3cret", "other than a letter"),
            ("billing:", "empty"),
            ("billing: s3cret", "white space"),
            ("billing:s3cret\n", "line break"),
            ("billing:s3cret\\n", "escape sequence"),
            ("billing:s3cret\u{200b}", "invisible"),
            ("billing:'s3cret'", "quotes"),
            ("billing:s3cret  # production", "comment"),
            ("billing:${s3cret}", "variable"),
            ("billing:$ZK_PASSWORD", "variable"),
        ] {
            let error = validate_digest(line, false).unwrap_err();
            assert!(error.contains(expected) && !error.contains("s3cret"), "{line:?}: {error}");
            assert_eq!(validate_digest(line, true), Ok(()), "{line:?}");
        }
    }

    #[test]
    fn ordinary_credentials_are_accepted() {
        for line in ["digest:s3cret", "CORP\\büro:pä ss:word", "a.b+c@example.com:$x#1'=\"€=="]
        {
            assert_eq!(validate_digest(line, false), Ok(()), "{line:?}");
        }
    }

    #[test]
    fn user_name_is_limited_to_1_kib_in_both_schemes() {
        for (length, is_valid) in [(0, false), (1024, true), (1025, false)] {
            let credentials = Some(Credentials { user: "u".repeat(length), password: "p".into() });
            let digest = Settings { digest: credentials.clone(), ..Settings::default() };
            let sasl = Settings { sasl: credentials, ..Settings::default() };
            for settings in [digest, sasl] {
                assert_eq!(validate_credentials(&settings, true).is_ok(), is_valid, "{length}");
            }
        }
    }
}
