//! Creates and removes many nodes quickly, between measurements.

use zookeeper_client::{Acls, Client, CreateMode};

use crate::support::{Admin, TEST_TIMEOUT, block_on, wait_until};

/// The number of writes in one transaction, which must stay under the servers' limit of 1 MiB.
const BATCH_SIZE: usize = 1000;

/// Creates `paths` in order, with the open ACL.
pub fn create(admin: &Admin, paths: &[String], mode: CreateMode) {
    let (client, options) = (admin.client(), mode.with_acls(Acls::anyone_all()));
    for batch in paths.chunks(BATCH_SIZE) {
        let mut writer = client.new_multi_writer();
        for path in batch {
            writer.add_create(path, b"", &options).expect("a valid path");
        }
        block_on(writer.commit()).expect("new nodes");
    }
}

/// Removes `path` and its descendants.
pub fn remove(admin: &Admin, path: &str) {
    // The server's container cleanup and closing sessions also delete nodes, which can fail a
    // transaction.
    wait_until(&format!("{path} is removed"), TEST_TIMEOUT, || {
        try_remove(&admin.client(), &[path.to_owned()]);
        !admin.exists(path)
    });
}

fn try_remove(client: &Client, paths: &[String]) {
    for batch in paths.chunks(BATCH_SIZE) {
        if !delete_batch(client, batch) {
            try_remove(client, &list_child_paths(client, batch));
            delete_batch(client, batch);
        }
    }
}

fn delete_batch(client: &Client, paths: &[String]) -> bool {
    let mut writer = client.new_multi_writer();
    for path in paths {
        writer.add_delete(path, None).expect("a valid path");
    }
    block_on(writer.commit()).is_ok()
}

fn list_child_paths(client: &Client, parents: &[String]) -> Vec<String> {
    // Each call sends its request immediately, so all are in flight before the first wait.
    let listings: Vec<_> = parents.iter().map(|parent| client.list_children(parent)).collect();
    let mut paths = Vec::new();
    for (parent, listing) in parents.iter().zip(listings) {
        let names = block_on(listing).unwrap_or_default();
        paths.extend(names.iter().map(|name| format!("{parent}/{name}")));
    }
    paths
}
