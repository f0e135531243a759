//! Builds a client's settings from arguments, environment variables and files.

mod files;
mod hints;
mod login;
mod tls;

use std::time::Duration;

use serde_json::{Value, json};
use zk_mutex::{Backend, Client, ClientBuilder};

use self::hints::add_option_hint;
use self::login::Login;
use self::tls::TlsFiles;
use crate::args::Connection;
use crate::exit::Failure;
use crate::output::print_message;

/// The variables that the job does not inherit. It does inherit `ZK_TLS_CA`, so that a nested run
/// cannot fall back to plain text.
pub const CREDENTIAL_VARIABLES: [&str; 6] =
    ["ZK_AUTH", "ZK_AUTH_FILE", "ZK_SASL", "ZK_SASL_FILE", "ZK_TLS_CERT", "ZK_TLS_KEY"];

/// The connection settings, including the contents of their files.
#[derive(Clone)]
pub struct Settings {
    hosts: String,
    backend: Backend,
    session_timeout: Option<Duration>,
    pub connect_timeout: Option<Duration>,
    pub label: Option<String>,
    pub program: Option<String>,
    pub parent_threads: Vec<String>,
    digest: Option<Login>,
    sasl: Option<Login>,
    tls: Option<TlsFiles>,
}

impl Settings {
    pub fn read(args: &Connection) -> Result<Self, Failure> {
        let hosts = args.hosts.clone().filter(|hosts| !hosts.trim().is_empty());
        Ok(Self {
            hosts: hosts
                .ok_or_else(|| Failure::usage("no servers: give --hosts or set ZK_HOSTS"))?,
            backend: args.backend.unwrap_or_default(),
            session_timeout: args.session_timeout,
            connect_timeout: args.connect_timeout,
            label: None,
            program: None,
            parent_threads: Vec::new(),
            digest: Login::read(args.auth_file.as_deref(), "--auth-file", "ZK_AUTH")?,
            sasl: Login::read(args.sasl_file.as_deref(), "--sasl-file", "ZK_SASL")?,
            tls: TlsFiles::read(args)?,
        })
    }

    pub fn connect(&self) -> Result<Client, Failure> {
        self.connect_quietly().inspect(|client| self.report_granted_timeout(client))
    }

    /// Prints a line if the server has granted another timeout than `--session-timeout`.
    pub fn report_granted_timeout(&self, client: &Client) {
        let granted = client.session_timeout();
        if let Some(requested) = self.session_timeout
            && requested.as_millis() != granted.as_millis()
        {
            let [granted, requested] = [granted, requested].map(humantime::format_duration);
            print_message(&format!(
                "the server granted a session timeout of {granted}, not the requested {requested}"
            ));
        }
    }

    /// As [`Self::connect`], without [`Self::report_granted_timeout`].
    pub fn connect_quietly(&self) -> Result<Client, Failure> {
        let mut builder =
            Client::builder(&self.hosts).backend(self.backend).parent_threads(&self.parent_threads);
        if let Some(program) = &self.program {
            builder = builder.program(program);
        }
        if let Some(timeout) = self.session_timeout {
            builder = builder.session_timeout(timeout);
        }
        if let Some(timeout) = self.connect_timeout {
            builder = builder.connect_timeout(timeout);
        }
        if let Some(label) = &self.label {
            builder = builder.label(label);
        }
        if let Some(login) = &self.digest {
            builder = builder.digest_auth(&login.user, &login.password);
        }
        if let Some(login) = &self.sasl {
            builder = configure_sasl(builder, login)?;
        }
        if self.digest.iter().chain(&self.sasl).any(|login| login.is_verbatim) {
            builder = builder.verbatim_credentials();
        }
        if let Some(files) = &self.tls {
            builder = files.configure(builder)?;
        }
        builder.connect().map_err(add_option_hint)
    }

    /// Serializes the settings, secrets included, for the watchdog, which sets its own timeouts.
    pub fn to_json(&self) -> Value {
        json!([
            self.hosts,
            self.backend.to_string(),
            self.digest.as_ref().map(Login::to_json),
            self.sasl.as_ref().map(Login::to_json),
            self.tls.as_ref().map(TlsFiles::to_json),
        ])
    }

    pub fn from_json(json: Value) -> Option<Self> {
        let (hosts, backend, digest, sasl, tls): (_, String, Option<_>, Option<_>, Option<_>) =
            serde_json::from_value(json).ok()?;
        Some(Self {
            hosts,
            backend: backend.parse().ok()?,
            session_timeout: None,
            connect_timeout: None,
            label: None,
            program: None,
            parent_threads: Vec::new(),
            digest: digest.map(Login::from_json).transpose().ok()?,
            sasl: sasl.map(Login::from_json).transpose().ok()?,
            tls: tls.map(TlsFiles::from_json).transpose().ok()?,
        })
    }
}

#[cfg(feature = "sasl")]
fn configure_sasl(builder: ClientBuilder, login: &Login) -> Result<ClientBuilder, Failure> {
    Ok(builder.sasl_digest_md5(&login.user, &login.password))
}

#[cfg(not(feature = "sasl"))]
fn configure_sasl(_: ClientBuilder, _: &Login) -> Result<ClientBuilder, Failure> {
    Err(Failure::usage("this build has no SASL: install it with --features cli,sasl"))
}
