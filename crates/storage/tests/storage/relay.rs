//! A loopback relay in front of a test server, which breaks connections on cue.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

/// What becomes of a request.
#[derive(Clone, Copy)]
pub(crate) enum Fate {
    Pass,
    /// The server never sees it, and the connection closes.
    Refuse,
    /// This many bytes of the answer pass, and then the connection closes.
    CutAfter(usize),
    /// This many bytes of the answer pass, and then there is silence.
    StallAfter(usize),
}

/// Given the first line of each piece that the client sends.
type Rule = Box<dyn FnMut(&str) -> Fate + Send>;

pub(crate) struct Relay {
    pub(crate) address: String,
    rule: Arc<Mutex<Rule>>,
}

impl Relay {
    pub(crate) fn to(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let relay = Self { address, rule: Arc::new(Mutex::new(Box::new(|_| Fate::Pass))) };
        let (rule, server) = (relay.rule.clone(), server.to_owned());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (rule, server) = (rule.clone(), TcpStream::connect(&server).unwrap());
                thread::spawn(move || relay_both_ways(&client, &server, &rule));
            }
        });
        relay
    }

    pub(crate) fn rule(&self, rule: impl FnMut(&str) -> Fate + Send + 'static) {
        *self.rule.lock().unwrap() = Box::new(rule);
    }
}

fn relay_both_ways(mut client: &TcpStream, mut server: &TcpStream, rule: &Mutex<Rule>) {
    let (allowed, cuts) = (AtomicUsize::new(usize::MAX), AtomicBool::new(false));
    let close = move || [client, server].map(|stream| stream.shutdown(Shutdown::Both));
    thread::scope(|scope| {
        let (allowed, cuts) = (&allowed, &cuts);
        scope.spawn(move || {
            let _ = for_each_piece(server, |piece| {
                let len = piece.len().min(allowed.load(SeqCst));
                allowed.fetch_sub(len, SeqCst);
                client.write_all(&piece[..len]).map(|()| len == piece.len() || !cuts.load(SeqCst))
            });
            close()
        });
        let _ = for_each_piece(client, |piece| {
            let start = String::from_utf8_lossy(&piece[..piece.len().min(400)]);
            match rule.lock().unwrap()(start.lines().next().unwrap_or_default()) {
                Fate::Pass => {}
                Fate::Refuse => return Ok(false),
                fate @ (Fate::CutAfter(bytes) | Fate::StallAfter(bytes)) => {
                    cuts.store(matches!(fate, Fate::CutAfter(_)), SeqCst);
                    allowed.store(bytes, SeqCst);
                }
            }
            server.write_all(piece).map(|()| true)
        });
        let _ = close();
    });
}

/// Goes on until the stream ends or `pass` returns false.
fn for_each_piece(mut stream: &TcpStream, mut pass: impl FnMut(&[u8]) -> io::Result<bool>) -> io::Result<()> {
    let mut buffer = vec![0; 256 << 10];
    loop {
        let len = stream.read(&mut buffer)?;
        if len == 0 || !pass(&buffer[..len])? {
            return Ok(());
        }
    }
}
