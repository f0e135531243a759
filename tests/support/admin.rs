//! An operator's blocking client, which shares no code with the library.

use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use spawns_core::{Spawn, Task};
use zookeeper_client::{Acl, Acls, Client, Connector, CreateMode, Error, Stat};

use super::{TEST_TIMEOUT, wait_until};

/// Runs a future of `zookeeper-client` on this thread, and each task that it spawns on a new one.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct ThreadSpawner;

    impl Spawn for ThreadSpawner {
        fn spawn(&self, task: Task) {
            thread::spawn(move || block_on(Box::into_pin(task.future)));
        }
    }

    let _scope = spawns_core::enter(&ThreadSpawner);
    futures_lite::future::block_on(future)
}

/// An operator's client. Reads and deletes retry during an outage, on a new session if necessary.
pub struct Admin {
    hosts: String,
    connector: Connector,
    client: Mutex<Option<Client>>,
}

impl Admin {
    pub fn connect(hosts: impl AsRef<str>) -> Self {
        Self::open(hosts.as_ref(), Client::connector())
    }

    /// Connects with a digest identity.
    pub fn connect_as(hosts: impl AsRef<str>, user: &str, password: &str) -> Self {
        let identity = format!("{user}:{password}");
        Self::open(hosts.as_ref(), Client::connector().with_auth("digest", identity.as_bytes()))
    }

    #[cfg(feature = "sasl")]
    pub fn connect_with_sasl(hosts: impl AsRef<str>, user: &str, password: &str) -> Self {
        let sasl = zookeeper_client::SaslOptions::digest_md5(user.to_owned(), password.to_owned());
        Self::open(hosts.as_ref(), Client::connector().with_sasl(sasl))
    }

    fn open(hosts: &str, connector: Connector) -> Self {
        let connector = connector.with_session_timeout(Duration::from_secs(30));
        let admin = Self { hosts: hosts.to_owned(), connector, client: Mutex::new(None) };
        admin.client();
        admin
    }

    /// Returns the underlying client, for use with [`block_on`].
    pub fn client(&self) -> Client {
        let mut client = self.client.lock();
        wait_until("the operator connects", TEST_TIMEOUT, || {
            client.take_if(|client| client.state().is_terminated());
            if client.is_none() {
                *client = block_on(self.connector.clone().connect(&self.hosts)).ok();
            }
            client.is_some()
        });
        client.clone().expect("the wait ended")
    }

    /// Returns the names of the children, sorted by their last ten characters. A missing node has
    /// none.
    #[track_caller]
    pub fn children(&self, path: &str) -> Vec<String> {
        let mut names =
            self.retry_request(path, async |c| c.list_children(path).await).unwrap_or_default();
        names.sort_by_cached_key(|name| {
            let suffix = name.get(name.len().saturating_sub(10)..).map(String::from);
            (suffix, name.clone())
        });
        names
    }

    /// Waits until `path` has exactly `count` children, and returns their names.
    #[track_caller]
    pub fn wait_for_children(&self, path: &str, count: usize) -> Vec<String> {
        let mut names = Vec::new();
        wait_until(&format!("{path} has {count} children"), TEST_TIMEOUT, || {
            names = self.children(path);
            names.len() == count
        });
        names
    }

    #[track_caller]
    pub fn stat(&self, path: &str) -> Option<Stat> {
        self.retry_request(path, async |client| client.check_stat(path).await).flatten()
    }

    #[track_caller]
    pub fn exists(&self, path: &str) -> bool {
        self.stat(path).is_some()
    }

    /// The session of an ephemeral node that must exist.
    #[track_caller]
    pub fn owner(&self, path: &str) -> i64 {
        self.stat(path).expect("no such node").ephemeral_owner
    }

    /// The data of a node that must exist.
    #[track_caller]
    pub fn data(&self, path: &str) -> Vec<u8> {
        self.retry_request(path, async |client| client.get_data(path).await)
            .expect("no such node")
            .0
    }

    #[track_caller]
    pub fn set_data(&self, path: &str, data: impl AsRef<[u8]>) {
        self.retry_request(path, async |client| client.set_data(path, data.as_ref(), None).await)
            .expect("no such node");
    }

