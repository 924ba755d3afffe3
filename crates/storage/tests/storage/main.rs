//! The integration tests, in one binary so that they link once. Those that need S3 or HDFS skip
//! themselves, saying so, unless they are run through `scripts/servers`.
#![allow(clippy::unwrap_used, clippy::panic, reason = "helpers of tests fail as tests do")]
#![cfg_attr(not(all(feature = "hdfs", feature = "s3")), allow(dead_code, reason = "helpers serve both"))]

mod conformance;
mod fork;
#[cfg(feature = "hdfs")]
mod hdfs;
mod http;
mod hub;
mod local;
#[cfg(any(feature = "hdfs", feature = "s3"))]
mod relay;
#[cfg(feature = "s3")]
mod s3;
mod site;
mod support;
