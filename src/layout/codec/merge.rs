//! Adds the unknown parts of the stored JSON to the JSON of a new value.
//!
//! An unknown field stays in its object, and is removed with it. Where it is not certain which
//! object that is, the merge fails.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::document::DocumentValue;
use super::json;
use super::shape::{Kind, Shape};
use super::unknown::{Unknown, UnknownKind};

/// Returns the JSON of `new` with the `unknown` parts added. The error names the ambiguous part.
pub fn restore_unknown(
    unknown: &Unknown,
    baseline: DocumentValue<'_>,
    new: DocumentValue<'_>,
) -> Result<String, String> {
    let mut merger = Merger::default();
    let merged = merger.merge_value(unknown, Some(baseline), new, "value")?;
    if !merger.removed_objects.is_empty() {
        let (old_counts, new_counts) = (count_contents(baseline.shape), count_contents(new.shape));
        for (content_hash, path) in merger.removed_objects {
            if new_counts.get(&content_hash) >= old_counts.get(&content_hash) {
                return Err(format!("{path}, which holds some, may have been moved"));
            }
        }
    }
    Ok(merged)
}

#[derive(Default)]
struct Merger {
    /// The content hash and the path of each removed object that had unknown fields.
    removed_objects: Vec<(u64, String)>,
}

impl Merger {
    /// `baseline` is `None` if `T` omitted the field when it was read.
    fn merge_value(
        &mut self,
        unknown: &Unknown,
        baseline: Option<DocumentValue<'_>>,
        new: DocumentValue<'_>,
        path: &str,
    ) -> Result<String, String> {
        let is_unchanged = || {
            baseline.is_some_and(|baseline| {
                baseline.shape.compute_digest() == new.shape.compute_digest()
                    && json::is_equivalent(baseline.json, new.json)
            })
        };
        let is_same_type = baseline.is_none_or(|old| old.shape.type_hash == new.shape.type_hash);
        match &unknown.kind {
            UnknownKind::VariantName | UnknownKind::Array if is_unchanged() => {
                return Ok(unknown.stored_json.clone());
            }
            UnknownKind::Array if is_same_type => {
                return Err(format!("the array {path}, which holds some, has changed"));
            }
            UnknownKind::Object(fields) if new.json.starts_with('{') => {
                return self.merge_object(fields, baseline, new, path);
            }
            _ => self.record_removal(unknown, baseline, path),
        }
        Ok(new.json.to_owned())
    }

    fn merge_object(
        &mut self,
        unknown_fields: &BTreeMap<String, Unknown>,
        baseline: Option<DocumentValue<'_>>,
        new: DocumentValue<'_>,
        path: &str,
    ) -> Result<String, String> {
        // The unknown fields may belong to the former variant alone, or to the new one too.
        if baseline.is_some_and(|old| is_other_variant(old.shape, new.shape)) {
            return Err(format!("{path}, which holds some, has changed its variant"));
        }
        let baseline_fields = baseline.and_then(DocumentValue::parse_fields).unwrap_or_default();
        let new_fields = new.parse_fields().unwrap_or_default();
        let (mut edits, mut additions) = (Vec::new(), Vec::new());
        for (key, unknown) in unknown_fields {
            let path = format!("{path}.{key}");
            let old_field = baseline_fields.get(key).copied();
            let is_skipped = new.shape.skipped_fields.contains(&key.as_str());
            match (&unknown.kind, old_field, new_fields.get(key)) {
                // `T` writes this field and does not read it.
                (UnknownKind::Field, _, Some(_)) => {}
                (UnknownKind::Field, _, None) => additions.push((key, unknown.stored_json.clone())),
                (_, _, Some(&field)) => {
                    edits.push((field.json, self.merge_value(unknown, old_field, field, &path)?));
                }
                (_, None, None) if is_skipped => additions.push((key, unknown.stored_json.clone())),
                (_, None, None) => {
                    return Err(format!("{path}, which holds some, is renamed or not written"));
                }
                // A struct that is skipped because it has its default value still exists.
                (UnknownKind::Object(_), Some(old), None) if is_skipped && is_plain_struct(old) => {
                    additions.push((key, extract_unknown(unknown, old)));
                }
                (_, Some(_), None) => self.record_removal(unknown, old_field, &path),
            }
        }
        let mut merged = json::replace_slices(new.json, edits);
        for (key, value) in additions {
            json::append_field(&mut merged, key, &value);
        }
        Ok(merged)
    }

    fn record_removal(
        &mut self,
        unknown: &Unknown,
        baseline: Option<DocumentValue<'_>>,
        path: &str,
    ) {
        let Some(baseline) = baseline else { return };
        match &unknown.kind {
            UnknownKind::Object(fields) => {
                self.removed_objects.push((baseline.shape.content_hash, path.to_owned()));
                let baseline_fields = baseline.parse_fields().unwrap_or_default();
                for (key, field) in fields {
                    let path = format!("{path}.{key}");
                    self.record_removal(field, baseline_fields.get(key).copied(), &path);
                }
            }
            UnknownKind::Array => {
                let elements = baseline.shape.elements.iter();
                self.removed_objects.extend(elements.map(|e| (e.content_hash, path.to_owned())));
            }
            UnknownKind::Field | UnknownKind::VariantName => {}
        }
    }
}

fn is_plain_struct(node: DocumentValue<'_>) -> bool {
    node.shape.kind == Kind::Struct && !node.shape.is_optional
}

fn is_other_variant(old: &Shape, new: &Shape) -> bool {
    fn collect_names(shape: &Shape) -> BTreeSet<&str> {
        shape.fields.keys().map(String::as_str).chain(shape.skipped_fields.clone()).collect()
    }
    // The variants of an untagged enum have one name, and differ only in their fields.
    let has_other_fields = old.kind == Kind::Struct && collect_names(old) != collect_names(new);
    old.type_hash != new.type_hash || has_other_fields
}

/// Returns JSON with only the unknown fields of the struct `baseline` and of its nested structs.
fn extract_unknown(unknown: &Unknown, baseline: DocumentValue<'_>) -> String {
    let mut object = "{}".to_owned();
    let UnknownKind::Object(fields) = &unknown.kind else { return object };
    let baseline_fields = baseline.parse_fields().unwrap_or_default();
    for (key, field) in fields {
        match baseline_fields.get(key) {
            None => json::append_field(&mut object, key, &field.stored_json),
            Some(&old) if is_plain_struct(old) => {
                json::append_field(&mut object, key, &extract_unknown(field, old));
            }
            Some(_) => {}
        }
    }
    object
}

/// How often each content hash occurs in `root`, at any depth.
fn count_contents(root: &Shape) -> HashMap<u64, usize> {
    let (mut counts, mut pending) = (HashMap::new(), vec![root]);
    while let Some(shape) = pending.pop() {
        *counts.entry(shape.content_hash).or_default() += 1;
        pending.extend(shape.fields.values().chain(&shape.elements));
    }
    counts
}
