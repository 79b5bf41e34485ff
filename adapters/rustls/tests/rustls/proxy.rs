//! The example, between `s_client` and a plain server.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::thread;

use nix::sys::signal::Signal;
use qkdkem_tests::*;
use serde_json::Value;

use crate::ends::{REQUEST, RESPONSE};

#[test]
fn the_proxy_records_each_connection_and_accounts_for_its_keys_at_exit() {
    let program = module().with_file_name("examples/proxy");
    assert!(
        program.exists(),
        "{program:?} is missing; build with --examples"
    );
    let (lab, openssl) = (Lab::default(), OpenSsl::system());
    let bob = lab.host("bob").with("[pool]\nmin_keys = 8");
    let backend = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy = Process::spawn(
        bob.command(program)
            .args([
                bob.settings(),
                bob.site.server_cert(),
                bob.site.server_key(),
            ])
            .args(["127.0.0.1:0", &backend.local_addr().unwrap().to_string()]),
    );
    let port = proxy.wait_for("listening on 127.0.0.1:").parse().unwrap();
    thread::spawn(move || {
        for mut stream in backend.incoming().flatten() {
            stream.read_exact(&mut [0; REQUEST.len()]).unwrap();
            stream.write_all(RESPONSE).unwrap();
        }
    });
    let records = || -> Vec<Value> {
        let text = proxy.text();
        text.lines().flat_map(serde_json::from_str).collect()
    };

    let (alice, mut count) = (lab.host("alice").groups(TRIPLE), 0);
    until("a key has come from the pool", || {
        openssl.fetch(&alice, port, &[]).succeeded();
        count += 1;
        bob.audit().iter().any(|line| line["waited_us"] == 0)
    });
    until("all are recorded", || records().len() == count);
    for record in records() {
        assert_eq!(record["group"], TRIPLE, "{record}");
        assert!(record["handshake_us"].is_u64(), "{record}");
        assert_eq!(record["bytes_received"], REQUEST.len(), "{record}");
        assert_eq!(record["bytes_sent"], RESPONSE.len(), "{record}");
    }

    openssl.fetch(&alice.groups("X25519"), port, &[]).failed();
    proxy.wait_for("NoKxGroupsInCommon");

    proxy.signal(Signal::SIGTERM);
    proxy.wait().succeeded();
    assert_eq!((bob.used_keys().len(), lab.keys().1), (count, count as u64));
    assert!(bob.audit().iter().any(|line| line["result"] == "lost"));
}
