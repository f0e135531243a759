//! The data of our nodes: one line, `zk-mutex host=… pid=… thread=… caller=… since=… call=…`,
//! and then those of ` holding=…`, ` parents=…`, ` program=…`, ` key=…` and ` label=…` that apply.

use std::fmt::Write;
use std::panic::Location;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

/// The first word of a lock node's data.
pub(crate) const MARK: &str = "zk-mutex";

/// The last word of a semaphore's node once it has a permit.
pub(crate) const ADMITTED: &str = " admitted";

/// This limit keeps a request small even if a thread's name is very long.
const MAX_FIELD_BYTES: usize = 256;

pub(crate) const MAX_LABEL_BYTES: usize = 1024;

/// How many held calls, and how many parents, a node lists at most.
pub(crate) const MAX_LIST_LENGTH: usize = 64;

const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

/// The caller that queued for a lock, as recorded in its node's data.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Owner {
    /// The machine's host name.
    pub host: String,
    /// The process id.
    pub pid: u32,
    /// The thread's name, or its id if it has none.
    pub thread: String,
    /// The file and line of the locking call.
    pub caller: String,
    /// The [`ClientBuilder::label`](crate::ClientBuilder::label) of the caller's client.
    pub label: Option<String>,
    /// The [`ClientBuilder::program`](crate::ClientBuilder::program) of the caller's client.
    pub program: Option<String>,
}

/// What a client writes into each of its nodes.
#[derive(Clone, Debug, Default)]
pub(crate) struct ClientInfo {
    pub label: Option<String>,
    pub program: Option<String>,
    /// The names of other processes' threads that keep their locks while this client waits.
    pub parents: Vec<String>,
}

/// Identifies a locking call, and says which locks cannot be released while it waits.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct CallInfo {
    pub number: u64,
    /// The numbers of the earlier calls whose borrowed guards the thread has. `None` unless the call
    /// blocks its thread without a timeout.
    pub held_calls: Option<Vec<u64>>,
}

impl CallInfo {
    /// A new call, with the next number.
    pub fn new(held_calls: Option<Vec<u64>>) -> Self {
        // One thread can lock twice in a millisecond, and get the same sequence number in a new
        // directory. The start is random, because containers can share a host name and a pid.
        static NEXT_NUMBER: LazyLock<AtomicU64> =
            LazyLock::new(|| AtomicU64::new(uuid::Uuid::new_v4().as_u64_pair().0 >> 16));
        Self { number: NEXT_NUMBER.fetch_add(1, Ordering::Relaxed), held_calls }
    }

    pub fn parse(data: &str) -> Option<Self> {
        let number: u64 = find_field(data, "call=")?.parse().ok()?;
        let held_calls = find_field(data, "holding=").and_then(|distances| {
            let distances = distances.split_terminator(',');
            distances.map(|distance| number.checked_sub(distance.parse().ok()?)).collect()
        });
        Some(Self { number, held_calls })
    }
}

/// The data for a node that the calling thread is about to queue.
pub(crate) fn describe(
    caller: &Location<'_>,
    call: &CallInfo,
    key: Option<&str>,
    client: &ClientInfo,
) -> String {
    static HOST: LazyLock<String> =
        LazyLock::new(|| escape(&gethostname::gethostname().to_string_lossy()));
    let thread = std::thread::current();
    let thread = thread.name().map_or_else(|| format!("{:?}", thread.id()), escape);
    let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
    let (host, pid, file, line) =
        (&*HOST, std::process::id(), escape(caller.file()), caller.line());
    let number = call.number;
    let mut data = format!(
        "{MARK} host={host} pid={pid} thread={thread} caller={file}:{line} since={since} call={number}"
    );
    if let Some(held_calls) = &call.held_calls {
        let distances: Vec<_> = held_calls.iter().map(|held| (number - held).to_string()).collect();
        data += " holding=";
        data += &distances.join(",");
    }
    if !client.parents.is_empty() {
        let names = client.parents.iter().take(MAX_LIST_LENGTH);
        let names: Vec<_> = names.map(|name| escape(name).replace(',', "%2C")).collect();
        _ = write!(data, " parents={}", names.join(","));
    }
    if let Some(program) = &client.program {
        _ = write!(data, " program={}", escape(program));
    }
    for (prefix, value) in [(" key=", key), (" label=", client.label.as_deref())] {
        if let Some(value) = value {
            data += prefix;
            data.extend(utf8_percent_encode(value, ESCAPED));
        }
    }
    data
}

/// Whether two nodes were created for one locking call of this library, as a node and its
/// replacement are.
pub(crate) fn is_same_call(one: &[u8], other: &[u8]) -> bool {
    let [one, other] =
        [one, other].map(|data| data.strip_suffix(ADMITTED.as_bytes()).unwrap_or(data));
    one == other && str::from_utf8(one).is_ok_and(|data| parse(data).is_some())
}

