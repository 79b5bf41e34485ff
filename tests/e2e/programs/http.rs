//! The recipes that carry HTTP.

use std::fs;
use std::path::Path;
use std::process::Command;

use qkdkem_tests::*;

use super::end::{End, Running, start};
use crate::recipes::PROGRAMS;

const PAGES: [&str; 3] = [ORIGIN_PAGE, "hello from Node", "HTTP/1.0 200 ok"];

pub(super) fn serve(end: &End) -> Option<Running> {
    let port = free_port();
    start(&mut command(end, port, 0), port)
}

pub(super) fn fetch(end: &End, port: u16) -> bool {
    let output = if end.text.contains(":8081") {
        let plain = free_port();
        let Some(_proxy) = start(&mut command(end, port, plain), plain) else {
            return false;
        };
        run(&mut plain_curl(plain))
    } else {
        run(&mut command(end, port, 0))
    };
    eprintln!("{}", output.text);
    PAGES.iter().any(|page| output.text.contains(page))
}

pub(super) fn plain_curl(port: u16) -> Command {
    let mut curl = Command::new("curl");
    curl.env("OPENSSL_CONF", "/dev/null");
    curl.args([
        "-q",
        "-sS",
        "--noproxy",
        "*",
        &format!("http://127.0.0.1:{port}/"),
    ]);
    curl
}

/// Saves the recipe with these ports, and returns the command that runs it.
pub(super) fn command(end: &End, tls: u16, plain: u16) -> Command {
    let (_, name) = PROGRAMS.iter().find(|it| it.0 == end.program).unwrap();
    let text = end.text.replace("listen(8443", &format!("listen({tls}"));
    let usual = end.prepare(name, &text, tls, plain);
    let mut command = match end.program {
        "apache" => return apache(end),
        "node" | "node-client" => end.command("node"),
        "stunnel" | "stunnel-client" => end.command("stunnel"),
        _ => return usual,
    };
    command.arg(name);
    command
}

/// Debian's own configuration and modules, with the recipe as the only site and port.
fn apache(end: &End) -> Command {
    let debian = Path::new("/etc/apache2");
    let enabled = fs::read_dir(debian.join("mods-enabled")).unwrap();
    let added = [
        "ssl.load",
        "ssl.conf",
        "socache_shmcb.load",
        "proxy.load",
        "proxy_http.load",
    ];
    let added = added.map(|name| debian.join("mods-available").join(name));
    for path in enabled.map(|it| it.unwrap().path()).chain(added) {
        let name = format!("mods-enabled/{}", path.file_name().unwrap().display());
        end.write(&name, &fs::read_to_string(path).unwrap());
    }
    end.write("ports.conf", "ServerName localhost\n");
    end.write("sites-enabled/qkd.conf", &end.read("apache.conf"));

    let mut apache = end.command("apache2");
    apache.arg("-d").arg(&end.dir);
    apache.args(["-f", "/etc/apache2/apache2.conf", "-DFOREGROUND"]);
    apache
        .envs(["APACHE_RUN_USER", "APACHE_RUN_GROUP"].map(|name| (name, "www-data")))
        .envs(["APACHE_RUN_DIR", "APACHE_LOG_DIR"].map(|name| (name, &end.dir)))
        .env("APACHE_PID_FILE", end.dir.join("apache.pid"));
    apache
}
