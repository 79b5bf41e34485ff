//! ETSI 004 in QUBIP's format.

use std::collections::HashSet;
use std::io::{self, BufRead};
use std::sync::{Arc, Barrier, Mutex};

use etsi_client::ErrorKind::*;
use etsi_client::v004::{Client, GetKeyReply, Kme, Qos, Status, StreamId};

use crate::mock::{Act, Mock, Wire};
use crate::pki::Pki;
use crate::{eventually, fails, later, within};

const OPEN: u8 = 2;
const GET_KEY: u8 = 4;
const CLOSE: u8 = 8;
const ID: StreamId = StreamId([7; 16]);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Frame {
    kind: u8,
    payload: Vec<u8>,
}

impl Wire for Frame {
    fn read(from: &mut dyn BufRead) -> io::Result<Self> {
        let mut head = [0; 8];
        from.read_exact(&mut head)?;
        let [1, 0, 1, kind, len @ ..] = head else {
            return Ok(Self {
                kind: 0,
                payload: Vec::new(),
            });
        };
        let mut payload = vec![0; u32::from_be_bytes(len) as usize];
        from.read_exact(&mut payload)?;
        Ok(Self { kind, payload })
    }
}

impl Frame {
    fn answer(&self, status: u32, rest: &[&[u8]]) -> Act {
        let payload = [words(&[status]), rest.concat()].concat();
        Act::Send(
            [
                vec![1, 0, 1, self.kind + 1],
                words(&[payload.len() as u32]),
                payload,
            ]
            .concat(),
        )
    }

    /// The stream that an OPEN_CONNECT or a CLOSE names.
    fn id(&self) -> [u8; 16] {
        *self.payload.last_chunk().unwrap()
    }

    fn key(&self, index: u32, key: &[u8]) -> Act {
        self.answer(
            0,
            &[&words(&[index, key.len() as u32]), key, &words(&[2]), b"{}"],
        )
    }
}

fn words(numbers: &[u32]) -> Vec<u8> {
    numbers
        .iter()
        .flat_map(|number| number.to_be_bytes())
        .collect()
}

fn qos_block(chunk: u32, jitter: u32) -> Vec<u8> {
    let mut block = [
        &words(&[chunk, 40_000, 5000, jitter, 0, 5000, 3600])[..],
        b"application/json",
    ]
    .concat();
    block.resize(284, 0);
    block
}

fn start(script: impl Fn(&Frame) -> Act + Send + Sync + 'static) -> (Mock<Frame>, Kme) {
    let mock = Mock::start(None, script);
    let kme = Kme::new(&[format!("tcp://{}", mock.socket).parse().unwrap()], None).unwrap();
    (mock, kme)
}

async fn open(kme: &Kme, id: Option<StreamId>) -> Result<StreamId, etsi_client::Error> {
    kme.open("sae://a", "sae://b", &Qos::default(), id, later())
        .await
}

fn kinds(mock: &Mock<Frame>) -> Vec<u8> {
    mock.take().iter().map(|frame| frame.kind).collect()
}

fn faultless(frame: &Frame) -> Act {
    match frame.kind {
        OPEN => frame.answer(0, &[&qos_block(32, 10), &ID.0]),
        GET_KEY => frame.key(5, &[9; 32]),
        _ => frame.answer(0, &[]),
    }
}

