//! Finds the parts of the stored JSON that `T` ignored.
//!
//! A stored field that the baseline lacks is unknown to `T`, or else known and omitted, like an
//! alias or a `skip_serializing_if`. A *probe* tells which: `T` reads a copy of the stored JSON in
//! which that field is invalid, and succeeds only if it ignores the field. Unlike a hook on the
//! deserializer, this also works where serde buffers its input: in flattened structs and tagged enums.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::document::DocumentValue;
use super::json;
use super::shape::{Kind, compute_hash};

/// Each probe reads the whole value, so their number is limited.
const MAX_PROBES: usize = 1000;

/// A part of the stored JSON that `T` ignored, or that contains such a part.
pub struct Unknown {
    pub stored_json: String,
    pub kind: UnknownKind,
}

pub enum UnknownKind {
    /// The value of a field that `T` ignored.
    Field,
    /// A variant's name that `T` read as its `#[serde(other)]` variant.
    VariantName,
    Array,
    /// An object, with only those fields that are or contain unknown parts.
    Object(BTreeMap<String, Unknown>),
}

pub fn find_unknown(
    stored_json: &str,
    baseline: DocumentValue<'_>,
    is_readable: &dyn Fn(&str) -> bool,
) -> Result<Option<Unknown>, String> {
    let mut finder = Finder { document: stored_json, is_readable, probe_results: HashMap::new() };
    finder.search_value(stored_json, Some(baseline), 0)
}

struct Finder<'a> {
    document: &'a str,
    is_readable: &'a dyn Fn(&str) -> bool,
    /// The probes' results by a hash of the type and the key, so that all entries of a large map
    /// share one probe.
    probe_results: HashMap<u64, bool>,
}

impl Finder<'_> {
    /// `stored` is a slice of the document that `T` read. `position_hash` stands for its type if
    /// it has no `baseline`.
    fn search_value(
        &mut self,
        stored: &str,
        baseline: Option<DocumentValue<'_>>,
        position_hash: u64,
    ) -> Result<Option<Unknown>, String> {
        if baseline.is_some_and(|baseline| baseline.json == stored) {
            return Ok(None);
        }
        let type_hash = baseline.map_or(position_hash, |baseline| baseline.shape.type_hash);
        let is_variant_name = baseline.is_some_and(|node| node.shape.kind == Kind::VariantName);
        let kind = match stored.as_bytes().first() {
            Some(b'{') => {
                let fields = self.search_object(stored, baseline, type_hash)?;
                (!fields.is_empty()).then_some(UnknownKind::Object(fields))
            }
            Some(b'[') => {
                self.search_array(stored, baseline, type_hash)?.then_some(UnknownKind::Array)
            }
            // A tag has the type `str` in every enum, so its position identifies the probe.
            Some(b'"') if is_variant_name => {
                let probe_hash = compute_hash((position_hash, type_hash, "variant"));
                let is_ignored = self.run_probe(probe_hash, stored, r#""\u0000""#.to_owned())?;
                is_ignored.then_some(UnknownKind::VariantName)
            }
            _ => None,
        };
        Ok(kind.map(|kind| Unknown { stored_json: stored.to_owned(), kind }))
    }

    fn search_object(
        &mut self,
        stored: &str,
        baseline: Option<DocumentValue<'_>>,
        type_hash: u64,
    ) -> Result<BTreeMap<String, Unknown>, String> {
        let stored_fields = json::parse_object(stored)
            .ok_or("the stored value has an object key that is not valid Unicode")?;
        let baseline_fields = baseline.and_then(DocumentValue::parse_fields).unwrap_or_default();
        // An alias shows in the baseline under one of these keys.
        let added_fields: Vec<_> =
            baseline_fields.iter().filter(|(key, _)| !stored_fields.contains_key(*key)).collect();
        let mut unknown_fields = BTreeMap::new();
        for (key, value) in stored_fields {
            let position_hash = compute_hash((type_hash, &key));
            // No struct accepts a duplicate field, and no typed map both of these values.
            let invalid_value = || format!(r#"true,{}:"?""#, json::quote_key(&key));
            let unknown = if let Some(&field) = baseline_fields.get(&key) {
                self.search_value(value, Some(field), position_hash)?
            } else if self.run_probe(position_hash, value, invalid_value())? {
                Some(Unknown { stored_json: value.to_owned(), kind: UnknownKind::Field })
            } else if added_fields.iter().any(|(_, field)| json::is_subset(value, field.json)) {
                None
            } else {
                self.search_value(value, None, position_hash)?
            };
            unknown_fields.extend(unknown.map(|unknown| (key, unknown)));
        }
        Ok(unknown_fields)
    }

    /// Whether any element has an unknown part.
    fn search_array(
        &mut self,
        stored: &str,
        baseline: Option<DocumentValue<'_>>,
        type_hash: u64,
    ) -> Result<bool, String> {
        let mut stored_elements = json::parse_array(stored).unwrap_or_default();
        let mut baseline_elements = baseline.map_or_default(DocumentValue::parse_elements);
        // A set reorders its elements, so equal ones are paired first, and the rest by index.
        let stored_texts: HashSet<_> = stored_elements.iter().copied().collect();
        let baseline_texts: HashSet<_> = baseline_elements.iter().map(|node| node.json).collect();
        stored_elements.retain(|element| !baseline_texts.contains(element));
        let unpaired = baseline_elements.extract_if(.., |node| !stored_texts.contains(node.json));
        let unpaired: Vec<_> = unpaired.collect();
        for (index, element) in stored_elements.into_iter().enumerate() {
            // If `T` read this element as a duplicate of another, the other element has its type.
            let baseline = unpaired.get(index).or(baseline_elements.first()).copied();
            if self.search_value(element, baseline, compute_hash(type_hash))?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether `T` still reads the document with `replacement` instead of the slice `value`.
    fn run_probe(&mut self, hash: u64, value: &str, replacement: String) -> Result<bool, String> {
        if let Some(&is_ignored) = self.probe_results.get(&hash) {
            return Ok(is_ignored);
        }
        if self.probe_results.len() == MAX_PROBES {
            return Err(format!(
                "the stored value has more than {MAX_PROBES} distinct fields that this program \
                 would not write: upgrade it, or drop them with StoredMutexGuard::overwrite"
            ));
        }
        let probe = json::replace_slices(self.document, [(value, replacement)]);
        let is_ignored = (self.is_readable)(&probe);
        self.probe_results.insert(hash, is_ignored);
        Ok(is_ignored)
    }
}
