use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt::Debug;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{UnknownFields, decode, encode};

trait Stored: Serialize + DeserializeOwned {}
impl<T: Serialize + DeserializeOwned> Stored for T {}

fn run_update<T: Stored>(stored: &Value, change: impl FnOnce(&mut T)) -> Result<Value, String> {
    let stored = stored.to_string();
    let mut value: T = serde_json::from_str(&stored).unwrap();
    let unknown_fields = UnknownFields::find(Some(&stored), &value)?;
    change(&mut value);
    Ok(serde_json::from_str(&encode(&value, &unknown_fields)?).unwrap())
}

#[track_caller]
fn assert_update<T: Stored>(stored: &Value, change: impl FnOnce(&mut T), expected: Value) {
    assert_eq!(run_update(stored, change), Ok(expected));
}

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T, String>, expected_text: &str) {
    let error = result.unwrap_err();
    assert!(error.contains(expected_text), "{error}");
}

fn encode_new<T: Stored>(value: T) -> Result<String, String> {
    encode(&value, &UnknownFields::default())
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
struct Row {
    row: u64,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[test]
fn unknown_fields_stay_with_their_map_entry_and_are_removed_with_it() {
    type Rows = HashMap<u32, Option<Row>>;
    let stored = json!({"1": {"row": 1, "total": 10}, "2": {"row": 2, "total": [20]}});
    let increment = |rows: &mut Rows| rows.values_mut().flatten().for_each(|entry| entry.row += 1);
    let expected = json!({"1": {"row": 2, "total": 10}, "2": {"row": 3, "total": [20]}});
    assert_update(&stored, increment, expected);
    assert_update(&stored, |rows: &mut Rows| _ = rows.remove(&2), json!({"1": stored["1"]}));
    let expected = json!({"1": null, "2": stored["2"]});
    assert_update(&stored, |rows: &mut Rows| _ = rows.insert(1, None), expected);

    let rename_key = |rows: &mut Rows| {
        let entry = rows.remove(&2).unwrap();
        rows.insert(3, entry);
    };
    assert_refused(run_update(&stored, rename_key), "value.2, which holds some, may have been");
}

#[test]
fn array_with_unknown_fields_is_kept_if_unchanged_and_otherwise_refused() {
    type Lists = BTreeMap<String, Vec<Row>>;
    let stored = json!({"new": [{"row": 1}, {"row": 2, "total": 5}], "old": [{"row": 3}]});
    let clear = |lists: &mut Lists| lists.get_mut("old").unwrap().clear();
    assert_update(&stored, clear, json!({"new": stored["new"], "old": []}));
    let reverse = |lists: &mut Lists| lists.get_mut("new").unwrap().reverse();
    assert_refused(run_update(&stored, reverse), "the array value.new");

    let unsorted = json!([{"row": 2, "total": 5}, {"row": 1}, {"row": 1, "total": 6}]);
    assert_update(&unsorted, |_: &mut BTreeSet<Row>| {}, unsorted.clone());
    assert_update(&unsorted, |_: &mut HashSet<Row>| {}, unsorted.clone());
}

#[test]
fn known_fields_that_are_omitted_do_not_come_back() {
    #[derive(Default, Serialize, Deserialize)]
    #[serde(default)]
    struct Settings {
        #[serde(skip_serializing_if = "Option::is_none")]
        owner: Option<String>,
        #[serde(alias = "old_name")]
        name: Value,
        #[serde(skip_serializing)]
        _legacy: u64,
        #[serde(skip_serializing)]
        _retired: IgnoredAny,
    }
    let stored =
        json!({"owner": "a", "old_name": {"k": 1}, "_legacy": 7, "_retired": {"k": 1}, "new": 1});
    let expected = json!({"name": {"k": 1}, "new": 1});
    assert_update(&stored, |settings: &mut Settings| settings.owner = None, expected);
    // Nor do they make an array ambiguous.
    let stored = json!([{"owner": null, "old_name": 1, "_retired": 2}]);
    let push = |list: &mut Vec<Settings>| list.push(Settings::default());
    assert_update(&stored, push, json!([{"name": 1}, {"name": null}]));
}

#[test]
fn unknown_fields_inside_an_omitted_field_are_kept_or_refused() {
    #[derive(Default, Serialize, Deserialize)]
    #[serde(default)]
    struct JobRecord {
        #[serde(alias = "position", skip_serializing_if = "is_default")]
        cursor: Row,
    }
    let create_job = |row| json!({"cursor": {"row": row, "total": 5}});
    assert_update(&create_job(0), |_: &mut JobRecord| {}, create_job(0));
    assert_update(&create_job(0), |job: &mut JobRecord| job.cursor.row = 1, create_job(1));
    let expected = json!({"cursor": {"total": 5}});
    assert_update(&create_job(1), |job: &mut JobRecord| job.cursor.row = 0, expected);
    let renamed = json!({"position": {"row": 1, "total": 5}});
    assert_refused(run_update(&renamed, |_: &mut JobRecord| {}), "value.position");
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type")]
enum Phase {
    Queued {
        id: u64,
    },
    Running {
        id: u64,
    },
    #[serde(other)]
    Other,
}

#[test]
fn unknown_fields_of_a_variant_never_reach_another_variant() {
    let stored = json!({"type": "Queued", "id": 1, "priority": 9});
    let expected = json!({"type": "Queued", "id": 2, "priority": 9});
    assert_update(&stored, |phase| *phase = Phase::Queued { id: 2 }, expected);
    let result = run_update(&stored, |phase| *phase = Phase::Running { id: 1 });
    assert_refused(result, "changed its variant");

    type External = Result<Row, Row>;
    let stored = json!({"Ok": {"row": 1, "total": 5}});
    let expected = json!({"Err": {"row": 2}});
    assert_update(&stored, |value: &mut External| *value = Err(Row { row: 2 }), expected);
    let move_row = |value: &mut External| *value = Err(Row { row: 1 });
    assert_refused(run_update(&stored, move_row), "may have been moved");
}

#[test]
fn flattened_struct_keeps_unknown_fields_and_an_unknown_variant() {
    #[derive(Serialize, Deserialize)]
    struct JobRecord {
        #[serde(flatten)]
        cursor: Row,
        #[serde(flatten)]
        phase: Phase,
    }
    let create_job = |row, phase| json!({"row": row, "type": phase, "id": 1, "total": 5});
    for phase in ["Queued", "Paused"] {
        let stored = create_job(1, phase);
        assert_update(&stored, |job: &mut JobRecord| job.cursor.row = 2, create_job(2, phase));
        let start = |job: &mut JobRecord| job.phase = Phase::Running { id: 1 };
        assert_refused(run_update(&stored, start), "changed its variant");
    }
}

#[test]
fn change_of_an_untagged_variant_with_unknown_fields_is_refused() {
    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Target {
        File { path: String },
        Host { port: u16 },
    }
    let stored = json!({"path": "a", "mode": 7});
    let expected = json!({"path": "b", "mode": 7});
    assert_update(&stored, |target| *target = Target::File { path: "b".into() }, expected);
    let result = run_update(&stored, |target| *target = Target::Host { port: 1 });
    assert_refused(result, "changed its variant");
}

#[test]
fn entries_of_one_type_share_a_probe_and_distinct_fields_are_limited() {
    let entries = (0..5000).map(|index| (index.to_string(), json!({"row": 1, "total": index})));
    let stored = Value::Object(entries.collect());
    assert_update(&stored, |_: &mut BTreeMap<String, Row>| {}, stored.clone());

    let stored = Value::Object((0..1001).map(|index| (index.to_string(), json!(0))).collect());
    assert_refused(run_update(&stored, |_: &mut Row| {}), "more than 1000");
}

#[test]
fn deeply_nested_unknown_field_is_kept() {
    let nested = format!("{}{}", "[".repeat(50_000), "]".repeat(50_000));
    let stored = format!(r#"{{"row":1,"deep":{nested}}}"#);
    let value: Row = decode(Some(&stored)).unwrap();
    let unknown_fields = UnknownFields::find(Some(&stored), &value).unwrap();
    assert!(encode(&value, &unknown_fields) == Ok(stored));
}

#[test]
fn value_that_would_read_back_as_another_is_refused() {
    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Id {
        Small(u32),
        Large(u64),
        Name(String),
        Path(String),
        Short { row: u64 },
        Long { row: u64, total: u64 },
    }
    assert_refused(encode_new(Some(f64::INFINITY)), "different value");
    assert_refused(encode_new(Some(None::<u8>)), "different value");
    assert_refused(encode_new(Some(())), "different value");
    assert_refused(encode_new(Id::Path("a".into())), "different value");
    assert_refused(encode_new(vec![Id::Name("a".into()), Id::Large(1)]), "value[1] would");
    let nested = BTreeMap::from([("id".to_owned(), Id::Long { row: 1, total: 2 })]);
    assert_refused(encode_new(nested), "value.id would");
    assert!(encode_new([Id::Small(1), Id::Large(u64::MAX), Id::Short { row: 1 }]).is_ok());
    assert!(encode_new(std::borrow::Cow::<'static, str>::Borrowed("a")).is_ok());
}

#[test]
fn random_values_are_accepted_exactly_if_they_read_back_equal() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Number {
        Unsigned(u8),
        Signed(i64),
        Float(f64),
    }
    type Sample = (HashMap<i8, Option<Option<f32>>>, HashSet<u8>, Vec<Option<Number>>);
    let mut rng = fastrand::Rng::with_seed(9);
    let mut accepted_count = 0;
    for _ in 0..2000 {
        let mut sample = Sample::default();
        for _ in 0..rng.u8(..3) {
            let floats = [0.1, -0.0, f32::MAX, f32::NAN, f32::INFINITY];
            let float = (rng.u8(..8) > 0).then(|| rng.choice(floats).unwrap());
            sample.0.insert(rng.i8(..), rng.bool().then_some(float));
            sample.1.extend([rng.u8(..), rng.u8(..), rng.u8(..)]);
            sample.2.push(Some(match rng.u8(..3) {
                0 => Number::Unsigned(rng.u8(..)),
                1 => Number::Signed(rng.i64(-500..500)),
                _ => Number::Float(rng.choice([1.0, 1e300, 0.3, f64::NAN]).unwrap()),
            }));
        }
        let read_back = serde_json::from_str::<Sample>(&serde_json::to_string(&sample).unwrap());
        let is_equal = read_back.is_ok_and(|read_back| read_back == sample);
        assert_eq!(encode(&sample, &UnknownFields::default()).is_ok(), is_equal, "{sample:?}");
        accepted_count += usize::from(is_equal);
    }
    assert!((500..1500).contains(&accepted_count), "{accepted_count}");
}

/// Defines one version of a recursive schema, and a random edit of the fields that all versions have.
macro_rules! define_tree {
    ($name:ident { $($extra_field:ident),* }) => {
        #[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        struct $name {
            id: u64,
            #[serde(skip_serializing_if = "Option::is_none")]
            note: Option<u8>,
            #[serde(skip_serializing_if = "HashMap::is_empty")]
            map: HashMap<u8, $name>,
            list: Vec<$name>,
            $(#[serde(skip_serializing_if = "Option::is_none")] $extra_field: Option<u8>,)*
        }

        impl $name {
            /// Returns whether the edit is in a list.
            fn apply_edit(&mut self, rng: &mut fastrand::Rng) -> bool {
                let (key, new_tree) = (rng.u8(..3), Self { id: rng.u64(..), ..Self::default() });
                match rng.u8(..12) {
                    0 => self.id = rng.u64(..),
                    1 => self.note = rng.bool().then_some(key),
                    2 => _ = self.map.remove(&key),
                    3 => {
                        self.list.push(new_tree);
                        return true;
                    }
                    4 => return self.list.first_mut().map(|tree| tree.apply_edit(rng)).is_some(),
                    5..9 => return self.map.entry(key).or_insert(new_tree).apply_edit(rng),
                    _ => {}
                }
                false
            }
        }
    };
}

#[test]
fn random_edit_by_an_old_version_equals_that_edit_by_the_new_version() {
    define_tree!(OldTree {});
    define_tree!(NewTree { total });

    fn set_totals(tree: &mut NewTree, rng: &mut fastrand::Rng) {
        tree.total = rng.bool().then(|| rng.u8(..));
        for key in 0..3 {
            tree.map.get_mut(&key).into_iter().for_each(|child| set_totals(child, rng));
        }
        tree.list.iter_mut().for_each(|child| set_totals(child, rng));
    }

    let mut rng = fastrand::Rng::with_seed(8);
    let mut refused_count = 0;
    for _ in 0..1000 {
        let mut tree = NewTree::default();
        (0..rng.u8(..30)).for_each(|_| _ = tree.apply_edit(&mut rng));
        set_totals(&mut tree, &mut rng);
        let mut same_rng = rng.clone();
        let result =
            run_update(&json!(tree), |old: &mut OldTree| _ = old.apply_edit(&mut same_rng));
        let is_in_list = tree.apply_edit(&mut rng);
        match result {
            Ok(stored) => assert_eq!(stored, json!(tree)),
            Err(error) => {
                assert!(is_in_list && error.contains("the array"), "{error}");
                refused_count += 1;
            }
        }
    }
    assert!((1..300).contains(&refused_count), "{refused_count}");
}
