use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use tokio::time::{MissedTickBehavior, interval};

use super::{Cause, Health, News};
use crate::net::Socket;

/// Exchanges news and heartbeats with `peer`, until one of the two is out of the group.
pub(super) async fn keep(health: &Health, socket: Socket, peer: usize, silence: Duration) {
    let period = (silence / 8).min(Duration::from_secs(1));
    // Silence is counted in this thread's own ticks, so a job that is suspended as a whole blames nobody.
    let missed = AtomicU32::new(0);
    let mut outbox = health.subscribe(peer);
    let listen = async {
        let mut heard = SystemTime::now();
        while let Ok(news) = socket.receive().await {
            heard = SystemTime::now();
            missed.store(0, Relaxed);
            health.learn(news);
        }
        // If this whole host was paused for that long, the peer may only have given up on it.
        let was_away = heard.elapsed().is_ok_and(|gap| gap > silence);
        health.learn(News::Gone(peer, if was_away { Cause::Silent(silence) } else { Cause::Ended }));
    };
    let speak = async {
        loop {
            let news = tokio::time::timeout(period, outbox.recv()).await.ok().flatten().unwrap_or(News::Beat);
            // Only the listener judges: what the peer said before it hung up is still to be read.
            let _ = socket.send(&news).await;
            if matches!(news, News::Gone(rank, cause) if rank == health.rank || (rank == peer && cause.is_doubtful()))
            {
                return;
            }
        }
    };
    let count = async {
        let mut ticks = interval(period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while period * missed.fetch_add(1, Relaxed) < silence {
            ticks.tick().await;
        }
        health.learn(News::Gone(peer, Cause::Silent(silence)));
        // The peer is told too, in case it wakes.
        tokio::time::sleep(period).await;
    };
    tokio::select! { biased; () = listen => {}, () = speak => {}, () = count => {} }
}
