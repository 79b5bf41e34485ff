//! ETSI 004, byte by byte in QUBIP's format.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use qkdkem_tests::*;

const NULL: &[u8] = &[0; 16];
/// Chunk size, most and least bit/s, jitter, priority, timeout in ms, TTL in s.
const QOS: [u32; 7] = [32, 40_000, 5000, 10, 0, 60_000, 3600];

struct Sae {
    stream: TcpStream,
    uris: String,
}

impl Sae {
    fn pair(lab: &Lab) -> [Self; 2] {
        [("alice", "bob"), ("bob", "alice")].map(|(own, peer)| {
            let stream = TcpStream::connect(lab.site(own).address(Api::Etsi004Tcp)).unwrap();
            stream
                .set_read_timeout(Some(Duration::from_secs(90)))
                .unwrap();
            Self {
                stream,
                uris: format!("sae://{own}\0sae://{peer}\0"),
            }
        })
    }

    /// The status, and the rest of the payload.
    fn call(&mut self, kind: u8, payload: &[u8]) -> (u8, Vec<u8>) {
        let frame = [
            &[1, 0, 1, kind][..],
            &words(&[payload.len() as u32]),
            payload,
        ]
        .concat();
        self.stream.write_all(&frame).unwrap();
        let mut header = [0; 8];
        self.stream.read_exact(&mut header).unwrap();
        assert_eq!(header[..6], [1, 0, 1, kind + 1, 0, 0]);
        let mut reply = vec![0; u16::from_be_bytes([header[6], header[7]]).into()];
        self.stream.read_exact(&mut reply).unwrap();
        (reply[3], reply.split_off(4))
    }

    fn open_with(&mut self, qos: [u32; 7], ksid: &[u8]) -> (u8, Vec<u8>) {
        let mut mimetype = b"application/json".to_vec();
        mimetype.resize(256, 0);
        self.call(
            2,
            &[self.uris.as_bytes(), &words(&qos), &mimetype, ksid].concat(),
        )
    }

    /// The status, and the stream's ID if there is one.
    fn open(&mut self, ksid: &[u8]) -> (u8, Vec<u8>) {
        let (status, rest) = self.open_with(QOS, ksid);
        (status, rest.get(284..).unwrap_or_default().to_vec())
    }

    fn get_with(&mut self, ksid: &[u8], index: u32, capacity: u32) -> (u8, Vec<u8>) {
        self.call(4, &[ksid, &words(&[index, capacity])].concat())
    }

    fn key(&mut self, ksid: &[u8], index: u32) -> Result<Vec<u8>, u8> {
        match self.get_with(ksid, index, 0) {
            (0, rest) => {
                assert_eq!(
                    (&rest[..8], &rest[40..]),
                    (&words(&[index, 32])[..], &[0; 4][..])
                );
                Ok(rest[8..40].to_vec())
            }
            (status, _) => Err(status),
        }
    }

