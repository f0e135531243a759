//! Connection strings: `host[:port],host[:port]/chroot`, or `host[/chroot]` with literal brackets
//! around a chroot that may contain any character.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};

use crate::Error;

const DEFAULT_PORT: u16 = 2181;
const MAX_HOSTS: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Host {
    /// A name or an address, in lower case and without brackets.
    pub name: String,
    pub port: u16,
}

/// Splits a connection string into its hosts and its chroot, which is empty or starts with `/`.
pub(crate) fn parse_connection_string(text: &str) -> Result<(Vec<Host>, &str), Error> {
    let (text, verbatim_chroot) = split_verbatim_chroot(text);
    // This check comes first and quotes nothing, since the text before an `@` may be a password.
    if text.split(',').any(|part| part.rsplit("://").next().is_some_and(has_user)) {
        let reason = "the connection string contains a user name: give credentials separately";
        return Err(Error::InvalidInput(reason.to_owned()));
    }
    // Parameters are not echoed either, since one of them may be a password.
    let echoed = text.split_inclusive('=').next().unwrap_or(text);
    let invalid_input = |reason: &str| {
        // A password can contain a slash, and then looks like a chroot.
        Error::InvalidInput(if text.contains('@') {
            "the connection string is invalid, and is not quoted because it contains `@`: give \
             credentials separately"
                .to_owned()
        } else {
            format!("connection string {echoed:?}: {reason}")
        })
    };
    if text.contains("://") {
        return Err(invalid_input("leave out the scheme, as in \"zk1:2181,zk2:2181/chroot\""));
    }
    let (list, chroot) = text.split_at(text.find('/').unwrap_or(text.len()));
    if chroot.contains(',') {
        return Err(invalid_input("give the chroot only once, after the last host"));
    }
    if let Some(character) = find_syntax_character(chroot.trim_end()) {
        return Err(invalid_input(&format!(
            "the chroot contains {character:?}: remove any comment, quote, parameter or unexpanded \
             variable or, if the chroot really has this name, put it in brackets, as in zk1[/a;b]"
        )));
    }
    if list.contains('=') {
        return Err(invalid_input("it contains `=`: give only the hosts and the chroot"));
    }
    let mut hosts = Vec::new();
    for entry in list.split([',', '\n']).map(str::trim).filter(|entry| !entry.is_empty()) {
        let host =
            Host::parse(entry).map_err(|reason| invalid_input(&format!("{entry:?} {reason}")))?;
        if !hosts.contains(&host) {
            hosts.push(host);
        }
        if hosts.len() > MAX_HOSTS {
            return Err(invalid_input(&format!("it has more than {MAX_HOSTS} hosts")));
        }
    }
    if hosts.is_empty() {
        return Err(invalid_input("it names no host"));
    }
    Ok((hosts, verbatim_chroot.unwrap_or(chroot).trim_end().trim_end_matches('/')))
}

/// Splits `hosts[/chroot]` into the hosts and the chroot. Returns any other `text` whole.
fn split_verbatim_chroot(text: &str) -> (&str, Option<&str>) {
    let (hosts, chroot) = text.split_at(text.find('/').unwrap_or(text.len()));
    match (hosts.strip_suffix('['), chroot.trim_end().strip_suffix(']')) {
        (Some(hosts), Some(chroot)) => (hosts, Some(chroot)),
        _ => (text, None),
    }
}

/// Returns the first character of `chroot` that more likely belongs to a comment, a parameter or a
/// variable than to a name. Such a chroot would silently give the client locks of its own.
fn find_syntax_character(chroot: &str) -> Option<char> {
    // `path_segment` produces percent escapes.
    let starts_escape = |index: usize| {
        let digits = chroot.as_bytes().get(index + 1..index + 3);
        digits.is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit))
    };
    let is_ordinary = |&(index, character): &(usize, char)| match character {
        '/' | '-' | '_' | '.' | '@' | '+' | '~' => true,
        '%' => starts_escape(index),
        _ => character.is_alphanumeric(),
    };
    chroot.char_indices().find(|entry| !is_ordinary(entry)).map(|(_, character)| character)
}

fn has_user(entry: &str) -> bool {
    entry.split('/').next().is_some_and(|host| host.contains('@'))
}

