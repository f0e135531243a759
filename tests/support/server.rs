//! One real ZooKeeper server in a temporary directory.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Child;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use super::process::{self, TemporaryDirectory};
use super::{Port, TEST_TIMEOUT, classes, init_log, java, wait_until};

/// The Logback configuration for Apache's own build, which by default logs every request.
const LOGBACK_CONFIG: &str = r#"<configuration>
  <appender name="out" class="ch.qos.logback.core.ConsoleAppender">
    <encoder><pattern>%level %logger - %msg%n</pattern></encoder>
  </appender>
  <root level="warn"><appender-ref ref="out"/></root>
</configuration>"#;

type PrepareDataDirectory = Arc<dyn Fn(&Path) + Send + Sync>;

/// A compiled class that starts the server in place of `QuorumPeerMain`.
#[derive(Clone)]
pub struct MainClass {
    pub name: &'static str,
    pub directory: PathBuf,
}

/// The settings of a server. By default it grants session timeouts from 1 s to 60 s.
#[derive(Clone)]
pub struct Options {
    pub tick: Duration,
    /// Sync each write to disk and leave the JVM untuned, as in production.
    pub durable: bool,
    /// Start from an archive of the classes, unless durable.
    pub archived_classes: bool,
    /// Lines for `zoo.cfg`, which override the defaults.
    pub config: Vec<String>,
    pub jvm_args: Vec<String>,
    pub main_class: Option<MainClass>,
    /// Fills the data directory before the first start.
    pub prepare: Option<PrepareDataDirectory>,
}

impl Default for Options {
    fn default() -> Self {
        let tick = Duration::from_millis(200);
        Self {
            tick,
            durable: false,
            archived_classes: true,
            config: Vec::new(),
            jvm_args: Vec::new(),
            main_class: None,
            prepare: None,
        }
    }
}

impl Options {
    pub fn tick(self, tick: Duration) -> Self {
        Self { tick, ..self }
    }

    pub fn durable(self) -> Self {
        Self { durable: true, ..self }
    }

    pub fn config(mut self, line: impl Into<String>) -> Self {
        self.config.push(line.into());
        self
    }

    pub fn jvm_arg(mut self, arg: impl Into<String>) -> Self {
        self.jvm_args.push(arg.into());
        self
    }

    pub fn prepare(self, prepare: impl Fn(&Path) + Send + Sync + 'static) -> Self {
        Self { prepare: Some(Arc::new(prepare)), ..self }
    }
}

/// A server on a free loopback port. It is killed when it is dropped or this process exits.
pub struct Server {
    options: Options,
    jvm: Mutex<Option<Child>>,
    port: Port,
    directory: TemporaryDirectory,
}

impl Server {
    pub fn start() -> Self {
        Self::with(Options::default())
    }

