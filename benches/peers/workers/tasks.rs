//! zookeeper-client's lock and the floor, with an async task for each contender.
//!
//! The crate does its I/O through `async-io`. An executor inside `async_io::block_on` polls that
//! reactor itself, so a reply reaches its task with no hop between threads.

use std::sync::Arc;

use async_executor::LocalExecutor;
use async_io::Timer;
use futures_lite::future;
use spawns_core::{Spawn, Task};
use zookeeper_client::{Acls, Client, CreateMode, LockOptions, LockPrefix};

use super::Job;
use super::keys::KeySource;
use super::meter::{Meter, Recorder};

/// One queue for the contenders and the crate's own tasks, so that they run in the order woken.
struct Tasks(LocalExecutor<'static>);

impl Spawn for Tasks {
    fn spawn(&self, task: Task) {
        self.0.spawn(Box::into_pin(task.future)).detach();
    }
}

pub fn run(job: &Job<'_>, meter: &Arc<Meter>) -> Vec<f32> {
    let tasks = Tasks(LocalExecutor::new());
    let _scope = spawns_core::enter(&tasks);
    async_io::block_on(tasks.0.run(async {
        let mut clients = Vec::new();
        for host in job.host_of_each_client() {
            clients.push(Client::connect(host).await.expect("a session"));
        }
        let contender = |(client, keys): (usize, KeySource)| {
            let (client, is_floor) = (clients[client].clone(), job.recipe == "floor");
            tasks.0.spawn(run_contender(client, keys, is_floor, Arc::clone(meter)))
        };
        let mut waits = Vec::new();
        for task in job.contenders().map(contender).collect::<Vec<_>>() {
            waits.extend(task.await);
        }
        for client in clients {
            // The close runs in the background, and must end before the executor does.
            let mut state = client.state_watcher();
            drop(client);
            while !state.changed().await.is_terminated() {}
        }
        waits
    }))
}

async fn run_contender(
    client: Client,
    mut keys: KeySource,
    is_floor: bool,
    meter: Arc<Meter>,
) -> Vec<f32> {
    let mut recorder = meter.recorder();
    while recorder.start_acquisition() {
        let key = keys.draw();
        if !is_floor {
            lock_and_release(&client, &key.path, &mut recorder).await;
        } else if key.is_new {
            create_and_delete_with_directory(&client, &key.path, &mut recorder).await;
        } else {
            create_and_delete(&client, &key.path, &mut recorder).await;
        }
        if let Some(time) = recorder.pause() {
            Timer::after(time).await;
        }
    }
    recorder.waits
}

/// This lock is released only by dropping it, which does not wait for the delete.
async fn lock_and_release(client: &Client, path: &str, recorder: &mut Recorder<'_>) {
    let prefix = LockPrefix::new_curator(path, "lock-").expect("a valid path");
    let directories = CreateMode::Container.with_acls(Acls::anyone_all());
    let options = LockOptions::new(Acls::anyone_all()).with_ancestor_options(directories);
    let lock = client.lock(prefix, b"", options.expect("valid options")).await.expect("the lock");
    run_critical_section(recorder).await;
    drop(lock);
    // Yielding sends the delete before the next create, so that a task never queues behind itself.
    future::yield_now().await;
}

async fn create_and_delete(client: &Client, path: &str, recorder: &mut Recorder<'_>) {
    let prefix = format!("{path}/node-");
    let options = CreateMode::EphemeralSequential.with_acls(Acls::anyone_all());
    let (_, sequence) = client.create(&prefix, b"", &options).await.expect("a node");
    run_critical_section(recorder).await;
    client.delete(&format!("{prefix}{sequence}"), None).await.expect("a deletion");
}

/// Creates the directory and the node in one transaction, and deletes both in another.
async fn create_and_delete_with_directory(
    client: &Client,
    path: &str,
    recorder: &mut Recorder<'_>,
) {
    let node = format!("{path}/node");
    let mut writer = client.new_multi_writer();
    for (path, mode) in [(path, CreateMode::Persistent), (&node, CreateMode::Ephemeral)] {
        writer.add_create(path, b"", &mode.with_acls(Acls::anyone_all())).expect("a valid path");
    }
    writer.commit().await.expect("a directory and a node");
    run_critical_section(recorder).await;
    for path in [&node, path] {
        writer.add_delete(path, None).expect("a valid path");
    }
    writer.commit().await.expect("a deletion");
}

async fn run_critical_section(recorder: &mut Recorder<'_>) {
    if let Some(time) = recorder.record_grant() {
        Timer::after(time).await;
    }
}