    fn close(&mut self, ksid: &[u8]) -> u8 {
        self.call(8, ksid).0
    }
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

fn joined(alice: &mut Sae, bob: &mut Sae) -> Vec<u8> {
    let (status, ksid) = alice.open(NULL);
    assert_eq!((status, bob.open(&ksid)), (0, (0, ksid.clone())));
    ksid
}

fn open_streams(lab: &Lab) -> [u64; 2] {
    ["alice", "bob"].map(|sae_id| lab.site(sae_id).counts().open_streams)
}

#[test]
fn both_ends_read_each_key_once() {
    let lab = Lab::default();
    let [mut alice, mut bob] = Sae::pair(&lab);
    let ksid = joined(&mut alice, &mut bob);
    let keys = [0, 1].map(|index| bob.key(&ksid, index).unwrap());
    assert_ne!(keys[0], keys[1]);
    assert_eq!(
        (bob.key(&ksid, 0), bob.close(&ksid), open_streams(&lab)),
        (Err(2), 0, [1, 0])
    );

    assert_eq!(alice.key(&ksid, 0).as_ref(), Ok(&keys[0]));
    assert_eq!(
        (alice.close(&ksid), alice.close(&ksid), open_streams(&lab)),
        (0, 3, [0, 0])
    );
    let counts = lab.counts().keys();
    assert_eq!(
        (
            counts.drawn,
            counts.collected,
            counts.expired,
            counts.waiting
        ),
        (2, 1, 1, 0)
    );
}

#[test]
fn each_refusal_has_its_status() {
    let lab = Lab::new(Spec::default().store(1, 1000.0));
    let [mut alice, mut bob] = Sae::pair(&lab);
    lab.site("alice").inject_times(Fault::PeerNotConnected, 1);
    let (status, ksid) = alice.open(NULL);
    assert_eq!(
        (status, alice.key(&ksid, 0), alice.open(&ksid).0),
        (1, Err(3), 5)
    );

    assert_eq!(bob.open(&ksid).0, 0);
    lab.site("bob").inject_times(Fault::Empty, 1);
    assert_eq!(bob.key(&ksid, 0), Err(2));
    let (status, needed) = bob.get_with(&ksid, 0, 1);
    assert_eq!((status, lab.keys()), (8, (0, 0)));
    let (status, reply) = bob.get_with(&ksid, 0, needed[3].into());
    assert_eq!(
        (status, &reply[44..]),
        (0, &br#"{"age": 0, "hops": 0}"#[..])
    );

    let (status, offer) = alice.open_with([32, 0, u32::MAX, 0, 0, 1, 1], NULL);
    assert_eq!(
        (status, &offer[8..12], &offer[284..]),
        (7, &words(&[256_000])[..], NULL)
    );
    for uris in ["sae://alice\0sae://eve\0", "alice\0sae://bob\0"] {
        alice.uris = uris.to_owned();
        assert_eq!(alice.open(NULL).0, 4);
    }
    assert_eq!(open_streams(&lab), [1, 1]);
}

#[test]
fn a_blocked_first_caller_waits_for_its_peer_or_times_out() {
    let lab = Lab::default();
    let [mut alice, mut bob] = Sae::pair(&lab);
    lab.site("alice").inject(Fault::BlocksFirstCaller);
    let (status, _) = alice.open_with([32, 0, 0, 0, 0, 20, 60], NULL);
    assert_eq!((status, open_streams(&lab)), (6, [0, 0]));

    let agreed = [7; 16];
    thread::scope(|scope| {
        let first = scope.spawn(|| alice.open(&agreed).0);
        until("alice waits", || open_streams(&lab) == [1, 0]);
        assert!(!first.is_finished());
        assert_eq!((bob.open(&agreed).0, first.join().unwrap()), (0, 0));
    });
}

#[test]
fn repeated_keys_are_the_same_in_every_stream() {
    let lab = Lab::default();
    let [mut alice, mut bob] = Sae::pair(&lab);
    lab.site("alice").inject(Fault::RepeatedKeys);
    let [first, second] = [(); 2].map(|()| joined(&mut alice, &mut bob));
    let key = bob.key(&first, 0).unwrap();
    assert_eq!(alice.key(&second, 0).unwrap(), key);
    assert_ne!(alice.key(&second, 1).unwrap(), key);
}

#[test]
fn a_stream_ends_with_its_ttl() {
    let lab = Lab::default();
    let [mut alice, _] = Sae::pair(&lab);
    assert_eq!(alice.open_with([32, 0, 0, 0, 0, 0, 1], NULL).0, 0);
    until("the stream expires", || {
        lab.site("alice").counts().expired_streams == 1
    });
    assert_eq!(open_streams(&lab), [0, 0]);
}

#[test]
fn a_malformed_frame_ends_only_its_connection() {
    let lab = Lab::default();
    for frame in [
        [1, 0, 1, 2, 255, 255, 255, 255],
        [1, 0, 1, 2, 0, 0, 0, 0],
        [1, 0, 1, 255, 0, 0, 0, 0],
    ] {
        let [mut alice, mut bob] = Sae::pair(&lab);
        alice.stream.write_all(&frame).unwrap();
        assert_eq!(
            (alice.stream.read(&mut [0]).unwrap(), bob.open(NULL).0),
            (0, 0)
        );
    }
}

#[test]
fn an_unknown_stream_can_time_out() {
    let lab = Lab::default();
    lab.site("bob").inject(Fault::UnknownStreamTimesOut);
    let [mut alice, mut bob] = Sae::pair(&lab);
    assert_eq!((bob.open(&[7; 16]).0, bob.key(&[7; 16], 0)), (6, Err(6)));
    assert_eq!(
        (lab.site("bob").counts().failed_lookups, open_streams(&lab)),
        (2, [0, 0])
    );
    let ksid = joined(&mut alice, &mut bob);
    assert_eq!(bob.key(&ksid, 0).unwrap(), alice.key(&ksid, 0).unwrap());
}

#[test]
fn calls_wait_in_the_queue() {
    let lab = Lab::default();
    let ([mut alice, _bob], kme) = (Sae::pair(&lab), lab.site("alice"));
    kme.set_limit(Limit::Calls, Some(0));
    let call = thread::spawn(move || alice.open(NULL).0);
    until("the call is queued", || kme.counts().open_calls == 1);
    assert_eq!(open_streams(&lab), [0, 0]);
    kme.set_limit(Limit::Calls, None);
    assert_eq!((call.join().unwrap(), open_streams(&lab)), (0, [1, 0]));
}
