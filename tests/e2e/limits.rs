//! The documented limits: input at a limit is taken, and one step beyond it is refused.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use qkdkem_hybrid::{Group, ShareDigest};
use qkdkem_supply::agent::protocol::Request;
use qkdkem_tests::*;

const STATUS: &[u8] = &[0, 0, 0, 2, 1, 4];

fn connect(host: &Host) -> UnixStream {
    let stream = UnixStream::connect(host.file("sock")).unwrap();
    stream
        .set_read_timeout(Some(Duration::from_secs(90)))
        .unwrap();
    stream
}

/// Sends bytes to an agent, and returns its reply as text.
fn ask(mut stream: &UnixStream, request: &[u8]) -> String {
    // It may have closed already, leaving its reason.
    let _ = stream.write_all(request);
    let mut header = [0; 4];
    stream.read_exact(&mut header).unwrap();
    let mut reply = vec![0; u32::from_be_bytes(header) as usize];
    stream.read_exact(&mut reply).unwrap();
    String::from_utf8_lossy(&reply).into_owned()
}

#[test]
fn agent_requests() {
    let lab = Lab::default();
    let bob = lab.host("bob").with_agent("");
    let _agent = Agent::start(&bob);
    let (mut stalled, idle) = (connect(&bob), connect(&bob));
    stalled.write_all(&STATUS[..5]).unwrap();

    let full = [&32_768u32.to_be_bytes()[..], &[1; 32_768]].concat();
    assert!(ask(&connect(&bob), &full).contains("malformed"));
    for len in [32_769, u32::MAX] {
        let mut stream = connect(&bob);
        assert!(ask(&stream, &len.to_be_bytes()).contains("over the limit of 32768"));
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
    assert_eq!(stalled.read(&mut [0]).unwrap(), 0);
    assert!(ask(&idle, STATUS).contains("\"sae_id\":\"bob\""));
}

#[test]
fn agent_connections() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    if !have(most >= 4096, "a limit of 4,096 open files") {
        return;
    }
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let lab = Lab::default();
    let bob = lab.host("bob").flow("client").with_agent("");
    let _agent = Agent::start(&bob);
    // In this flow a hello holds a key, so its connection is not idle.
    let start = Request::Start(Group::named(PAPER).unwrap(), ShareDigest([0; 32])).encode();
    let mut open = Vec::new();
    for _ in 0..1024 {
        let stream = connect(&bob);
        assert!(ask(&stream, &start).starts_with("\u{1}\u{fffd}\u{1}"));
        open.push(stream);
    }
    assert!(ask(&connect(&bob), STATUS).contains("limit of 1024 connections"));
    open.pop();
    until("there is room again", || {
        ask(&connect(&bob), STATUS).contains("samples")
    });
}

#[test]
fn agent_replies() {
    let lab = Lab::default();
    let bob = lab.host("bob").with_agent("");
    let listener = UnixListener::bind(bob.file("sock")).unwrap();
    let status = |host: &Host| run(qkdkem().args(["status", "--config"]).arg(host.settings()));
    let mock = thread::spawn(move || {
        let mut stream = listener.accept().unwrap().0;
        stream
            .write_all(&((128u32 << 20) + 1).to_be_bytes())
            .unwrap();
        (listener, stream)
    });
    status(&bob).failed().says("over the limit of 134217728");
    let _silent = mock.join().unwrap();
    status(&bob.kme("timeout = \"100ms\""))
        .failed()
        .says("no reply within kme.timeout");
}

