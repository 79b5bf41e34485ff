//! A KME on loopback that answers as a closure tells it, from threads of its own.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use etsi_client::v014::{Address, Kme};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use crate::pki::Pki;

pub(crate) enum Act {
    Send(Vec<u8>),
    SendAndClose(Vec<u8>),
    Close,
    /// Says nothing until the client gives up.
    Hang,
}

pub(crate) trait Wire: Clone + Send + 'static {
    fn read(from: &mut dyn BufRead) -> io::Result<Self>;
}

pub(crate) struct Mock<R> {
    pub(crate) socket: SocketAddr,
    state: Arc<State<R>>,
}

struct State<R> {
    requests: Mutex<Vec<R>>,
    accepted: AtomicUsize,
    closed: AtomicUsize,
    stopped: AtomicBool,
}

impl<R: Wire> Mock<R> {
    /// Without `pki` it speaks plain TCP.
    pub(crate) fn start(
        pki: Option<&Pki>,
        script: impl Fn(&R) -> Act + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(State {
            requests: Mutex::default(),
            accepted: 0.into(),
            closed: 0.into(),
            stopped: false.into(),
        });
        let mock = Self {
            socket: listener.local_addr().unwrap(),
            state: state.clone(),
        };
        let (tls, script) = (pki.map(server_config), Arc::new(script));
        thread::spawn(move || {
            for tcp in listener.incoming().map(Result::unwrap) {
                if state.stopped.load(SeqCst) {
                    break;
                }
                state.accepted.fetch_add(1, SeqCst);
                tcp.set_nodelay(true).unwrap();
                let (state, tls, script) = (state.clone(), tls.clone(), script.clone());
                thread::spawn(move || {
                    let _ = match tls.map(|tls| ServerConnection::new(tls).unwrap()) {
                        Some(tls) => state.serve(StreamOwned::new(tls, &tcp), &*script),
                        None => state.serve(&tcp, &*script),
                    };
                    // Closing is not enough while another test's child process has a copy of it.
                    let _ = tcp.shutdown(std::net::Shutdown::Both);
                    state.closed.fetch_add(1, SeqCst);
                });
            }
        });
        mock
    }

    /// The requests since this was last called.
    pub(crate) fn take(&self) -> Vec<R> {
        std::mem::take(&mut self.state.requests.lock().unwrap())
    }

    pub(crate) fn accepted(&self) -> usize {
        self.state.accepted.load(SeqCst)
    }

    pub(crate) fn closed(&self) -> usize {
        self.state.closed.load(SeqCst)
    }
}

impl<R> Drop for Mock<R> {
    fn drop(&mut self) {
        self.state.stopped.store(true, SeqCst);
        let _ = TcpStream::connect(self.socket);
    }
}

impl<R: Wire> State<R> {
    fn serve(&self, stream: impl Read + Write, script: &dyn Fn(&R) -> Act) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        loop {
            let request = R::read(&mut stream)?;
            self.requests.lock().unwrap().push(request.clone());
            match script(&request) {
                Act::Send(bytes) => stream.get_mut().write_all(&bytes)?,
                Act::SendAndClose(bytes) => {
                    stream.get_mut().write_all(&bytes)?;
                    return stream.get_mut().flush();
                }
                Act::Close => return Ok(()),
                Act::Hang => return stream.read_exact(&mut [0]),
            }
            stream.get_mut().flush()?;
        }
    }
}

fn server_config(pki: &Pki) -> Arc<ServerConfig> {
    let certificate = |name| CertificateDer::from_pem_slice(&pki.read(name)).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut roots = RootCertStore::empty();
    roots.add(certificate("ca.pem")).unwrap();
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let key = PrivateKeyDer::from_pem_slice(&pki.read("kme.key")).unwrap();
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(clients.build().unwrap())
        .with_single_cert(vec![certificate("kme.pem")], key);
    config.unwrap().into()
}

#[derive(Clone, Debug)]
pub(crate) struct Http {
    /// The method and the target.
    pub(crate) line: String,
    pub(crate) headers: Vec<String>,
    pub(crate) body: Value,
}

impl Wire for Http {
    fn read(from: &mut dyn BufRead) -> io::Result<Self> {
        let lines = from
            .lines()
            .take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
        let head = lines.collect::<io::Result<Vec<_>>>()?;
        let (line, headers) = head.split_first().ok_or(io::ErrorKind::UnexpectedEof)?;
        let len = headers
            .iter()
            .find_map(|header| header.strip_prefix("Content-Length: "));
        let mut body = vec![0; len.map_or(0, |len| len.parse().unwrap())];
        from.read_exact(&mut body)?;
        Ok(Self {
            line: line.strip_suffix(" HTTP/1.1").unwrap().to_owned(),
            headers: headers.to_vec(),
            body: serde_json::from_slice(&body).unwrap_or_default(),
        })
    }
}

impl Http {
    pub(crate) fn is_status(&self) -> bool {
        self.line.ends_with("/status")
    }

    pub(crate) fn is_post(&self) -> bool {
        self.line.starts_with("POST")
    }

    fn query(&self, name: &str) -> Option<&str> {
        self.line
            .split(['?', '&'])
            .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    /// The IDs asked for, or made-up ones for as many keys as are asked for.
    pub(crate) fn ids(&self) -> Vec<String> {
        if let Some(wanted) = self.body["key_IDs"].as_array() {
            return wanted
                .iter()
                .map(|entry| entry["key_ID"].as_str().unwrap().into())
                .collect();
        }
        if let Some(id) = self.query("key_ID") {
            return vec![id.into()];
        }
        let number = self.body["number"]
            .as_u64()
            .or_else(|| self.query("number")?.parse().ok());
        (0..number.unwrap_or(1)).map(|n| format!("id{n}")).collect()
    }

    /// Answers as a faultless KME would.
    pub(crate) fn serve(&self) -> Act {
        match self.is_status() {
            true => reply(200, r#"{"key_size": 256}"#),
            false => reply(200, &container(&self.ids(), 32)),
        }
    }
}

impl Mock<Http> {
    pub(crate) fn address(&self) -> Address {
        self.socket.to_string().parse().unwrap()
    }

    pub(crate) fn kme(&self, pki: &Pki) -> Kme {
        Kme::new(&[self.address()], &pki.credentials(), None).unwrap()
    }

    /// Each request since the last call, as its method and how many keys it named.
    pub(crate) fn summary(&self) -> String {
        let describe = |request: &Http| match request.is_status() {
            true => "status".to_owned(),
            false => format!(
                "{}{}",
                if request.is_post() { "POST" } else { "GET" },
                request.ids().len()
            ),
        };
        self.take()
            .iter()
            .map(describe)
            .collect::<Vec<_>>()
            .join(" ")
    }
}

/// The key that the mocks give the ID `id`.
pub(crate) fn key_of(id: &str, len: usize) -> Vec<u8> {
    id.to_ascii_lowercase().bytes().cycle().take(len).collect()
}

pub(crate) fn container(ids: &[impl AsRef<str>], len: usize) -> String {
    let entry = |id: &str| json!({"key_ID": id, "key": STANDARD.encode(key_of(id, len))});
    json!({"keys": ids.iter().map(|id| entry(id.as_ref())).collect::<Vec<_>>()}).to_string()
}

pub(crate) fn http(code: u16, body: &str) -> Vec<u8> {
    format!(
        "HTTP/1.1 {code} X\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
    .into()
}

pub(crate) fn reply(code: u16, body: &str) -> Act {
    Act::Send(http(code, body))
}

pub(crate) fn refuse(code: u16, message: &str) -> Act {
    reply(code, &json!({"message": message}).to_string())
}
