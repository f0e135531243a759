//! This library's locks, on default settings, with a thread for each contender.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use futures_lite::future::block_on;
use zk_mutex::{
    Backend, BatchedMutex, Client, Error, OwnedZkMutexGuard, ZkMutex, ZkMutexGuard, ZkRwLock,
    ZkSemaphore,
};

use super::Job;
use super::meter::{Meter, Recorder};
use crate::load::Keys;

const SLICE: Duration = Duration::from_millis(5);
const PERMITS: u32 = 4;
const HELD_KEY_COUNT: usize = 10_000;
/// The time in which new holders set the watches on their own nodes.
const OWN_NODE_WATCH_TIME: Duration = Duration::from_secs(1);

pub fn run(job: &Job<'_>, meter: &Meter) -> Vec<f32> {
    let pool = ContenderPool::connect(job, meter);
    match job.recipe {
        "mutex" => pool.run_mutex(),
        "beside-held" => {
            let _guards = pool.hold_other_keys();
            pool.run_mutex()
        }
        "background" => pool.run_keyed(
            |client, path| ZkMutex::new(client, path, ()),
            |client, path, key| ZkMutex::with_key(client, path, key, ()),
            |mutex, recorder| {
                ZkMutexGuard::release_in_background(run_critical_section(mutex.lock(), recorder))
            },
        ),
        "request" => pool.run(
            |client, path| ZkMutex::new(client, path, ()).map(Arc::new),
            |mutex, recorder| hold_and_release(mutex.request().wait(), recorder),
        ),
        "batched" => pool.run(
            |client, path| BatchedMutex::new(client, path, (), SLICE),
            |mutex, recorder| hold_and_release(mutex.lock(), recorder),
        ),
        "read-write" => pool.run_keyed(
            |client, path| ZkRwLock::new(client, path, ()),
            |client, path, key| ZkRwLock::with_key(client, path, key, ()),
            |lock, recorder| match fastrand::u8(..10) {
                0 => hold_and_release(lock.write(), recorder),
                _ => hold_and_release(lock.read(), recorder),
            },
        ),
        "semaphore" => pool.run_keyed(
            |client, path| ZkSemaphore::new(client, path, PERMITS),
            |client, path, key| ZkSemaphore::with_key(client, path, key, PERMITS),
            |semaphore, recorder| hold_and_release(semaphore.acquire(), recorder),
        ),
        other => panic!("no recipe {other:?}"),
    }
}

pub fn connect(host: &str, ca: Option<&str>) -> Client {
    let builder = match ca {
        None => crate::support::builder(host),
        Some(file) => {
            let ca = std::fs::read_to_string(file).expect("the CA certificate");
            Client::builder(host).backend(Backend::ZookeeperClient).tls(zk_mutex::Tls::new(ca))
        }
    };
    builder.connect().expect("a session")
}

fn hold_and_release<Guard>(guard: Result<Guard, Error>, recorder: &mut Recorder<'_>) {
    drop(run_critical_section(guard, recorder));
}

/// Runs the critical section, and returns the guard for the caller to release.
pub fn run_critical_section<Guard>(
    guard: Result<Guard, Error>,
    recorder: &mut Recorder<'_>,
) -> Guard {
    let guard = guard.expect("the lock");
    if let Some(time) = recorder.record_grant() {
        thread::sleep(time);
    }
    guard
}

pub struct ContenderPool<'a> {
    pub job: &'a Job<'a>,
    pub meter: &'a Meter,
    pub clients: Vec<Client>,
}

impl<'a> ContenderPool<'a> {
    pub fn connect(job: &'a Job<'a>, meter: &'a Meter) -> Self {
        let clients = job.host_of_each_client().map(|host| connect(host, job.ca)).collect();
        Self { job, meter, clients }
    }

    fn run_mutex(&self) -> Vec<f32> {
        self.run_keyed(
            |client, path| ZkMutex::new(client, path, ()),
            |client, path, key| ZkMutex::with_key(client, path, key, ()),
            |mutex, recorder| hold_and_release(mutex.lock(), recorder),
        )
    }