#[test]
fn trailers() {
    let lab = Lab::default();
    let server = OpenSsl::system().server(&lab.host("bob").groups(TRIPLE).without_pool(), &[]);
    let field =
        |kind: u8, value: &[u8]| [&[kind][..], &(value.len() as u16).to_be_bytes(), value].concat();
    let is_served = |last: Vec<u8>| {
        let share = [client_base(TRIPLE), vec![1], field(1, b"alice"), last].concat();
        matches!(send_hello(server.port, TRIPLE, &share), Reply::Share(_))
    };
    let offer = [&[0; 25][..], &[1, b'k']].concat();
    type Make<'a> = &'a dyn Fn(usize) -> Vec<u8>;
    let fields: [(usize, Make<'_>); 4] = [
        (8192, &|len| field(200, &vec![0; len - 12])),
        (8, &|count| field(6, &offer.repeat(count))),
        (128, &|count| field(8, &[1, b'k'].repeat(count))),
        (255, &|len| {
            field(6, &[&[0; 25][..], &[len as u8], &vec![b'k'; len]].concat())
        }),
    ];
    for (limit, make) in fields {
        assert!(
            is_served(make(limit)) && !is_served(make(limit + 1)),
            "{limit}"
        );
    }
    assert!(!is_served(field(3, &[b'k'; 256])));
    assert_eq!(lab.counts().requests(), 4);
}

#[test]
fn kme_replies() {
    for (api, limit) in [
        (Api::Etsi014, "larger than 1 MiB"),
        (Api::Etsi004, "larger than 128 KiB"),
    ] {
        let lab = Lab::new(Spec::default().api(api));
        let (openssl, alice) = (OpenSsl::system(), lab.host("alice").flow("client"));
        let server = openssl.server(&lab.host("bob"), &[]);
        lab.site("alice").inject(Fault::Oversized);
        openssl.fetch(&alice, server.port, &[]).failed().says(limit);
    }
}

#[test]
fn settings_and_the_files_that_they_name() {
    let lab = Lab::default();
    let file =
        |name: &str, text: String| fs::write(lab.site("bob").dir().join(name), text).unwrap();
    let cert = fs::read_to_string(lab.site("bob").cert()).unwrap();
    let url = lab.site("bob").url(Api::Etsi014);
    let peers = |count| {
        (1..count)
            .map(|n| format!("[[peer]]\nsae_id = \"{n}\"\n"))
            .collect::<String>()
    };
    let padded = |text: String, len: usize| format!("{text}#{}", " ".repeat(len - text.len() - 1));

    type Change<'a> = &'a dyn Fn(Host, usize) -> Host;
    let cases: [(usize, &str, Change<'_>); 12] = [
        (16 << 20, "limit of 16 MiB", &|host, len| {
            host.edit(|text| padded(text, len))
        }),
        (10_000, "limit of 10000", &|host, count| {
            host.with(&peers(count))
        }),
        (255, "1 to 255 bytes", &|host, len| {
            host.with(&format!("[[peer]]\nsae_id = \"{}\"", "x".repeat(len)))
        }),
        (16, "1 to 16", &|host, count| {
            host.kme(&format!("url = {:?}", vec![&url; count]))
        }),
        (3600, "to 1h", &|host, seconds| {
            host.kme(&format!("timeout = \"{seconds}s\""))
        }),
        (24, "to 1day", &|host, hours| {
            host.kme(&format!("max_key_age = \"{hours}h\""))
        }),
        (65_536, "to 65536", &|host, count| {
            host.with(&format!("[pool]\nmax_keys = {count}"))
        }),
        (1_000_000, "to 1000000", &|host, rate| {
            host.with(&format!("[budget]\nkeys_per_second = {rate}"))
        }),
        (1_000_000, "to 1000000", &|host, burst| {
            host.with(&format!("[budget]\nkeys_per_second = 1\nburst = {burst}"))
        }),
        (64, "more than 64 certificates", &|host, count| {
            file("chain.pem", cert.repeat(count));
            host.kme("cert = \"chain.pem\"")
        }),
        (1 << 20, "limit of 1 MiB", &|host, len| {
            file("padded.pem", padded(cert.clone(), len));
            host.kme("cert = \"padded.pem\"")
        }),
        (16 << 10, "token", &|host, len| {
            file("token", "t".repeat(len));
            host.kme("token_file = \"token\"")
        }),
    ];
    for (limit, refusal, change) in cases {
        Agent::start(&change(lab.host("bob").with_agent(""), limit));
        let beyond = change(lab.host("bob").with_agent(""), limit + 1);
        run(qkdkem().args(["agent", "--config"]).arg(beyond.settings()))
            .failed()
            .says(refusal);
    }
    let endless = ["agent", "--config", "/dev/zero"];
    run(qkdkem().args(endless))
        .failed()
        .says("not a regular file");
}