    /// The one server that the tests of a binary share. Do not kill it.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Server> = OnceLock::new();
        SHARED.get_or_init(Self::start)
    }

    /// Starts a server and waits until it serves.
    pub fn with(options: Options) -> Self {
        let server = Self::configure(options, 1);
        server.restart();
        server
    }

    pub(super) fn configure(options: Options, id: usize) -> Self {
        init_log();
        let (port, directory) = (Port::reserve(), TemporaryDirectory::create());
        let data = directory.path().join("data");
        fs::create_dir(&data).expect("create the data directory");
        fs::write(data.join("myid"), id.to_string()).expect("write myid");
        if let Some(prepare) = &options.prepare {
            prepare(&data);
        }
        let mut lines = vec![
            format!("dataDir={}", data.display()),
            format!("clientPort={}", port.number()),
            format!("tickTime={}", options.tick.as_millis()),
        ];
        let fixed = [
            "clientPortAddress=127.0.0.1",
            "admin.enableServer=false",
            "4lw.commands.whitelist=*",
            "maxClientCnxns=0",
            "clientPortListenBacklog=1024",
            "minSessionTimeout=1000",
            "maxSessionTimeout=60000",
            // A new leader that no follower joins waits this many ticks before the next election.
            "initLimit=25",
            "syncLimit=25",
        ];
        lines.extend(fixed.map(String::from));
        if !options.durable {
            lines.extend(["forceSync=no", "preAllocSize=1024"].map(String::from));
        }
        lines.extend(options.config.iter().cloned());
        fs::write(directory.path().join("zoo.cfg"), lines.join("\n")).expect("write zoo.cfg");
        fs::write(directory.path().join("logback.xml"), LOGBACK_CONFIG).expect("write logback.xml");
        Self { options, jvm: Mutex::new(None), port, directory }
    }

    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }

    /// The connection string.
    pub fn hosts(&self) -> String {
        self.addr().to_string()
    }

    /// Sends SIGKILL to the server, if it is running. Its port stays reserved and its data is kept.
    pub fn kill(&self) {
        if let Some(mut jvm) = self.jvm.lock().take() {
            let _ = jvm.kill();
            let _ = jvm.wait();
        }
    }

    /// Sends SIGTERM to the server, and waits until it exits.
    pub fn stop(&self) {
        self.send_signal("TERM");
        // `Child::wait` would close the JVM's standard input, so its supervisor would kill it.
        let has_exited = |jvm: &mut Child| jvm.try_wait().is_ok_and(|exit| exit.is_some());
        wait_until("the server exits", TEST_TIMEOUT, || {
            self.jvm.lock().take_if(has_exited).is_some()
        });
    }

    /// Kills the server if it runs, starts it on the same port and data, and waits until it serves.
    pub fn restart(&self) {
        self.launch();
        self.wait_until_serving();
    }

    /// As [`restart`](Self::restart), without the wait.
    pub fn launch(&self) {
        let name = self.options.main_class.as_ref().map(|class| class.name);
        self.spawn_jvm(name.unwrap_or("org.apache.zookeeper.server.quorum.QuorumPeerMain"));
    }

    /// Restarts an ensemble member as a standalone server, so that its data can diverge.
    pub fn restart_alone(&self) {
        self.spawn_jvm("org.apache.zookeeper.server.ZooKeeperServerMain");
        self.wait_until_serving();
    }

    /// Kills the server, and deletes its snapshots and logs.
    pub fn wipe(&self) {
        self.kill();
        fs::remove_dir_all(self.directory.path().join("data/version-2")).expect("delete the data");
    }

    fn spawn_jvm(&self, class: &str) {
        self.kill();
        let log = File::options().create(true).append(true).open(self.directory.path().join("log"));
        let log = log.expect("open the server's log");
        let mut class_path = java::zookeeper_class_path();
        if let Some(main_class) = &self.options.main_class {
            // The class archive stays valid only if its class path is a prefix of this one.
            class_path += &format!(":{}", main_class.directory.display());
        }
        let mut command = process::create_supervised_command(java::executable());
        if !self.options.durable {
            command.args(java::LIGHT);
            command.args(self.options.archived_classes.then(classes::get_archive_flag).flatten());
        }
        command
            .args(["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"])
            .arg(format!(
                "-Dlogback.configurationFile={}/logback.xml",
                self.directory.path().display()
            ))
            .args(["-Dzookeeper.jmx.log4j.disable=true"])
            // From 3.9.6 on, the default FIPS mode rejects SASL with DIGEST-MD5.
            .args(["-Dzookeeper.fips-mode=false"])
            .args(&self.options.jvm_args)
            .args(["-cp", &class_path])
            .arg(class)
            .arg(self.directory.path().join("zoo.cfg"))
            .stdout(log.try_clone().expect("share the server's log"))
            .stderr(log);
        *self.jvm.lock() = Some(command.spawn().expect("run sh"));
    }

    /// Suspends the server with SIGSTOP. Its sockets stay open and unresponsive.
    pub fn pause(&self) {
        self.send_signal("STOP");
    }

    pub fn resume(&self) {
        self.send_signal("CONT");
    }

    fn send_signal(&self, name: &str) {
        process::signal(self.jvm.lock().as_ref().expect("the server is not running"), name);
    }

    /// Whether the server was started and not killed since.
    pub fn is_running(&self) -> bool {
        self.jvm.lock().is_some()
    }

    pub fn wait_until_serving(&self) {
        // Many JVMs may be starting at once.
        wait_until("the server serves", 2 * TEST_TIMEOUT, || {
            let exit = self.jvm.lock().as_mut().and_then(|jvm| jvm.try_wait().ok()?);
            assert!(exit.is_none(), "the server exited (see scripts/install):\n{}", self.log());
            self.mode().is_some()
        });
    }

    /// Returns `standalone`, `leader` or `follower`, or `None` while the server is not serving.
    pub fn mode(&self) -> Option<String> {
        let response = self.try_command("srvr", Duration::from_secs(1)).ok()?;
        response.lines().find_map(|line| line.strip_prefix("Mode: ")).map(String::from)
    }

    /// Returns the response to the four-letter command `word`, such as `mntr`.
    pub fn command(&self, word: &str) -> String {
        self.try_command(word, TEST_TIMEOUT).unwrap_or_else(|error| panic!("{word}: {error}"))
    }

    /// Returns the integer metric `name` from `mntr`, such as `zk_watch_count`.
    pub fn metric(&self, name: &str) -> u64 {
        let response = self.command("mntr");
        let value = |line: &str| line.strip_prefix(name)?.strip_prefix('\t')?.parse().ok();
        response.lines().find_map(value).unwrap_or_else(|| panic!("no {name} in:\n{response}"))
    }

    /// Whether `session` is connected to the plaintext port. False if the server is down.
    pub fn serves(&self, session: i64) -> bool {
        let connections = self.try_command("cons", TEST_TIMEOUT).unwrap_or_default();
        connections.contains(&format!("sid={session:#x},"))
    }

    /// Returns the server's output, which consists of its warnings and errors.
    pub fn log(&self) -> String {
        fs::read_to_string(self.directory.path().join("log")).unwrap_or_default()
    }

    fn try_command(&self, word: &str, timeout: Duration) -> io::Result<String> {
        let mut stream = TcpStream::connect_timeout(&self.addr(), timeout)?;
        stream.set_read_timeout(Some(timeout))?;
        stream.write_all(word.as_bytes())?;
        let mut response = String::new();
        stream.read_to_string(&mut response)?;
        Ok(response)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
