//! A value as serde's data model shows it, which has more information than its JSON: `Some`, the
//! types of numbers, the names of structs and variants, and skipped fields.

use std::any::type_name;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use serde::ser::{self, Serialize};
use serde_json::Error;

/// A tree that is nested like the value's JSON. `Some` and newtypes change only `type_hash`.
#[derive(Default)]
pub struct Shape {
    pub kind: Kind,
    /// A hash of the Rust type, the struct's name and the enum tags among its fields.
    pub type_hash: u64,
    /// A hash of the whole content. It ignores the order of a sequence, since a `HashSet` has none.
    pub content_hash: u64,
    /// Whether the value is inside a `Some`.
    pub is_optional: bool,
    pub fields: BTreeMap<String, Shape>,
    pub elements: Vec<Shape>,
    /// The fields that `skip_serializing_if` left out.
    pub skipped_fields: Vec<&'static str>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Kind {
    #[default]
    Scalar,
    /// The name of a unit variant, or the tag of an internally tagged enum.
    VariantName,
    Sequence,
    Tuple,
    Struct,
    /// A map, or a struct with a flattened field.
    Map,
    /// An externally tagged variant with content, which is its only field.
    Variant,
}

impl Shape {
    pub fn new<T: Serialize + ?Sized>(value: &T) -> Result<Self, Error> {
        let mut shape = value.serialize(ShapeSerializer)?.with_type(type_name::<T>());
        // No field has the type `str`: serde passes the tag of an enum that way.
        if type_name::<T>() == type_name::<str>() {
            shape.kind = Kind::VariantName;
        }
        Ok(shape)
    }

    pub fn compute_digest(&self) -> u64 {
        compute_hash((self.type_hash, self.content_hash))
    }

    /// The path, as in `.jobs[2].id`, at which `other` differs, if it does.
    pub fn find_difference(&self, other: &Self) -> Option<String> {
        if self.compute_digest() == other.compute_digest() {
            return None;
        }
        let in_field = self.fields.iter().find_map(|(key, field)| {
            Some(format!(".{key}{}", field.find_difference(other.fields.get(key)?)?))
        });
        let in_element = || {
            self.elements.iter().zip(&other.elements).enumerate().find_map(|(index, pair)| {
                Some(format!("[{index}]{}", pair.0.find_difference(pair.1)?))
            })
        };
        Some(in_field.or_else(in_element).unwrap_or_default())
    }

    fn from_scalar(value: impl Hash) -> Self {
        Self {
            content_hash: compute_hash((std::any::type_name_of_val(&value), value)),
            ..Self::default()
        }
    }

    fn with_type(self, name: impl Hash) -> Self {
        Self { type_hash: compute_hash((name, self.type_hash)), ..self }
    }
}

pub fn compute_hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

struct ShapeSerializer;

/// Collects the fields or elements of one shape.
struct ShapeBuilder {
    shape: Shape,
    /// The externally tagged variant that contains the shape.
    variant: Option<&'static str>,
    pending_key: String,
}

impl ShapeBuilder {
    fn new(kind: Kind, name: &str, variant: Option<&'static str>) -> Self {
        let shape = Shape { kind, ..Shape::default() }.with_type(name);
        Self { shape, variant, pending_key: String::new() }
    }

    fn add_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.shape.elements.push(Shape::new(value)?);
        Ok(())
    }

    fn add_field<T: Serialize + ?Sized>(&mut self, key: String, value: &T) -> Result<(), Error> {
        let field = Shape::new(value)?;
        if type_name::<T>() == type_name::<str>() {
            self.shape.type_hash = compute_hash((self.shape.type_hash, field.content_hash));
        }
        if self.shape.fields.contains_key(&key) {
            return Err(ser::Error::custom(format!("the key {key:?} occurs twice in one object")));
        }
        self.shape.fields.insert(key, field);
        Ok(())
    }

    fn build_shape(mut self) -> Shape {
        let shape = &mut self.shape;
        let mut elements: Vec<_> = shape.elements.iter().map(Shape::compute_digest).collect();
        if shape.kind == Kind::Sequence {
            elements.sort_unstable();
        }
        let fields = shape.fields.iter().map(|(key, field)| (key, field.compute_digest()));
        shape.content_hash = compute_hash((elements, fields.collect::<Vec<_>>()));
        match self.variant {
            Some(variant) => wrap_in_variant(variant, self.shape),
            None => self.shape,
        }
    }
}

fn wrap_in_variant(variant: &'static str, content: Shape) -> Shape {
    let mut builder = ShapeBuilder::new(Kind::Variant, "variant", None);
    builder.shape.fields.insert(variant.to_owned(), content);
    builder.build_shape()
}

macro_rules! serialize_scalars {
    ($($method:ident: $type:ty),* $(,)?) => {$(
        fn $method(self, value: $type) -> Result<Shape, Error> {
            Ok(Shape::from_scalar(value))
        }
    )*};
}

