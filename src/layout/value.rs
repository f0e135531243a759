//! The data of a stored value's node: `{"format":1,"writers":[["<client>",7]],"value":…}`.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{self, Deserialize, DeserializeOwned, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

const FORMAT: u64 = 1;

/// How many clients' latest stores are remembered.
pub(crate) const MAX_WRITERS: usize = 64;

/// The number of recent stores that [`Writers::is_near_capacity`] considers.
const RECENT_STORES: u64 = 1024;

/// One store: its client's id, and its number among all stores of the value.
pub(crate) type StoreId = (String, u64);

/// The parsed data of a stored value's node.
#[derive(Default)]
pub(crate) struct Record<'a> {
    /// The JSON of the value. `None` if none was stored, or it was deleted.
    pub value: Option<&'a str>,
    pub writers: Writers,
    /// The JSON of any other fields, such as an operator's note, each with a comma before it.
    pub other_fields: String,
}

/// The latest store of each of the clients that stored last, oldest first.
#[derive(Clone, Default)]
pub(crate) struct Writers(Vec<StoreId>);

/// The fields of a JSON object in which no key occurs twice.
#[derive(Default)]
struct Fields<'a>(BTreeMap<String, &'a RawValue>);

/// Whether `later_data` records the store that wrote `data`. `None` if it cannot tell.
pub(crate) fn includes_store(later_data: &[u8], data: &[u8]) -> Option<bool> {
    Writers::recover(later_data).contains_store(&Writers::recover(data).0.pop()?)
}

impl<'a> Record<'a> {
    /// Empty `data` is equivalent to a missing node. An error gives the cause without the node's
    /// path.
    pub fn parse(data: &'a [u8]) -> Result<Self, String> {
        if data.is_empty() {
            return Ok(Self::default());
        }
        let mut fields: Fields<'a> = serde_json::from_slice(data).map_err(|error| {
            format!("its data is not a JSON object with distinct keys: {error}")
        })?;
        match fields.take_field("format")? {
            Some(FORMAT) => {}
            Some(newer @ FORMAT..) => {
                return Err(format!(
                    "it has format {newer}, and this release knows only {FORMAT}: upgrade zk-mutex"
                ));
            }
            _ => return Err(format!("its data lacks \"format\":{FORMAT}")),
        }
        let writers = Writers(fields.take_field("writers")?.unwrap_or_default());
        let value = fields.0.remove("value").map(RawValue::get);
        // The value may be in that field, so this must not read as a deleted value.
        if let (None, Some(key)) = (value, fields.0.keys().next()) {
            return Err(format!("its data has the unknown field {key:?}, and no \"value\""));
        }
        let other_fields = fields
            .0
            .into_iter()
            .map(|(key, json)| format!(",{}:{json}", serde_json::Value::from(key)));
        Ok(Self { value, writers, other_fields: other_fields.collect() })
    }

    pub fn encode(&self) -> Vec<u8> {
        let writers = serde_json::json!(self.writers.0);
        let value =
            self.value.map_or_default(|json| format!(r#","value":{json}{}"#, self.other_fields));
        format!(r#"{{"format":{FORMAT},"writers":{writers}{value}}}"#).into_bytes()
    }
}

impl Fields<'_> {
    fn take_field<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, String> {
        let parsed = self.0.remove(name).map(|raw| serde_json::from_str(raw.get())).transpose();
        parsed.map_err(|error| format!("its field {name:?} is wrong: {error}"))
    }
}

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = map.next_entry::<String, _>()? {
            if self.0.insert(key.clone(), value).is_some() {
                return Err(de::Error::custom(format!("{key:?} occurs twice")));
            }
        }
        Ok(self)
    }
}

impl Writers {
    /// Returns the list of writers in `data`, which may be otherwise corrupt, or an empty list.
    pub fn recover(data: &[u8]) -> Self {
        let mut fields: Fields<'_> = serde_json::from_slice(data).unwrap_or_default();
        Self(fields.take_field("writers").ok().flatten().unwrap_or_default())
    }

    /// The number of the latest store, or 0.
    pub fn store_count(&self) -> u64 {
        self.0.last().map_or(0, |&(_, number)| number)
    }

    /// Records the next store as one by `client`.
    pub fn add(&mut self, client: u64) -> StoreId {
        let number = self.store_count().wrapping_add(1);
        let store = (format!("{client:016x}"), number);
        self.0.retain(|(other, _)| *other != store.0);
        self.0.push(store.clone());
        self.0.drain(..self.0.len().saturating_sub(MAX_WRITERS));
        store
    }

    /// Whether so many clients have stored recently that an entry could soon be evicted.
    pub fn is_near_capacity(&self) -> bool {
        let mut numbers = self.0.iter().rev().map(|&(_, number)| number);
        match (numbers.next(), numbers.nth(MAX_WRITERS / 2)) {
            (Some(newest), Some(earlier)) => newest.wrapping_sub(earlier) < RECENT_STORES,
            _ => false,
        }
    }

    /// Whether `store` was applied, provided that its client has not stored since. Returns `None`
    /// if its entry may have been evicted.
    pub fn contains_store(&self, store: &StoreId) -> Option<bool> {
        if self.0.contains(store) {
            return Some(true);
        }
        let ((_, oldest), (_, newest)) = (self.0.first()?, self.0.last()?);
        let is_complete = self.0.len() < MAX_WRITERS || *oldest <= store.1;
        // If no store has that number or a later one, somebody has reset the list manually.
        (is_complete && *newest >= store.1).then_some(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn store_outcome_is_never_wrong_and_is_known_while_few_clients_store() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..300 {
            let (mut writers, clients) = (Writers::default(), rng.u64(2..200));
            (0..rng.u8(..)).for_each(|_| _ = writers.add(rng.u64(..clients)));
            let mut with_ours = writers.clone();
            let (ours, applied) = (with_ours.add(0), rng.bool());
            if applied {
                writers = with_ours;
            }
            let mut later = std::collections::BTreeSet::new();
            for _ in 0..rng.u8(1..) {
                later.insert(writers.add(rng.u64(1..clients)).0);
            }
            let expected = (later.len() < MAX_WRITERS).then_some(applied);
            let actual = writers.contains_store(&ours);
            assert!(actual == expected || actual == Some(applied), "{actual:?}, not {expected:?}");
        }
    }

    #[test]
    fn writers_are_many_only_while_many_clients_store() {
        let mut writers = Writers::default();
        for (clients, expected) in [(8, false), (40, true), (200, true), (8, false)] {
            (0..2000).for_each(|turn| _ = writers.add(turn % clients));
            assert_eq!(writers.is_near_capacity(), expected, "{clients} clients");
        }
    }

    #[test]
    fn null_is_a_value_and_a_missing_field_is_none() {
        for value in [Some("null"), None] {
            let data = Record { value, ..Record::default() }.encode();
            assert_eq!(Record::parse(&data).unwrap().value, value);
        }
    }
}
