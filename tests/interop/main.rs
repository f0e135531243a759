//! Interoperability with the real Curator, kazoo and zookeeper-client, as docs/other-clients.md
//! specifies it.

#[path = "../support/mod.rs"]
mod support;

/// Generates one test per function and library.
macro_rules! with_each {
    ($libraries:tt: $($name:ident),* $(,)?) => {
        $(with_each!(@one $name $libraries);)*
    };
    (@one $name:ident [$($test:ident = $library:ident),*]) => {
        mod $name {$(
            #[test]
            fn $test() {
                super::$name($crate::peer::Library::$library);
            }
        )*}
    };
}

mod elections;
mod fixture;
mod layouts;
mod mutex;
mod peer;
mod rw_lock;

/// How long a test tries a lock, or observes a waiter, that must stay blocked.
const BUSY_WAIT_TIMEOUT: std::time::Duration = std::time::Duration::from_millis(100);
