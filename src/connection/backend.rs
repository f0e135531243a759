//! The choice between the client crates.

use std::fmt;
use std::str::FromStr;

use crate::Error;

const ZOOKEEPER_CLIENT: &str = "zookeeper-client";
const ZOOKEEPER: &str = "zookeeper";

/// The crate through which a client connects to ZooKeeper. The locks have the same API on each, and
/// clients on different backends exclude each other. Only `zookeeper-client` can resume a session
/// after a lost connection. `docs/connections.md` lists the differences.
///
/// A variant exists only if the feature of the same name is enabled. `Display` prints that name.
/// `FromStr` parses it in any case, and accepts `_` or a space for `-`. The default is
/// `zookeeper-client` if that feature is enabled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// The `zookeeper-client` crate.
    #[cfg(feature = "zookeeper-client")]
    #[default]
    ZookeeperClient,
    /// The `zookeeper` crate, which has neither TLS nor SASL.
    #[cfg(feature = "zookeeper")]
    #[cfg_attr(not(feature = "zookeeper-client"), default)]
    Zookeeper,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            #[cfg(feature = "zookeeper-client")]
            Self::ZookeeperClient => ZOOKEEPER_CLIENT,
            #[cfg(feature = "zookeeper")]
            Self::Zookeeper => ZOOKEEPER,
        })
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let is_named = |name| normalize_name(name) == normalize_name(text);
        #[cfg(feature = "zookeeper-client")]
        if is_named(ZOOKEEPER_CLIENT) {
            return Ok(Self::ZookeeperClient);
        }
        #[cfg(feature = "zookeeper")]
        if is_named(ZOOKEEPER) {
            return Ok(Self::Zookeeper);
        }
        let known = [ZOOKEEPER_CLIENT, ZOOKEEPER].into_iter().find(|name| is_named(name));
        Err(Error::InvalidInput(match known {
            Some(name) => format!("this build lacks the backend: enable the feature `{name}`"),
            None => format!("{text:?} is no backend: give `{ZOOKEEPER_CLIENT}` or `{ZOOKEEPER}`"),
        }))
    }
}

/// Returns `name` in lower case, without separators.
fn normalize_name(name: &str) -> String {
    name.replace(|c: char| c.is_whitespace() || c == '-' || c == '_', "").to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn name_parses_regardless_of_case_and_separators() {
        let name = Backend::default().to_string();
        let upper_case = format!(" {}\r\n", name.to_uppercase());
        for text in [&name, &upper_case, &name.replace('-', "_"), &name.replace('-', " ")] {
            assert_eq!(text.parse(), Ok(Backend::default()), "{text:?}");
        }
    }

    #[test]
    fn name_parses_only_if_its_feature_is_enabled() {
        let built = [cfg!(feature = "zookeeper-client"), cfg!(feature = "zookeeper")];
        for (name, is_built) in [ZOOKEEPER_CLIENT, ZOOKEEPER].into_iter().zip(built) {
            match name.parse::<Backend>() {
                Ok(backend) => assert!(is_built && backend.to_string() == name),
                Err(error) => assert!(!is_built && error.to_string().contains("feature")),
            }
        }
    }

    #[test]
    fn unknown_name_error_lists_the_backends() {
        let error = "curator".parse::<Backend>().unwrap_err().to_string();
        assert!(error.contains("give `zookeeper-client` or `zookeeper`"), "{error}");
    }
}
