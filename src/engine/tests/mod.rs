//! Tests of single interleavings, driven step by step through the engine's interface.

mod connect_scheduler;
mod directories;
mod harness;
mod inconsistent_replica;
mod migration;
mod queues;
mod rejected_requests;
mod requests;
mod resumes;
mod stores;
mod transfers;
mod watchers;
mod zxid_check;