    /// Holds half of the keys on the first contender's client, and half on a client of their own.
    fn hold_other_keys(&self) -> Vec<OwnedZkMutexGuard<()>> {
        let clients = [self.clients[0].clone(), connect(self.job.hosts[0], self.job.ca)];
        let request_key = |index: usize| {
            let (client, key) = (&clients[index % 2], format!("held-{index}"));
            let mutex = ZkMutex::with_key(client, self.get_keyed_path(), key, ());
            Arc::new(mutex.expect("a lock")).request()
        };
        let requests: Vec<_> = (0..HELD_KEY_COUNT).map(request_key).collect();
        // An awaited guard does not wait for its delete.
        let guards = requests.into_iter().map(|request| block_on(request.into_future()));
        let guards = guards.collect::<Result<_, _>>().expect("the locks");
        thread::sleep(OWN_NODE_WATCH_TIME);
        guards
    }

    /// Its buckets stay between rounds, as they do for users.
    fn get_keyed_path(&self) -> String {
        format!("{}-keyed", self.job.directory)
    }

    /// As [`Self::run`], but a load that draws keys gets its locks from `with_key`.
    fn run_keyed<L: Sync>(
        &self,
        new: impl Fn(&Client, &str) -> Result<L, Error> + Sync,
        with_key: impl Fn(&Client, &str, &str) -> Result<L, Error> + Sync,
        operation: impl Fn(&L, &mut Recorder<'_>) + Sync,
    ) -> Vec<f32> {
        if self.job.load.keys == Keys::Fixed {
            return self.run(new, operation);
        }
        let (path, with_key, operation) = (&self.get_keyed_path(), &with_key, &operation);
        self.run_threads(self.job.contenders().map(|(client, mut keys)| {
            let client = &self.clients[client];
            move |recorder: &mut Recorder<'_>| {
                operation(&with_key(client, path, &keys.draw().name).expect("a lock"), recorder)
            }
        }))
    }

    pub fn run<L: Sync>(
        &self,
        new: impl Fn(&Client, &str) -> Result<L, Error> + Sync,
        operation: impl Fn(&L, &mut Recorder<'_>) + Sync,
    ) -> Vec<f32> {
        let Self { job, clients, .. } = self;
        let new = &|client: &Client, path: &str| new(client, path).expect("a lock");
        let operation = &operation;
        if job.load.keys != Keys::Fixed {
            return self.run_threads(job.contenders().map(|(client, mut keys)| {
                move |recorder: &mut Recorder<'_>| {
                    operation(&new(&clients[client], &keys.draw().path), recorder)
                }
            }));
        }
        let shape = job.load.shape;
        let locks_of =
            |client| -> Vec<L> { (0..shape.locks).map(|i| new(client, &job.path(i))).collect() };
        let locks: Vec<_> = clients.iter().map(locks_of).collect();
        let assignments = shape.assignments().map(|(client, lock)| &locks[client][lock]);
        self.run_threads(
            assignments.map(|lock| move |recorder: &mut Recorder<'_>| operation(lock, recorder)),
        )
    }

    /// Runs each of `operations` in a loop on its own thread, and returns all wait times.
    fn run_threads(
        &self,
        operations: impl Iterator<Item = impl FnMut(&mut Recorder<'_>) + Send>,
    ) -> Vec<f32> {
        let meter = self.meter;
        thread::scope(|scope| {
            let threads: Vec<_> = operations
                .map(|operation| scope.spawn(move || run_contender(meter, operation)))
                .collect();
            threads.into_iter().flat_map(|thread| thread.join().expect("no panic")).collect()
        })
    }
}

fn run_contender(meter: &Meter, mut operation: impl FnMut(&mut Recorder<'_>)) -> Vec<f32> {
    let mut recorder = meter.recorder();
    while recorder.start_acquisition() {
        operation(&mut recorder);
        if let Some(time) = recorder.pause() {
            thread::sleep(time);
        }
    }
    recorder.waits
}
