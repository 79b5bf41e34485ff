//! Postfix with Debian's `master.cf`, chroots included. It can deliver to loopback alone.

use std::fs;
use std::path::Path;

use qkdkem_tests::*;

use super::SECRET;
use super::end::{End, Running, start};

const MASTER: &str = "/usr/lib/postfix/sbin/master";

pub(super) fn can_run() -> bool {
    have(is_root() && Path::new(MASTER).exists(), "root and Postfix")
}

/// It takes mail for `site-b.example`, and discards it.
pub(super) fn serve(end: &End) -> Running {
    let port = free_port();
    let main =
        "relay_domains = site-b.example\ntransport_maps = inline:{ site-b.example=discard: }";
    configure(end, port, main);
    start(end.command(MASTER).args(["-d", "-c"]).arg(&end.dir), port).unwrap()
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
    Process::spawn_with_input(&mut sendmail, SECRET.as_bytes())
        .wait()
        .succeeded();

    let postfix = Process::spawn(end.command(MASTER).args(["-d", "-c"]).arg(&end.dir));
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
        end.write(name, &text.replace(":2525", &format!(":{port}")));
        // Postfix waits until a file is a second old.
        let file = fs::File::open(end.dir.join(name)).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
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
}
