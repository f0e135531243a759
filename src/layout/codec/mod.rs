//! Converts between a `T` and the JSON that is stored, without losing data.
//!
//! A store compares three documents: the *stored* JSON, the *baseline*, which is the `T` that was
//! read from it, serialized again, and the *new* value. An error gives the cause without the node's
//! path.

mod document;
mod json;
mod merge;
mod shape;
#[cfg(test)]
mod tests;
mod unknown;

use std::any::type_name;
use std::mem;

use serde::Serialize;
use serde::de::DeserializeOwned;

use self::document::Document;
use self::shape::Shape;
use self::unknown::Unknown;

/// The parts of a stored value that `T` ignored when it read them.
#[derive(Default)]
pub(crate) struct UnknownFields(Option<(Unknown, Document)>);

pub(crate) fn decode<T: DeserializeOwned + Default>(json: Option<&str>) -> Result<T, String> {
    let Some(json) = json else { return Ok(T::default()) };
    serde_json::from_str(json).map_err(|error| format!("it is no {}: {error}", type_name::<T>()))
}

/// Whether decoding `json` again gives `value`, apart from the order of any sequence.
pub(crate) fn is_decoded_from<T: Serialize + DeserializeOwned + Default>(
    value: &T,
    json: Option<&str>,
) -> bool {
    let compute_digest = |value: &T| Shape::new(value).ok().map(|shape| shape.compute_digest());
    let decoded_digest = decode(json).ok().and_then(|decoded| compute_digest(&decoded));
    decoded_digest.is_some() && decoded_digest == compute_digest(value)
}

/// The JSON of `value` with `unknown_fields` added. Fails unless that reads back as `value`.
pub(crate) fn encode<T: Serialize + DeserializeOwned>(
    value: &T,
    unknown_fields: &UnknownFields,
) -> Result<String, String> {
    let new = Document::new(value)?;
    check_read_back(value, &new.shape, &new.json)?;
    let Some((unknown, baseline)) = &unknown_fields.0 else { return Ok(new.json) };
    let explain = |reason| {
        format!(
            "the stored value has fields that {} does not know, and {reason}: upgrade this \
             program, or drop them with StoredMutexGuard::overwrite",
            type_name::<T>()
        )
    };
    let merged = merge::restore_unknown(unknown, baseline.root(), new.root()).map_err(explain)?;
    check_read_back(value, &new.shape, &merged).map_err(|e| explain(format!("with them {e}")))?;
    Ok(merged)
}

fn check_read_back<T: Serialize + DeserializeOwned>(
    value: &T,
    shape: &Shape,
    json: &str,
) -> Result<(), String> {
    let read_back: T = serde_json::from_str(json)
        .map_err(|error| format!("its JSON would not read back: {error}"))?;
    let read_back_shape = Shape::new(&read_back).map_err(|error| error.to_string())?;
    // An untagged enum does not tell serde its variant. Both variants of a `Cow` are one value.
    let is_cow = type_name::<T>().starts_with("alloc::borrow::Cow<");
    let is_other_variant = !is_cow && mem::discriminant(value) != mem::discriminant(&read_back);
    match shape.find_difference(&read_back_shape).or(is_other_variant.then(String::new)) {
        Some(path) => Err(format!("value{path} would read back from JSON as a different value")),
        None => Ok(()),
    }
}

impl UnknownFields {
    /// `value` must be what was read from `stored_json`.
    pub fn find<T: Serialize + DeserializeOwned>(
        stored_json: Option<&str>,
        value: &T,
    ) -> Result<Self, String> {
        let Some(stored_json) = stored_json else { return Ok(Self::default()) };
        if serde_json::to_string(value).is_ok_and(|json| json == stored_json) {
            return Ok(Self::default());
        }
        let baseline = Document::new(value)?;
        let is_readable = |json: &str| serde_json::from_str::<T>(json).is_ok();
        let unknown = unknown::find_unknown(stored_json, baseline.root(), &is_readable)?;
        Ok(Self(unknown.map(|unknown| (unknown, baseline))))
    }
}
