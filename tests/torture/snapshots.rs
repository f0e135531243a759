//! Faults in which a server replays transactions on top of a snapshot of a large tree.
//!
//! The workers' locks are never idle. Each snapshot therefore also overlaps a hand-over of locks
//! that were used only once, after which the server that replayed must still refuse them.

use std::array;

use zk_mutex::Client;
use zookeeper_client::CreateMode;

use crate::support::held_locks::HeldLocks;
use crate::support::snapshots::{PausedSnapshot, SnapshotControl};
use crate::support::{self, Admin, Ensemble, Options, Server, TEST_TIMEOUT};
use crate::tree;

/// The number of nodes of another application in the tree.
pub const BACKGROUND_NODE_COUNT: usize = 100_000;
const HANDOVER_LOCK_COUNT: usize = 10;
/// An operator's open directory.
const HANDOVER_DIRECTORY: &str = "/handovers";

/// The counts and violations of a run's snapshot faults.
#[derive(Debug, Default)]
pub struct SnapshotSummary {
    pub restart_count: usize,
    pub snap_sync_count: usize,
    /// The number of faults whose hand-over used credentials.
    pub credentials_count: usize,
    /// The paths that had two valid holders.
    pub double_grants: Vec<String>,
}

pub struct SnapshotFaults {
    pub summary: SnapshotSummary,
    controls: [SnapshotControl; 3],
}

/// Locks that pass from one new client to another.
struct Handover {
    paths: Vec<String>,
    /// The `digest_auth` user of both clients. No other nodes have that user's ACL.
    user: Option<String>,
}

/// Creates the operator's directory and the nodes of the other application.
pub fn populate_tree(operator: &Admin) {
    operator.create(HANDOVER_DIRECTORY, "");
    operator.create("/app", "");
    let paths: Vec<_> = (0..BACKGROUND_NODE_COUNT).map(|index| format!("/app/{index}")).collect();
    tree::create(operator, &paths, CreateMode::Persistent);
}

impl SnapshotFaults {
    pub fn new() -> Self {
        let controls = array::from_fn(|_| SnapshotControl::reserve());
        Self { summary: SnapshotSummary::default(), controls }
    }

    pub fn configure_server(&self, index: usize, options: Options) -> Options {
        self.controls[index].configure_server(options)
    }

    /// Has the server at `index` write a snapshot under load, and restarts it from that snapshot.
    pub fn restart_from_snapshot(&mut self, ensemble: &Ensemble, index: usize) {
        let handover = self.plan_handover(self.summary.restart_count);
        let holder = handover
            .run(&ensemble.servers()[(index + 1) % 3], || self.controls[index].start_snapshot());
        ensemble.restart(index);
        self.check_exclusion(ensemble, index, &handover, holder);
        self.summary.restart_count += 1;
    }

    /// Deletes the data of the follower `offset` indexes after the leader, and has it rejoin.
    ///
    /// All servers must be serving: an emptied follower that votes can lose committed writes.
    pub fn snap_sync_follower(&mut self, ensemble: &Ensemble, offset: usize) {
        let leader_index = ensemble.leader();
        let follower_index = (leader_index + offset) % 3;
        let follower = &ensemble.servers()[follower_index];
        let handover = self.plan_handover(self.summary.snap_sync_count + 1);
        let holder = handover.run(&ensemble.servers()[leader_index], || {
            follower.wipe();
            self.controls[leader_index].start_snap_sync(|| follower.launch())
        });
        self.check_exclusion(ensemble, follower_index, &handover, holder);
        self.summary.snap_sync_count += 1;
    }

    /// Chooses new paths, and a new user if `round_index` is even.
    fn plan_handover(&mut self, round_index: usize) -> Handover {
        let id = self.summary.restart_count + self.summary.snap_sync_count;
        let user = round_index.is_multiple_of(2).then(|| format!("user-{id}"));
        self.summary.credentials_count += usize::from(user.is_some());
        let format_path = |index| format!("{HANDOVER_DIRECTORY}/{id}-{index}");
        Handover { paths: (0..HANDOVER_LOCK_COUNT).map(format_path).collect(), user }
    }

    /// Tries the locks of `holder` through the server at `index`, once all servers serve.
    fn check_exclusion(
        &mut self,
        ensemble: &Ensemble,
        index: usize,
        handover: &Handover,
        holder: HeldLocks,
    ) {
        ensemble.servers().iter().for_each(Server::wait_until_serving);
        let other_client = handover.connect(&ensemble.servers()[index]);
        let double_grants = holder.find_double_grants(&other_client);
        self.summary.double_grants.extend(double_grants.into_iter().map(String::from));
        holder.release();
    }
}

impl Handover {
    /// Passes the locks on during the snapshot that `start_snapshot` pauses, with both clients
    /// connected to `server`. Returns the second holder when the snapshot is written.
    fn run(&self, server: &Server, start_snapshot: impl FnOnce() -> PausedSnapshot) -> HeldLocks {
        let first_holder = HeldLocks::acquire(self.connect(server), &self.paths);
        let second_client = self.connect(server);
        let snapshot = start_snapshot();
        first_holder.release();
        let second_holder = HeldLocks::acquire(second_client, &self.paths);
        snapshot.finish();
        second_holder
    }

    fn connect(&self, server: &Server) -> Client {
        let mut builder = support::builder(server.hosts()).session_timeout(TEST_TIMEOUT);
        if let Some(user) = &self.user {
            builder = builder.digest_auth(user, "secret");
        }
        builder.connect_timeout(TEST_TIMEOUT).connect().unwrap()
    }
}