#[tokio::test]
async fn the_three_calls_byte_by_byte_over_mutual_tls() {
    let pki = Pki::new();
    let mock = Mock::start(Some(&pki), faultless);
    let address = format!("tls://{}", mock.socket).parse().unwrap();
    let client = Client::new(&address, Some(&pki.credentials())).unwrap();
    let opened = client
        .open_connect("x://a", "y://b", &Qos::default(), None, later())
        .await
        .unwrap();
    assert_eq!(
        (opened.status, opened.qos, opened.id),
        (Status::Success, Some(Qos::default()), Some(ID))
    );
    let Ok(GetKeyReply::Key(chunk)) = client.get_key(ID, 5, 64, later()).await else {
        panic!("no key")
    };
    assert_eq!(
        (chunk.index, chunk.key.expose(), &chunk.metadata[..]),
        (5, &[9; 32][..], &b"{}"[..])
    );
    assert_eq!(client.close(ID, later()).await.unwrap(), Status::Success);

    let expected = [
        (
            OPEN,
            [&b"x://a\0y://b\0"[..], &qos_block(32, 10), &[0; 16]].concat(),
        ),
        (GET_KEY, [&ID.0[..], &[0, 0, 0, 5, 0, 0, 0, 64]].concat()),
        (CLOSE, ID.0.to_vec()),
    ];
    assert_eq!(
        mock.take(),
        expected.map(|(kind, payload)| Frame { kind, payload })
    );
    assert_eq!(mock.accepted(), 1);
    assert_eq!(ID.to_string(), "07070707-0707-0707-0707-070707070707");
}

#[tokio::test]
async fn each_status_has_its_meaning() {
    for (status, kind) in [
        (2, OutOfKeys),
        (3, KeyNotFound),
        (4, UnknownSae),
        (5, KeyNotFound),
        (6, Timeout),
        (7, Rejected),
        (99, Server),
    ] {
        let (_mock, kme) = start(move |frame| frame.answer(status, &[]));
        let words = format!("status {status} to");
        fails(open(&kme, Some(ID)).await, kind, &words);
        assert_eq!(
            fails(kme.key(ID, 0, 32, later()).await, kind, &words).status(),
            Some(status)
        );
        assert_eq!(kme.close(ID, later()).await.is_ok(), status == 3);
        kme.ping(later()).await.unwrap();
    }
}

#[tokio::test]
async fn a_peer_that_has_yet_to_join_is_no_failure() {
    let (_mock, kme) = start(|frame| frame.answer(1, &[&qos_block(32, 10), &ID.0]));
    assert_eq!(open(&kme, None).await.unwrap(), ID);
    let (_mock, kme) = start(|frame| frame.answer(1, &[]));
    assert_eq!(open(&kme, Some(ID)).await.unwrap(), ID);
    fails(open(&kme, None).await, BadReply, "names no stream");
}

type OpenStreams = Arc<Mutex<HashSet<[u8; 16]>>>;

/// A KME that insists on a jitter of 20 and on `chunk`, with the set of its open streams.
fn haggler(chunk: u32, opens_anyway: bool) -> (Mock<Frame>, Kme, OpenStreams) {
    let streams = Arc::new(Mutex::new(HashSet::new()));
    let open = streams.clone();
    let (mock, kme) = start(move |frame| {
        let mut open = open.lock().unwrap();
        if frame.kind == CLOSE {
            return frame.answer(if open.remove(&frame.id()) { 0 } else { 3 }, &[]);
        }
        let offer = qos_block(chunk, 20);
        let id = if frame.id() == [0; 16] {
            [open.len() as u8 + 1; 16]
        } else {
            frame.id()
        };
        let agreed = frame.payload[..frame.payload.len() - 16].ends_with(&offer);
        if !agreed && !opens_anyway {
            frame.answer(7, &[&offer, &frame.id()])
        } else if open.insert(id) {
            frame.answer(if agreed { 0 } else { 7 }, &[&offer, &id])
        } else {
            frame.answer(5, &[])
        }
    });
    (mock, kme, streams)
}

#[tokio::test]
async fn a_counter_offer_is_taken_and_remembered_and_leaks_no_stream() {
    for (opens_anyway, id) in [
        (true, None),
        (true, Some(ID)),
        (false, None),
        (false, Some(ID)),
    ] {
        let (mock, kme, streams) = haggler(32, opens_anyway);
        let first = open(&kme, id).await.unwrap();
        let second = open(&kme, None).await.unwrap();
        assert_eq!(*streams.lock().unwrap(), [first.0, second.0].into());
        assert_eq!(kinds(&mock), [OPEN; 3]);
        fails(open(&kme, Some(first)).await, KeyNotFound, "in use");
    }
}

