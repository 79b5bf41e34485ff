//! Connections that close or hang, and KMEs with several addresses.

use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::time::Instant;

use etsi_client::ErrorKind::{Timeout, Unreachable};
use etsi_client::v014::{Address, Kme, MAX_BUFFER_AGE};
use socket2::{Domain, Socket, Type};

use crate::mock::{Act, Http, Mock, container, http, refuse};
use crate::pki::Pki;
use crate::{eventually, fails, ids, later, within};

/// A port that is ours, and refuses connections.
fn closed_port() -> (Socket, Address) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket
        .bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into())
        .unwrap();
    let address = socket
        .local_addr()
        .unwrap()
        .as_socket()
        .unwrap()
        .to_string();
    (socket, address.parse().unwrap())
}

#[test]
fn a_connection_closed_while_the_runtime_slept_is_not_used() {
    let pki = Pki::new();
    let mock = Mock::start(Some(&pki), |_: &Http| {
        Act::SendAndClose(http(200, &container(&["a"], 32)))
    });
    let kme = mock.kme(&pki);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    for round in 1..=3 {
        runtime.block_on(kme.draw("bob", 1, 256, later())).unwrap();
        let deadline = later();
        while mock.closed() < round {
            assert!(Instant::now() < deadline);
            std::thread::yield_now();
        }
    }
    assert_eq!(
        (mock.accepted(), mock.summary().as_str()),
        (3, "POST1 POST1 POST1")
    );
}

#[tokio::test]
async fn a_connection_closed_on_a_request_repeats_a_lookup_but_never_a_draw() {
    let pki = Pki::new();
    let start = || {
        let count = AtomicUsize::new(0);
        Mock::start(Some(&pki), move |request: &Http| {
            if count.fetch_add(1, SeqCst) == 1 {
                Act::Close
            } else {
                request.serve()
            }
        })
    };
    let mock = start();
    let kme = mock.kme(&pki);
    for _ in 0..2 {
        kme.collect("bob", &ids(&["a"]), 256, later())
            .await
            .remove(0)
            .unwrap();
    }
    assert_eq!(mock.take().len(), 3);

    let mock = start();
    let kme = mock.kme(&pki);
    kme.draw("bob", 1, 256, later()).await.unwrap();
    let error = fails(
        kme.draw("bob", 1, 256, later()).await,
        Unreachable,
        "closed",
    );
    assert!(error.may_have_spent_keys() && error.broke_kept_connection());
    assert_eq!(mock.take().len(), 2);
    // From now on each draw gets a connection of its own.
    for _ in 0..2 {
        kme.draw("bob", 1, 256, later()).await.unwrap();
    }
    assert_eq!(mock.accepted(), 3);
}

#[tokio::test]
async fn calls_run_concurrently() {
    let pki = Pki::new();
    let all_here = Barrier::new(4);
    let mock = Mock::start(Some(&pki), move |request: &Http| {
        all_here.wait();
        request.serve()
    });
    let kme = Arc::new(mock.kme(&pki));
    let mut draws = tokio::task::JoinSet::new();
    for kme in [(); 4].map(|()| kme.clone()) {
        draws.spawn(async move { kme.draw("bob", 1, 256, later()).await.unwrap().len() });
    }
    assert_eq!(draws.join_all().await, [1; 4]);
}

#[tokio::test]
async fn keys_are_reported_spent_only_if_the_request_left() {
    let pki = Pki::new();
    let draw = async |address, deadline| {
        Kme::new(&[address], &pki.credentials(), None)
            .unwrap()
            .draw("bob", 1, 256, deadline)
            .await
    };
    let (_socket, closed) = closed_port();
    assert!(!fails(draw(closed, later()).await, Unreachable, "refused").may_have_spent_keys());

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap().to_string().parse().unwrap();
    assert!(!fails(draw(address, within(200)).await, Timeout, "in time").may_have_spent_keys());

    let hanging = Mock::start(Some(&pki), |_: &Http| Act::Hang);
    assert!(
        !fails(draw(hanging.address(), within(0)).await, Timeout, "before").may_have_spent_keys()
    );
    assert_eq!(hanging.accepted(), 0);
    assert!(
        fails(
            draw(hanging.address(), within(2000)).await,
            Timeout,
            "answer"
        )
        .may_have_spent_keys()
    );
}

#[tokio::test]
async fn the_first_draw_passes_addresses_that_are_down_silent_or_hanging() {
    let pki = Pki::new();
    let (_socket, closed) = closed_port();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let hanging = Mock::start(Some(&pki), |_: &Http| Act::Hang);
    let gateway = Mock::start(Some(&pki), |_: &Http| refuse(502, ""));
    let good = Mock::start(Some(&pki), Http::serve);
    let silent_address = silent.local_addr().unwrap().to_string().parse().unwrap();
    let addresses = [
        closed,
        silent_address,
        hanging.address(),
        gateway.address(),
        good.address(),
    ];
    let kme = Kme::new(&addresses, &pki.credentials(), None).unwrap();
    kme.draw("bob", 1, 256, within(6000)).await.unwrap();
    assert_eq!(
        [hanging.summary(), gateway.summary(), good.summary()],
        ["status", "status", "POST1"]
    );
}

