//! Postfix with Debian's `master.cf`, chroots included. It can deliver to loopback alone.

use std::fs;
use std::path::Path;
use std::process::Command;

use qkdkem_tests::*;

use super::SECRET;
use super::end::{End, Running, Setup, start};
use super::tap::Tap;

const MASTER: &str = "/usr/lib/postfix/sbin/master";

pub(super) fn can_run() -> bool {
    let is_there = Path::new(MASTER).exists() && cache().join("postfix-3.10/built").exists();
    have(is_root() && is_there, "root, and Postfix 3.7 and 3.10")
}

/// The master process, which starts the other daemons of its own version.
fn master(end: &End) -> Command {
    let mut master = match end.version {
        None => end.command(MASTER),
        Some(version) => {
            let daemons = cache().join(format!("postfix-{version}/libexec"));
            let main = format!(
                "{}daemon_directory = {}\n",
                end.read("main.cf"),
                daemons.display()
            );
            write_old(end, "main.cf", &main);
            end.command(daemons.join("master").to_str().unwrap())
        }
    };
    master.args(["-d", "-c"]).arg(&end.dir);
    master
}

/// Postfix waits until a file is a second old.
fn write_old(end: &End, name: &str, text: &str) {
    end.write(name, text);
    let file = fs::File::open(end.dir.join(name)).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
}

/// It takes mail for `site-b.example`, and discards it.
pub(super) fn serve(end: &End) -> Running {
    let port = free_port();
    let main =
        "relay_domains = site-b.example\ntransport_maps = inline:{ site-b.example=discard: }";
    configure(end, port, main);
    start(&mut master(end), port).unwrap()
}

/// Whether the server has taken a mail.
pub(super) fn send(end: &End, port: u16) -> bool {
    let _postfix = post(end, port);
    eprintln!("{}", end.read("mail.log"));
    end.read("mail.log").contains("status=sent (250 ")
}

/// Starts the client's Postfix, and waits until it has tried to deliver a mail.
pub(super) fn post(end: &End, port: u16) -> Process {
    let route = end
        .text
        .lines()
        .find(|line| line.contains("transport_maps"));
    configure(end, port, route.unwrap().trim_start_matches(['#', ' ']));
    let mut sendmail = end.command("sendmail");
    sendmail.arg("-C").arg(&end.dir).arg("bob@site-b.example");
    // From 3.10, this header asks Postfix to send the mail in clear if TLS fails.
    let mail = format!("TLS-Required: no\n\n{SECRET}\n");
    Process::spawn_with_input(&mut sendmail, mail.as_bytes())
        .wait()
        .succeeded();

    let postfix = Process::spawn(&mut master(end));
    until("Postfix has tried", || {
        assert!(postfix.is_running(), "{}", end.read("mail.log"));
        end.read("mail.log").contains("status=")
    });
    postfix
}

fn configure(end: &End, port: u16, more: &str) {
    let dir = end.dir.display();
    let main = format!(
        "compatibility_level = 3.6\nmyhostname = {}.invalid\nmydestination =\nalias_maps =\n\
         queue_directory = {dir}/queue\ndata_directory = {dir}/data\n\
         maillog_file = {dir}/mail.log\nmaillog_file_prefixes = {dir}\n\
         inet_interfaces = 127.0.0.1\ninet_protocols = ipv4\n\
         default_transport = error\nrelay_transport = error\nlocal_transport = error\n\
         smtp_dns_support_level = disabled\nsmtpd_peername_lookup = no\n{more}\n",
        end.host.site.sae_id()
    );
    let debian = fs::read_to_string("/usr/share/postfix/master.cf.dist").unwrap();
    let without_port_25 = debian
        .split_inclusive('\n')
        .filter(|line| !line.contains(" inet "));
    let master = String::from_iter(without_port_25) + &end.text;
    for (name, text) in [("main.cf", main), ("master.cf", master)] {
        write_old(end, name, &text.replace(":2525", &format!(":{port}")));
    }
    // Postfix takes seconds to make its directories, so the ends at a site copy them.
    let made = end.host.site.dir().join("postfix");
    let copy = |from: &Path, to: &Path| {
        let sources = ["queue", "data"].map(|name| from.join(name));
        run(end.command("cp").arg("-a").args(sources).arg(to)).succeeded();
    };
    if fs::create_dir(&made).is_err() {
        return copy(&made, &end.dir);
    }
    // Debian's start script fills the chroot likewise.
    end.write("queue/etc/hosts", "127.0.0.1 localhost\n");
    end.write("queue/etc/nsswitch.conf", "hosts: files\n");
    let mut postfix = end.command("postfix");
    run(postfix
        .arg("-c")
        .arg(&end.dir)
        .args(["post-install", "create-missing"]))
    .succeeded();
    copy(&end.dir, &made);
}

#[test]
fn a_header_sends_mail_in_clear_unless_the_recipe_forbids_it() {
    if !can_run() {
        return;
    }
    let lab = Lab::default();
    let mut server = End::new(&lab, "bob", "postfix", Setup::Qkd);
    server.text = server.text.replace("=encrypt", "=none");
    let running = serve(&server);
    for (value, leaks) in [("no", false), ("yes", true)] {
        let mut client = End::new(&lab, "alice", "postfix-client 3.10", Setup::Qkd);
        client.text = client
            .text
            .replace("required_enable=no", &format!("required_enable={value}"));
        let tap = Tap::before(running.port);
        assert_eq!((send(&client, tap.port), tap.saw(SECRET)), (leaks, leaks));
    }
}