/// Parses a node's owner and the time at which it queued. After a migration, that time is earlier
/// than the node's `ctime`.
pub(crate) fn parse(data: &str) -> Option<(Owner, SystemTime)> {
    let field = |prefix| find_field(data, prefix);
    let owner = Owner {
        host: field("host=")?,
        pid: field("pid=")?.parse().ok()?,
        thread: field("thread=")?,
        caller: field("caller=")?,
        label: field("label="),
        program: field("program="),
    };
    let since = Duration::from_millis(field("since=")?.parse().ok()?);
    Some((owner, SystemTime::UNIX_EPOCH.checked_add(since)?))
}

/// The key in the data of a keyed lock's node.
pub(crate) fn parse_key(data: &str) -> Option<String> {
    find_field(data, "key=")
}

/// The [`ClientInfo::parents`] in a node's data.
pub(crate) fn parse_parents(data: &str) -> Vec<String> {
    let names = find_encoded_field(data, "parents=").unwrap_or_default();
    names.split_terminator(',').map(unescape).collect()
}

fn find_field(data: &str, prefix: &str) -> Option<String> {
    find_encoded_field(data, prefix).map(unescape)
}

fn find_encoded_field<'a>(data: &'a str, prefix: &str) -> Option<&'a str> {
    let fields = data.strip_prefix(MARK)?.strip_prefix(' ')?;
    fields.split(' ').find_map(|word| word.strip_prefix(prefix))
}

fn unescape(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn escape(text: &str) -> String {
    utf8_percent_encode(&text[..text.floor_char_boundary(MAX_FIELD_BYTES)], ESCAPED).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn describe_plain_call(caller: &Location<'_>) -> String {
        describe(caller, &CallInfo::new(None), None, &ClientInfo::default())
    }

    #[test]
    fn held_calls_parents_and_program_are_read_back() {
        let held_calls = vec![CallInfo::new(None).number, CallInfo::new(None).number];
        let parents = vec!["a,b c".to_owned(), "run-1".to_owned()];
        let client = ClientInfo { label: None, program: Some("my job\n".into()), parents };
        for held_calls in [None, Some(Vec::new()), Some(held_calls)] {
            let call = CallInfo::new(held_calls);
            let data = describe(Location::caller(), &call, None, &client);
            assert_eq!(CallInfo::parse(&data), Some(call));
            assert_eq!(parse_parents(&data), client.parents);
            assert_eq!(parse(&data).unwrap().0.program, client.program);
        }
    }

    #[test]
    fn stored_held_calls_are_distances_and_malformed_ones_are_ignored() {
        let parse_held = |list| CallInfo::parse(&format!("zk-mutex call=9 holding={list}"));
        assert_eq!(parse_held("1,7").unwrap().held_calls, Some(vec![8, 2]));
        for list in ["10", "-1", "1,,2", "x"] {
            assert_eq!(parse_held(list).unwrap().held_calls, None, "{list}");
        }
    }

    #[test]
    fn any_thread_name_stays_one_field_of_one_line() {
        let name = "a b\n\u{1b}[2J pid=7 100% é admitted";
        let thread = std::thread::Builder::new().name(name.to_owned());
        let data =
            thread.spawn(|| describe_plain_call(Location::caller())).unwrap().join().unwrap();
        assert!(!data.contains(char::is_control) && !data.ends_with(ADMITTED), "{data}");
        let (owner, _) = parse(&data).unwrap();
        assert_eq!((owner.thread.as_str(), owner.pid), (name, std::process::id()));
    }

    #[test]
    fn any_key_and_label_stay_fields_of_one_line() {
        let label = "a\r\n\u{1b}[2J\u{202e} pid=7 100%41 é admitted".repeat(20);
        let client = ClientInfo { label: Some(label.clone()), ..ClientInfo::default() };
        let data = describe(Location::caller(), &CallInfo::new(None), Some(&label), &client);
        assert_eq!(parse_key(&data).as_ref(), Some(&label));
        assert!(data.bytes().all(|byte| matches!(byte, b' '..=b'~')), "{data}");
        assert!(data.rsplit(' ').next().unwrap().starts_with("label="), "{data}");
        let (owner, _) = parse(&data).unwrap();
        assert_eq!((owner.label, owner.pid), (Some(label), std::process::id()));
    }

    #[test]
    fn only_a_node_and_its_replacement_are_of_the_same_call() {
        let caller = Location::caller();
        let [first, second] = [(); 2].map(|()| describe_plain_call(caller));
        assert!(is_same_call(first.as_bytes(), format!("{first}{ADMITTED}").as_bytes()));
        assert!(!is_same_call(first.as_bytes(), second.as_bytes()));
        assert!(!is_same_call(b"10.0.0.1", b"10.0.0.1"));
    }

    #[test]
    fn the_stored_form_parses_and_unknown_fields_are_skipped() {
        let (owner, since) =
            parse("zk-mutex host=h pid=1 new=x thread=a%20b caller=f.rs:2 since=3 admitted")
                .unwrap();
        assert_eq!(owner.label, None);
        assert_eq!([owner.host, owner.thread, owner.caller], ["h", "a b", "f.rs:2"]);
        assert_eq!(since, SystemTime::UNIX_EPOCH + Duration::from_millis(3));
        assert_eq!(parse("10.0.0.1"), None);
    }
}