    #[track_caller]
    pub fn acl(&self, path: &str) -> Vec<Acl> {
        self.retry_request(path, async |client| client.get_acl(path).await).expect("no such node").0
    }

    #[track_caller]
    pub fn set_acl(&self, path: &str, acl: &[Acl]) {
        self.retry_request(path, async |client| client.set_acl(path, acl, None).await)
            .expect("no such node");
    }

    /// Creates a persistent node that is open to all, and its missing ancestors.
    #[track_caller]
    pub fn create(&self, path: &str, data: impl AsRef<[u8]>) {
        self.create_with(path, data, CreateMode::Persistent, Acls::anyone_all());
    }

    /// Creates an ephemeral sequential node, as another lock client would. Returns its full path.
    #[track_caller]
    pub fn create_sequential(&self, prefix: &str, data: impl AsRef<[u8]>) -> String {
        self.create_with(prefix, data, CreateMode::EphemeralSequential, Acls::anyone_all())
    }

    /// Creates a node with `mode` and `acls`, and its missing ancestors with the open ACL. Returns
    /// its full path.
    #[track_caller]
    pub fn create_with(
        &self,
        path: &str,
        data: impl AsRef<[u8]>,
        mode: CreateMode,
        acls: Acls<'_>,
    ) -> String {
        let client = self.client();
        let created = block_on(async {
            if let Some((parent, _)) =
                path.rsplit_once('/').filter(|(parent, _)| !parent.is_empty())
            {
                client.mkdir(parent, &CreateMode::Persistent.with_acls(Acls::anyone_all())).await?;
            }
            client.create(path, data.as_ref(), &mode.with_acls(acls)).await
        });
        let (_, sequence) = created.unwrap_or_else(|error| panic!("create {path}: {error}"));
        match mode {
            CreateMode::EphemeralSequential | CreateMode::PersistentSequential => {
                format!("{path}{sequence}")
            }
            _ => path.to_owned(),
        }
    }

    /// Deletes a childless node, and returns whether it existed.
    #[track_caller]
    pub fn delete(&self, path: &str) -> bool {
        self.retry_request(path, async |client| client.delete(path, None).await).is_some()
    }

    /// Sets the hard limits of `path`, as `setquota -N nodes -B bytes` does.
    pub fn set_quota(&self, path: &str, nodes: i32, bytes: i32) {
        let limits = format!("count=-1,bytes=-1=;byteHardLimit={bytes};countHardLimit={nodes}");
        self.create(&format!("/zookeeper/quota{path}/zookeeper_limits"), limits);
        self.create(&format!("/zookeeper/quota{path}/zookeeper_stats"), "count=0,bytes=0");
    }

    /// Deletes `path` and its descendants, as `deleteall` does: each level in one transaction.
    #[track_caller]
    pub fn delete_all(&self, path: &str) {
        wait_until(&format!("{path} is deleted"), TEST_TIMEOUT, || {
            let client = self.client();
            let mut writer = client.new_multi_writer();
            for name in self.children(path) {
                let child = format!("{path}/{name}");
                if self.stat(&child).is_some_and(|stat| stat.num_children > 0) {
                    self.delete_all(&child);
                } else {
                    writer.add_delete(&child, None).expect("a valid path");
                }
            }
            writer.add_delete(path, None).expect("a valid path");
            block_on(writer.commit()).is_ok() || !self.exists(path)
        });
    }

    /// Retries `request` until a server answers it. Returns `None` for `NoNode`.
    #[track_caller]
    fn retry_request<T>(
        &self,
        path: &str,
        request: impl AsyncFn(&Client) -> Result<T, Error>,
    ) -> Option<T> {
        let mut response = None;
        wait_until(&format!("a request on {path} is answered"), TEST_TIMEOUT, || {
            let client = self.client();
            // A follower may lag behind a write that another client has seen.
            match block_on(async { client.sync("/").await.and(request(&client).await) }) {
                Ok(value) => response = Some(value),
                Err(Error::NoNode) => {}
                Err(Error::ConnectionLoss | Error::SessionExpired | Error::SessionMoved)
                | Err(Error::Timeout | Error::Custom(_)) => return false,
                Err(error) => panic!("{path}: {error}"),
            }
            true
        });
        response
    }
}
