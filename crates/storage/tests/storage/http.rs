//! A loopback HTTP server whose every answer is scripted.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) target: String,
    pub(crate) headers: HashMap<String, String>,
}

pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: Vec<(&'static str, String)>,
    pub(crate) body: Vec<u8>,
    pub(crate) ending: Ending,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    Whole,
    /// Half of the body, and then the connection closes.
    CutOff,
    /// Half of the body, and then nothing.
    Stalled,
}

impl Reply {
    pub(crate) fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: Vec::new(), body: body.into(), ending: Ending::Whole }
    }

    /// The part of `file` that `request` asks for.
    pub(crate) fn ranged(request: &Request, file: &[u8]) -> Self {
        let Some(range) = request.headers.get("range") else { return Self::new(200, file) };
        let (first, last) = range.trim_start_matches("bytes=").split_once('-').unwrap();
        Self::new(206, &file[first.parse().unwrap()..=last.parse().unwrap()])
            .header("content-range", format!("bytes {first}-{last}/{}", file.len()))
    }

    pub(crate) fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }
}

pub(crate) struct Server {
    pub(crate) url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub(crate) fn start(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let log = requests.clone();
        let answer = Arc::new(move |request: Request| {
            log.lock().unwrap().push(request.clone());
            answer(&request)
        });
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let answer = answer.clone();
                thread::spawn(move || serve(stream, &*answer));
            }
        });
        Self { url, requests }
    }

    /// The requests since the last call.
    pub(crate) fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn serve(mut stream: TcpStream, answer: &dyn Fn(Request) -> Reply) -> io::Result<()> {
    let mut lines = BufReader::new(stream.try_clone()?).lines().map_while(Result::ok);
    while let Some(first) = lines.next() {
        let headers = lines.by_ref().map_while(|line| {
            line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
        });
        let reply =
            answer(Request { target: first.split(' ').nth(1).unwrap().into(), headers: headers.collect() });
        let headers: String =
            reply.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head =
            format!("HTTP/1.1 {} X\r\ncontent-length: {}\r\n{headers}\r\n", reply.status, reply.body.len());
        let sent = if reply.ending == Ending::Whole { reply.body.len() } else { reply.body.len() / 2 };
        stream.write_all(&[head.as_bytes(), &reply.body[..sent]].concat())?;
        if reply.ending == Ending::CutOff {
            break;
        }
    }
    Ok(())
}