impl ser::Serializer for ShapeSerializer {
    type Ok = Shape;
    type Error = Error;
    type SerializeSeq = ShapeBuilder;
    type SerializeTuple = ShapeBuilder;
    type SerializeTupleStruct = ShapeBuilder;
    type SerializeTupleVariant = ShapeBuilder;
    type SerializeMap = ShapeBuilder;
    type SerializeStruct = ShapeBuilder;
    type SerializeStructVariant = ShapeBuilder;

    serialize_scalars! {
        serialize_bool: bool, serialize_char: char, serialize_str: &str, serialize_bytes: &[u8],
        serialize_i8: i8, serialize_i16: i16, serialize_i32: i32, serialize_i64: i64,
        serialize_u8: u8, serialize_u16: u16, serialize_u32: u32, serialize_u64: u64,
        serialize_i128: i128, serialize_u128: u128,
    }

    fn serialize_f32(self, value: f32) -> Result<Shape, Error> {
        Ok(Shape::from_scalar(value.to_bits()).with_type("f32"))
    }

    fn serialize_f64(self, value: f64) -> Result<Shape, Error> {
        Ok(Shape::from_scalar(value.to_bits()).with_type("f64"))
    }

    fn serialize_none(self) -> Result<Shape, Error> {
        Ok(Shape::default().with_type("None"))
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<Shape, Error> {
        Ok(Shape { is_optional: true, ..Shape::new(value)?.with_type("Some") })
    }

    fn serialize_unit(self) -> Result<Shape, Error> {
        Ok(Shape::default())
    }

    fn serialize_unit_struct(self, name: &'static str) -> Result<Shape, Error> {
        Ok(Shape::default().with_type(name))
    }

    fn serialize_unit_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
    ) -> Result<Shape, Error> {
        Ok(Shape { kind: Kind::VariantName, ..Shape::from_scalar(variant).with_type(name) })
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> Result<Shape, Error> {
        Ok(Shape::new(value)?.with_type(name))
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Result<Shape, Error> {
        Ok(wrap_in_variant(variant, Shape::new(value)?))
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<ShapeBuilder, Error> {
        Ok(ShapeBuilder::new(Kind::Sequence, "sequence", None))
    }

    fn serialize_tuple(self, _: usize) -> Result<ShapeBuilder, Error> {
        Ok(ShapeBuilder::new(Kind::Tuple, "tuple", None))
    }

    fn serialize_tuple_struct(self, name: &'static str, _: usize) -> Result<ShapeBuilder, Error> {
        Ok(ShapeBuilder::new(Kind::Tuple, name, None))
    }

    fn serialize_tuple_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<ShapeBuilder, Error> {
        Ok(ShapeBuilder::new(Kind::Tuple, name, Some(variant)))
    }

    fn serialize_map(self, _: Option<usize>) -> Result<ShapeBuilder, Error> {
        Ok(ShapeBuilder::new(Kind::Map, "map", None))
    }

    fn serialize_struct(self, name: &'static str, _: usize) -> Result<ShapeBuilder, Error> {
        Ok(ShapeBuilder::new(Kind::Struct, name, None))
    }

    fn serialize_struct_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<ShapeBuilder, Error> {
        Ok(ShapeBuilder::new(Kind::Struct, name, Some(variant)))
    }
}

macro_rules! collect_elements {
    ($($trait:ident :: $method:ident),* $(,)?) => {$(
        impl ser::$trait for ShapeBuilder {
            type Ok = Shape;
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
                self.add_element(value)
            }

            fn end(self) -> Result<Shape, Error> {
                Ok(self.build_shape())
            }
        }
    )*};
}

collect_elements! {
    SerializeSeq::serialize_element,
    SerializeTuple::serialize_element,
    SerializeTupleStruct::serialize_field,
    SerializeTupleVariant::serialize_field,
}

macro_rules! collect_fields {
    ($($trait:ident),*) => {$(
        impl ser::$trait for ShapeBuilder {
            type Ok = Shape;
            type Error = Error;

            fn serialize_field<T: Serialize + ?Sized>(
                &mut self,
                key: &'static str,
                value: &T,
            ) -> Result<(), Error> {
                self.add_field(key.to_owned(), value)
            }

            fn skip_field(&mut self, key: &'static str) -> Result<(), Error> {
                self.shape.skipped_fields.push(key);
                Ok(())
            }

            fn end(self) -> Result<Shape, Error> {
                Ok(self.build_shape())
            }
        }
    )*};
}

collect_fields!(SerializeStruct, SerializeStructVariant);

impl ser::SerializeMap for ShapeBuilder {
    type Ok = Shape;
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        // JSON writes a number or a boolean that is a key as its text in quotes.
        let json = serde_json::to_string(key)?;
        self.pending_key = if json.starts_with('"') { serde_json::from_str(&json)? } else { json };
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        let key = std::mem::take(&mut self.pending_key);
        self.add_field(key, value)
    }

    fn end(self) -> Result<Shape, Error> {
        Ok(self.build_shape())
    }
}