impl Host {
    fn parse(entry: &str) -> Result<Self, &'static str> {
        let (name, port) = if let Some(rest) = entry.strip_prefix('[') {
            let (name, rest) = rest.split_once(']').ok_or("lacks its closing bracket")?;
            let address = name.split('%').next().unwrap_or(name);
            address.parse::<Ipv6Addr>().map_err(|_| "has no IPv6 address in its brackets")?;
            match rest.trim_start() {
                "" => (name, None),
                rest => {
                    (name, Some(rest.strip_prefix(':').ok_or("lacks a colon before its port")?))
                }
            }
        } else if entry.parse::<Ipv6Addr>().is_ok() {
            // In `::1:2181`, the last group could be a port or part of the address.
            if entry.rsplit_once(':').is_some_and(|(address, port)| {
                address.parse::<Ipv6Addr>().is_ok() && port.parse::<u16>().is_ok()
            }) {
                return Err("is ambiguous: put the IPv6 address in brackets, as in [::1]:2181");
            }
            (entry, None)
        } else if entry.matches(':').count() > 1 {
            return Err("has several colons: put commas between hosts, and IPv6 in brackets");
        } else {
            let (name, port) =
                entry.split_once(':').map_or((entry, None), |(name, port)| (name, Some(port)));
            let name = name.trim_end();
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
            if name.is_empty() || !name.chars().all(is_allowed) {
                return Err("is not a host name: put commas between hosts");
            }
            (name, port)
        };
        let port = port.map_or(Some(DEFAULT_PORT), |port| port.trim().parse().ok());
        let port = port.filter(|&port| port != 0).ok_or("needs a port from 1 to 65535")?;
        Ok(Self { name: name.to_ascii_lowercase(), port })
    }

    /// Resolves the name, without a cache. Blocks.
    pub fn resolve_addresses(&self) -> Result<Vec<SocketAddr>, Error> {
        let resolved = (self.name.as_str(), self.port).to_socket_addrs();
        resolved.map(Iterator::collect).map_err(|error| Error::Unavailable(error.to_string()))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.name.contains(':') {
            write!(f, "[{}]:{}", self.name, self.port)
        } else {
            write!(f, "{}:{}", self.name, self.port)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn normalize(text: &str) -> Result<String, Error> {
        let (hosts, chroot) = parse_connection_string(text)?;
        Ok(hosts.iter().map(Host::to_string).collect::<Vec<_>>().join(",") + chroot)
    }

    #[test]
    fn input_variants_parse_to_the_canonical_form() {
        for (input, expected) in [
            ("zk1", "zk1:2181"),
            (" ZK1 : 2182 , zk2,, zk2:2181,\r\n", "zk1:2182,zk2:2181"),
            ("zk1\r\nzk2\r\n", "zk1:2181,zk2:2181"),
            ("zk1/", "zk1:2181"),
            ("zk1:1 /Billing/eu/ \r\n", "zk1:1/Billing/eu"),
            ("zk1/me@work", "zk1:2181/me@work"),
            ("zk1/büro/a%2Bb", "zk1:2181/büro/a%2Bb"),
            ("zk1[/billing]", "zk1:2181/billing"),
            ("zk1,[::1] [/a b;c=${D},e@[f]/]\n", "zk1:2181,[::1]:2181/a b;c=${D},e@[f]"),
            ("::1,[::2],[::3]:7,fd00::5", "[::1]:2181,[::2]:2181,[::3]:7,[fd00::5]:2181"),
        ] {
            assert_eq!(normalize(input).as_deref(), Ok(expected), "{input:?}");
        }
    }

    #[test]
    fn invalid_string_error_names_the_cause() {
        for (input, cause) in [
            (" ", "no host"),
            ("/chroot", "no host"),
            ("zk1:0", "port"),
            ("zk1:70000", "port"),
            ("zk1:", "port"),
            ("zk1 zk2", "commas"),
            ("zk1:1;zk2:2", "commas"),
            ("::1:2181", "ambiguous"),
            ("[::1", "bracket"),
            ("zk://zk1", "scheme"),
            ("zk1/a,zk2/a", "chroot"),
            ("zk://me:secret@zk1", "credentials"),
            ("me:secret@zk1[/a]", "credentials"),
            ("me:secret/x@zk1", "credentials"),
            ("zk://me:secret/x@zk1", "credentials"),
            ("zk1/billing  # production", "chroot contains ' '"),
            ("zk1/billing#production", "chroot contains '#'"),
            ("zk1/billing;timeout=5", "chroot contains ';'"),
            ("zk1/billing?password=secret", "chroot contains '?'"),
            ("zk1?password=secret", "`=`"),
            ("ZK_HOSTS=zk1/billing", "`=`"),
            ("zk1/${TEAM}", "chroot contains '$'"),
            ("zk1/{{team}}", "chroot contains '{'"),
            ("zk1/%TEAM%", "chroot contains '%'"),
            ("zk1/billing\"", "chroot contains '\"'"),
            ("zk1/billing:2182", "chroot contains ':'"),
            ("zk1/billing\u{200b}", "chroot contains"),
            ("zk1[/billing] # production", "chroot contains"),
        ] {
            let error = normalize(input).unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("secret"), "{input:?}: {error}");
        }
    }

    #[test]
    fn parsed_hosts_round_trip_through_display() {
        let pieces = ["a", "Z", ":", "::", "1", "2181", ",", " ", "[", "]", "/", "é", "\n", "%"];
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let text: String = (0..rng.usize(..8)).filter_map(|_| rng.choice(pieces)).collect();
            if let Ok((hosts, _)) = parse_connection_string(&text) {
                let printed = hosts.iter().map(Host::to_string).collect::<Vec<_>>().join(",");
                assert_eq!(parse_connection_string(&printed).map(|p| p.0), Ok(hosts), "{text:?}");
            }
        }
    }
}
