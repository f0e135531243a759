//! Reads and edits JSON text one level at a time, so that all other bytes stay as they are.

use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::value::RawValue;

/// The text of each field's value, or `None` if `json` is not an object.
pub fn parse_object(json: &str) -> Option<BTreeMap<String, &str>> {
    let fields: BTreeMap<String, &RawValue> = serde_json::from_str(json).ok()?;
    Some(fields.into_iter().map(|(key, value)| (key, value.get())).collect())
}

/// The text of each element, or `None` if `json` is not an array.
pub fn parse_array(json: &str) -> Option<Vec<&str>> {
    let elements: Vec<&RawValue> = serde_json::from_str(json).ok()?;
    Some(elements.into_iter().map(RawValue::get).collect())
}

pub fn quote_key(key: &str) -> String {
    serde_json::Value::from(key).to_string()
}

/// Copies `json`, with each edit's first part, which must be a slice of `json`, replaced by its second.
pub fn replace_slices<'a>(
    json: &str,
    edits: impl IntoIterator<Item = (&'a str, String)>,
) -> String {
    let mut edits: Vec<(Range<usize>, String)> = edits
        .into_iter()
        .map(|(slice, replacement)| {
            let start = slice.as_ptr().addr() - json.as_ptr().addr();
            (start..start + slice.len(), replacement)
        })
        .collect();
    edits.sort_by_key(|(range, _)| range.start);
    let (mut result, mut copied_end) = (String::new(), 0);
    for (range, replacement) in edits {
        result += &json[copied_end..range.start];
        result += &replacement;
        copied_end = range.end;
    }
    result + &json[copied_end..]
}

/// Adds a field at the end of `object`, which must be the text of an object.
pub fn append_field(object: &mut String, key: &str, value: &str) {
    object.pop();
    if !object.trim_end().ends_with('{') {
        object.push(',');
    }
    *object += &format!("{}:{value}}}", quote_key(key));
}

/// Whether both are the same JSON, whatever the order of object keys.
pub fn is_equivalent(first: &str, second: &str) -> bool {
    let parse = |json| serde_json::from_str::<serde_json::Value>(json).ok();
    first == second || parse(first).is_some_and(|first| Some(first) == parse(second))
}

/// Whether every path of keys and indices in `inner` also exists in `outer`, with the same scalar.
pub fn is_subset(inner: &str, outer: &str) -> bool {
    use serde_json::Value;

    fn contains(outer: &Value, inner: &Value) -> bool {
        match (outer, inner) {
            (Value::Object(outer), Value::Object(inner)) => inner
                .iter()
                .all(|(key, inner)| outer.get(key).is_some_and(|outer| contains(outer, inner))),
            (Value::Array(outer), Value::Array(inner)) => {
                outer.len() == inner.len() && outer.iter().zip(inner).all(|(o, i)| contains(o, i))
            }
            _ => outer == inner,
        }
    }
    match (serde_json::from_str(outer), serde_json::from_str(inner)) {
        (Ok(outer), Ok(inner)) => contains(&outer, &inner),
        _ => false,
    }
}
