//! A user name and a password, from a file or an environment variable.

use std::env::{self, VarError};
use std::path::Path;

use serde_json::{Value, json};

use super::files::read_file;
use crate::exit::Failure;

#[derive(Clone)]
pub struct Login {
    pub user: String,
    pub password: String,
    /// Whether it was given as `["USER","PASSWORD"]`, which turns off the checks for mistakes.
    pub is_verbatim: bool,
}

impl Login {
    /// Reads `file`, the value of `option`, or else `variable`. No error quotes their contents.
    pub fn read(
        file: Option<&Path>,
        option: &str,
        variable: &str,
    ) -> Result<Option<Self>, Failure> {
        let (text, source) = match (file, env::var(variable)) {
            (Some(file), _) => {
                let option = format!("{option} or {variable}_FILE");
                let text = decode_text(&read_file(file, &option)?);
                (text.map(|text| text.trim().to_owned()), format!("{} ({option})", file.display()))
            }
            (None, Err(VarError::NotPresent)) => return Ok(None),
            (None, value) => (value.ok(), variable.to_owned()),
        };
        let text = text.ok_or_else(|| Failure::usage(format!("{source} is not UTF-8 text")))?;
        match Self::parse(text.trim_end_matches(['\r', '\n'])) {
            Some(login) => Ok(Some(login)),
            None => Err(Failure::usage(format!("{source} must contain one line, USER:PASSWORD"))),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        if let Ok((user, password)) = serde_json::from_str(text) {
            return Some(Self { user, password, is_verbatim: true });
        }
        let (user, password) = text.split_once(':')?;
        let is_valid = !user.is_empty() && !text.contains(['\r', '\n']);
        is_valid.then(|| Self { user: user.into(), password: password.into(), is_verbatim: false })
    }

    pub fn to_json(&self) -> Value {
        json!([self.user, self.password, self.is_verbatim])
    }

    pub fn from_json(json: Value) -> serde_json::Result<Self> {
        let (user, password, is_verbatim) = serde_json::from_value(json)?;
        Ok(Self { user, password, is_verbatim })
    }
}

/// Decodes UTF-8, or UTF-16 after a byte-order mark.
fn decode_text(bytes: &[u8]) -> Option<String> {
    match bytes {
        [0xff, 0xfe, utf16 @ ..] => String::from_utf16le(utf16).ok(),
        [0xfe, 0xff, utf16 @ ..] => String::from_utf16be(utf16).ok(),
        [0xef, 0xbb, 0xbf, utf8 @ ..] | utf8 => String::from_utf8(utf8.to_vec()).ok(),
    }
}