#[tokio::test]
async fn a_lost_draw_does_not_move_but_the_next_does_and_later_comes_back() {
    let pki = Pki::new();
    let broken = Arc::new(AtomicBool::new(false));
    let is_broken = broken.clone();
    let first = Mock::start(Some(&pki), move |request: &Http| {
        if is_broken.load(SeqCst) {
            Act::Close
        } else {
            request.serve()
        }
    });
    let second = Mock::start(Some(&pki), Http::serve);
    let kme = Kme::new(
        &[first.address(), second.address()],
        &pki.credentials(),
        None,
    )
    .unwrap();
    let draw = async || kme.draw("bob", 1, 256, later()).await;
    draw().await.unwrap();

    broken.store(true, SeqCst);
    assert!(draw().await.unwrap_err().may_have_spent_keys());
    assert_eq!(
        [first.summary(), second.summary()],
        ["status POST1 POST1", ""]
    );
    draw().await.unwrap();
    assert_eq!(second.summary(), "POST1");

    broken.store(false, SeqCst);
    eventually(async || draw().await.is_ok() && first.summary().contains("POST")).await;
    second.take();
    draw().await.unwrap();
    assert_eq!([first.summary(), second.summary()], ["POST1", ""]);
}

#[tokio::test]
async fn a_draw_lost_on_a_new_connection_is_not_blamed_on_a_kept_one() {
    let pki = Pki::new();
    let mock = Mock::start(Some(&pki), |_: &Http| Act::Close);
    let lost = mock.kme(&pki).draw("bob", 1, 256, later()).await;
    let error = fails(lost, Unreachable, "closed");
    assert!(error.may_have_spent_keys() && !error.broke_kept_connection());
    assert_eq!(mock.summary(), "POST1");
}

#[tokio::test]
async fn hanging_up_is_a_sign_of_a_restart_unless_it_is_announced_or_a_habit() {
    let pki = Pki::new();
    for (header, expected) in [
        ("X: y", [false, true, false]),
        ("Connection: close", [false; 3]),
    ] {
        let head = format!("HTTP/1.1 200 OK\r\n{header}\r\nContent-Length: 14\r\n\r\n");
        let bytes = format!(r#"{head}{{"key_size":1}}"#).into_bytes();
        let mock = Mock::start(Some(&pki), move |_: &Http| Act::SendAndClose(bytes.clone()));
        let kme = mock.kme(&pki);
        for (calls, is_sign) in (1..).zip(expected) {
            kme.status("bob", later()).await.unwrap();
            assert_eq!(kme.take_sign_of_restart(), is_sign, "{header} {calls}");
            eventually(async || mock.closed() == calls).await;
        }
    }
}

#[tokio::test]
async fn bursts_reuse_their_connections_and_are_no_sign_of_a_restart() {
    let pki = Pki::new();
    let all_here = Barrier::new(8);
    let mock = Mock::start(Some(&pki), move |request: &Http| {
        all_here.wait();
        request.serve()
    });
    let kme = Arc::new(mock.kme(&pki));
    for _ in 0..10 {
        let mut calls = tokio::task::JoinSet::new();
        for kme in [(); 8].map(|()| kme.clone()) {
            calls.spawn(async move { kme.status("bob", later()).await.unwrap() });
        }
        calls.join_all().await;
    }
    assert_eq!((mock.accepted(), kme.take_sign_of_restart()), (8, false));
}

#[tokio::test]
async fn a_connection_that_carried_keys_is_closed_in_time_even_if_it_is_in_use() {
    let pki = Pki::new();
    let [drawing, collecting, watching] = [(); 3].map(|()| Mock::start(Some(&pki), Http::serve));
    let kmes = [&drawing, &collecting, &watching].map(|mock| mock.kme(&pki));
    kmes[0].draw("bob", 1, 256, later()).await.unwrap();
    kmes[1].collect("bob", &ids(&["a"]), 256, later()).await[0]
        .as_ref()
        .unwrap();
    let bound = tokio::time::Instant::now() + MAX_BUFFER_AGE;
    tokio::time::sleep_until(bound - MAX_BUFFER_AGE / 2).await;
    for kme in [&kmes[0], &kmes[2]] {
        kme.status("bob", later()).await.unwrap();
    }
    tokio::time::sleep_until(bound).await;
    for _ in 0..10 {
        tokio::task::yield_now().await;
    }

    // This blocks the runtime, so what is not closed by now stays open.
    let deadline = later();
    while drawing.closed() == 0 || collecting.closed() == 0 {
        assert!(Instant::now() < deadline);
        std::thread::yield_now();
    }
    for kme in &kmes {
        kme.status("bob", later()).await.unwrap();
        assert!(!kme.take_sign_of_restart());
    }
    assert_eq!((drawing.accepted(), watching.accepted()), (2, 1));
}

#[test]
fn a_name_lookup_that_gets_no_thread_tells_the_caller_why() {
    let pki = Pki::new();
    let mock = Mock::start(Some(&pki), Http::serve);
    let address = format!("localhost:{}", mock.socket.port()).parse().unwrap();
    let kme = Kme::new(&[address], &pki.credentials(), None).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .thread_stack_size(1 << 60)
        .build()
        .unwrap();
    let draw = runtime.spawn(async move { kme.draw("bob", 1, 256, later()).await });
    let panic = runtime.block_on(draw).unwrap_err().to_string();
    assert!(panic.contains("can't spawn worker thread"), "{panic}");
}
