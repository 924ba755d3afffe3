//! Who is alive. Each rank keeps heartbeats with a few others, and passes on to them all that it
//! learns, so every rank hears of a fault in a few hops, whatever its own thread is doing.

mod health;
mod heartbeat;
mod news;
mod service;

pub(crate) use health::{Health, State};
pub(crate) use news::{Cause, News, Verdict, Vote};
pub(crate) use service::{Lane, Service};
