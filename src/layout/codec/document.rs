//! A serialized value's JSON, paired with its shape.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Serialize;

use super::json;
use super::shape::Shape;

/// A serialized `T`.
pub struct Document {
    pub json: String,
    pub shape: Shape,
}

/// One position in a [`Document`].
#[derive(Clone, Copy)]
pub struct DocumentValue<'a> {
    pub json: &'a str,
    pub shape: &'a Shape,
}

impl Document {
    pub fn new<T: Serialize>(value: &T) -> Result<Self, String> {
        let json = serde_json::to_string(value).map_err(|error| error.to_string())?;
        Ok(Self { json, shape: Shape::new(value).map_err(|error| error.to_string())? })
    }

    pub fn root(&self) -> DocumentValue<'_> {
        DocumentValue { json: &self.json, shape: &self.shape }
    }
}

impl<'a> DocumentValue<'a> {
    /// A `RawValue` has JSON below it, but no shape.
    fn new(json: &'a str, shape: Option<&'a Shape>) -> Self {
        static EMPTY_SHAPE: LazyLock<Shape> = LazyLock::new(Shape::default);
        Self { json, shape: shape.unwrap_or(&EMPTY_SHAPE) }
    }

    /// Returns `None` if this value is not an object.
    pub fn parse_fields(self) -> Option<BTreeMap<String, Self>> {
        let fields = json::parse_object(self.json)?.into_iter().map(|(key, json)| {
            let field = Self::new(json, self.shape.fields.get(&key));
            (key, field)
        });
        Some(fields.collect())
    }

    /// Returns no elements if this value is not an array.
    pub fn parse_elements(self) -> Vec<Self> {
        let elements = json::parse_array(self.json).unwrap_or_default().into_iter().enumerate();
        elements.map(|(index, json)| Self::new(json, self.shape.elements.get(index))).collect()
    }
}