#[tokio::test]
async fn a_counter_offer_of_another_chunk_size_is_declined_and_closed() {
    let (mock, kme, streams) = haggler(16, true);
    fails(open(&kme, None).await, Rejected, "QoS");
    assert_eq!(
        (kinds(&mock), streams.lock().unwrap().len()),
        (vec![OPEN, CLOSE], 0)
    );
}

#[tokio::test]
async fn a_stream_that_opens_after_the_caller_left_is_closed() {
    let release = Arc::new(Barrier::new(2));
    let released = release.clone();
    let (mock, kme) = start(move |frame| {
        if frame.kind == OPEN {
            released.wait();
        }
        faultless(frame)
    });
    let opened = kme
        .open("sae://a", "sae://b", &Qos::default(), None, within(1000))
        .await;
    assert!(fails(opened, Timeout, "block the first caller").may_have_spent_keys());
    release.wait();
    eventually(async || {
        mock.take()
            .iter()
            .any(|frame| frame.kind == CLOSE && frame.id() == ID.0)
    })
    .await;
}

#[tokio::test]
async fn metadata_gets_the_room_that_it_needs_within_a_limit() {
    let wanting = |needed: u32| {
        start(
            move |frame| match frame.payload.ends_with(&needed.to_be_bytes()) {
                true => faultless(frame),
                false => frame.answer(8, &[&words(&[needed])]),
            },
        )
    };
    let (_mock, kme) = wanting(5000);
    assert_eq!(kme.key(ID, 5, 32, later()).await.unwrap().expose(), [9; 32]);
    let (_mock, kme) = wanting(1 << 30);
    fails(kme.key(ID, 5, 32, later()).await, Rejected, "64 KiB");
}

#[tokio::test]
async fn bad_replies_are_refused() {
    type Script = fn(&Frame) -> Act;
    let cases: [(Script, &str); 8] = [
        (|frame| frame.key(5, &[0; 32]), "all zero"),
        (|frame| frame.key(5, &[9; 31]), "31 bytes instead of 32"),
        (|frame| frame.key(6, &[9; 32]), "another index than 5"),
        (
            |frame| frame.answer(0, &[&words(&[5, u32::MAX])]),
            "middle of a field",
        ),
        (|_| Act::Send(vec![1, 0, 1, 5, 0, 2, 0, 1]), "128 KiB"),
        (|_| Act::Send(vec![1, 0, 1, 3, 0, 0, 0, 0]), "type 3, not 5"),
        (|_| Act::Send(b"HTTP/1.1 400".into()), "014"),
        (|_| Act::Send(vec![0x15, 3, 3, 0, 2, 2, 50, 0]), "tls://"),
    ];
    for (script, words) in cases {
        let (_mock, kme) = start(script);
        fails(kme.key(ID, 5, 32, later()).await, BadReply, words);
    }
    let (mock, kme) = start(faultless);
    fails(
        open(&kme, Some(StreamId([8; 16]))).await,
        BadReply,
        "another stream",
    );
    assert_eq!(kinds(&mock), [OPEN, CLOSE]);
}

#[tokio::test]
async fn bad_arguments_never_reach_the_kme() {
    let (mock, kme) = start(faultless);
    fails(
        open(&kme, Some(StreamId([0; 16]))).await,
        Config,
        "new stream",
    );
    for uri in ["a\0b", &"x".repeat(1025)] {
        fails(
            kme.open(uri, "sae://b", &Qos::default(), None, later())
                .await,
            Config,
            "1024",
        );
    }
    assert_eq!(mock.accepted(), 0);
}

#[tokio::test]
async fn a_hanging_address_is_passed_before_a_stream_is_opened() {
    let (hanging, good) = (
        Mock::start(None, |_| Act::Hang),
        Mock::start(None, faultless),
    );
    let addresses = [&hanging, &good].map(|mock| format!("tcp://{}", mock.socket).parse().unwrap());
    let kme = Kme::new(&addresses, None).unwrap();
    kme.open("sae://a", "sae://b", &Qos::default(), None, within(3000))
        .await
        .unwrap();
    assert_eq!(
        hanging.take(),
        [Frame {
            kind: CLOSE,
            payload: vec![0; 16]
        }]
    );
    assert_eq!(kinds(&good), [OPEN]);
}
