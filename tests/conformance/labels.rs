//! The label that a client writes into its lock nodes.

use zk_mutex::{Error, ZkMutex, ZkSemaphore};

use crate::support::unique_path;
use crate::test_backend::TestBackend;

on_both!(label_is_read_verbatim_and_printed_escaped, label_has_at_most_1024_bytes,);

fn label_is_read_verbatim_and_printed_escaped(backend: &TestBackend) {
    let label = "10.0.0.5:80 é%20\r\n\u{1b}[2J pid=1 admitted";
    let (client, other) = (backend.client_with(|c| c.label(label)).unwrap(), backend.client());
    let path = unique_path("label");
    let pools = [&client, &other].map(|client| ZkSemaphore::new(client, &path, 2).unwrap());
    let _permits = pools.each_ref().map(|pool| pool.acquire().unwrap());

    let queue = other.contenders(&path).unwrap();
    let labels: Vec<_> = queue.iter().map(|c| c.owner.as_ref().unwrap().label.as_deref()).collect();
    assert_eq!(labels, [Some(label), None]);
    for text in [queue[0].to_string(), queue[0].data.clone().unwrap()] {
        assert!(text.contains("10.0.0.5:80") && !text.contains(char::is_control), "{text:?}");
    }
}

fn label_has_at_most_1024_bytes(backend: &TestBackend) {
    let longest = "é".repeat(512);
    let client = backend.client_with(|c| c.label(&longest)).unwrap();
    let mutex = ZkMutex::new(&client, unique_path("label"), ()).unwrap();
    let _guard = mutex.lock().unwrap();
    assert_eq!(mutex.contenders().unwrap().remove(0).owner.unwrap().label, Some(longest.clone()));

    let rejection = backend.client_with(|c| c.label(longest + "x")).unwrap_err();
    assert!(
        matches!(&rejection, Error::InvalidInput(reason) if reason.contains("1025 bytes")),
        "{rejection}"
    );
}
