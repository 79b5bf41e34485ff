//! A relay that records what crosses the wire.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

pub(super) struct Tap {
    pub(super) port: u16,
    record: Arc<Mutex<Vec<u8>>>,
}

impl Tap {
    pub(super) fn before(server: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let tap = Self {
            port: listener.local_addr().unwrap().port(),
            record: Arc::default(),
        };
        let record = tap.record.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(("127.0.0.1", server)) else {
                    continue;
                };
                for ends in [[&near, &far], [&far, &near]] {
                    let ([from, to], record) =
                        (ends.map(|it| it.try_clone().unwrap()), record.clone());
                    thread::spawn(move || pass(from, to, &record));
                }
            }
        });
        tap
    }

    pub(super) fn saw(&self, text: &str) -> bool {
        memchr::memmem::find(&self.record.lock().unwrap(), text.as_bytes()).is_some()
    }
}

fn pass(mut from: TcpStream, mut to: TcpStream, record: &Mutex<Vec<u8>>) {
    let mut buffer = [0; 1 << 14];
    while let Ok(len @ 1..) = from.read(&mut buffer) {
        record.lock().unwrap().extend(&buffer[..len]);
        if to.write_all(&buffer[..len]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}
