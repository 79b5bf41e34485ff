//! Redis, Mosquitto and rsyslog. They name no group, so they run by the very commands that `init`
//! prints, which check `openssl.cnf` first.

use std::os::unix::net::UnixDatagram;
use std::process::Command;

use qkdkem_tests::*;

use super::SECRET;
use super::end::{End, Running, start};

pub(super) fn serve(end: &End) -> Option<Running> {
    let port = free_port();
    start(&mut daemon(end, port), port)
}

/// Whether the server has confirmed a message from redis-cli or mosquitto_pub.
pub(super) fn send(end: &End, port: u16) -> bool {
    end.write("client.sh", &adapted(end, port));
    let arguments: &[&str] = match end.program {
        "redis-cli" => &["-e", "echo", SECRET],
        _ => &["--qos", "1", "--topic", "test", "--message", SECRET],
    };
    let output = run(end.command("sh").arg("client.sh").args(arguments));
    eprintln!("{}", output.text);
    output.status.success()
}

/// Whether `server` writes down a line that `client` is given, before either reports a failure.
pub(super) fn forward_a_line(client: &End, server: &End, port: u16) -> bool {
    let forwarder = Process::spawn(&mut daemon(client, port));
    let socket = UnixDatagram::unbound().unwrap();
    let send = || {
        socket.send_to(
            format!("<13>test: {SECRET}").as_bytes(),
            client.dir.join("log"),
        )
    };
    until("it takes a line or gives up", || {
        !forwarder.is_running() || send().is_ok()
    });
    let has_arrived = || server.read("other-site.log").contains(SECRET);
    until("the line arrives or rsyslog fails", || {
        has_arrived() || !forwarder.is_running() || forwarder.text().contains("Error")
    });
    eprintln!("{}", forwarder.text());
    has_arrived()
}

fn daemon(end: &End, port: u16) -> Command {
    let name = end.program.trim_end_matches("-client");
    end.write(&format!("{name}.conf"), &adapted(end, port));
    let printed = end.text.lines().nth(1).unwrap().trim_start_matches('#');
    let mut shell = end.command("sh");
    shell.env_remove("OPENSSL_CONF").args(["-c", printed]);
    shell
}

/// The recipe with this port, and with its own files in place of the system's.
fn adapted(end: &End, port: u16) -> String {
    let dir = end.dir.display();
    let mut text = end.text.replace("/var/log", &dir.to_string());
    for usual in ["6380", "8883", "6514"] {
        for before in [" ", "\""] {
            text = text.replace(&format!("{before}{usual}"), &format!("{before}{port}"));
        }
    }
    text.replace(
        "\"imuxsock\"",
        &format!("\"imuxsock\" sysSock.name=\"{dir}/log\""),
    )
}
