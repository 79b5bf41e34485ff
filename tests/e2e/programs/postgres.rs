//! PostgreSQL 18 from conda-forge, and Debian's older one behind stunnel.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use qkdkem_tests::*;

use super::SECRET;
use super::end::{End, Running, start};

const PASSWORD: &str = "password";
/// The `pg_hba.conf` of Debian's clusters, which lets clients in without TLS.
pub(super) const USUAL_HBA: &str = "host all all 127.0.0.1/32 scram-sha-256\n";

pub(super) fn have_18() -> bool {
    let found = cache().join("postgresql-18/bin/postgres").exists();
    have(found, "PostgreSQL 18 (scripts/setup.sh test)")
        && have(!is_root() || can_unshare_mounts(), "mount namespaces")
}

pub(super) fn serve(end: &End) -> Option<Running> {
    // `init` writes openssl.cnf anew, which must stay as the test has left it.
    let cnf = end.read("openssl.cnf");
    let (hba, _) = end.init(&["--program", "pg_hba"]);
    end.write("openssl.cnf", &cnf);
    serve_with(end, &hba)
}

pub(super) fn serve_with(end: &End, hba: &str) -> Option<Running> {
    // The server's user may be unable to reach the target directory.
    let copy = end.dir.join("qkdkem.so");
    fs::copy(module(), &copy).unwrap();
    let [from, to] = [module(), copy].map(|it| it.display().to_string());
    end.write("openssl.cnf", &end.read("openssl.cnf").replace(&from, &to));
    postgres(end, &cache().join("postgresql-18"), &end.text, hba)
}

pub(super) fn serve_behind_stunnel(end: &End) -> Option<Running> {
    let versions = fs::read_dir("/usr/lib/postgresql").unwrap();
    let prefix = versions.map(|it| it.unwrap().path()).max().unwrap();
    let conf = "listen_addresses = '127.0.0.1'\nport = 5432\n";
    let hba = end
        .text
        .lines()
        .find(|it| it.contains(" host all "))
        .unwrap();
    let (database, port) = (
        postgres(end, &prefix, conf, hba.trim_start_matches('#')).unwrap(),
        free_port(),
    );
    let text = end.text.replace(":6432", &format!(":{port}"));
    end.write(
        "stunnel.conf",
        &text.replace(":5432", &format!(":{}", database.port)),
    );
    let stunnel = start(end.command("stunnel").arg("stunnel.conf"), port)?;
    Some(Running {
        port,
        _processes: Box::new((stunnel, database)),
    })
}

pub(super) fn query(end: &End, port: u16) -> bool {
    let output = run(&mut psql(end, port));
    eprintln!("{}", output.text);
    output.text.contains(&SECRET.to_uppercase())
}

pub(super) fn psql(end: &End, port: u16) -> Command {
    end.write(
        "psql.sh",
        &end.text.replace("PGPORT=5432", &format!("PGPORT={port}")),
    );
    let mut psql = end.command("sh");
    psql.args(["psql.sh", "-X", "-c", &format!("select upper('{SECRET}')")]);
    psql.args(["-U", "postgres", "-d", "postgres"])
        .env("PGPASSWORD", PASSWORD);
    psql
}

/// Starts the site's cluster, which is made at first use.
fn postgres(end: &End, prefix: &Path, conf: &str, hba: &str) -> Option<Running> {
    let (data, port) = (end.host.site.dir().join("data"), free_port());
    if !data.exists() {
        end.write("password", PASSWORD);
        let flags = ["--no-sync", "-U", "postgres", "--pwfile", "password"];
        run(unprivileged(end, prefix, "initdb").arg(&data).args(flags)).succeeded();
    }
    let conf = conf.replace("port = 5432", &format!("port = {port}"));
    let conf = format!("unix_socket_directories = ''\nfsync = off\n{conf}");
    fs::write(data.join("postgresql.conf"), conf).unwrap();
    fs::write(data.join("pg_hba.conf"), hba).unwrap();
    for name in ["server.pem", "server.key"] {
        let mut install = end.command("install");
        run(install.args(["-m", "600", name]).arg(&data)).succeeded();
    }

    let server = Postmaster(Process::spawn(
        unprivileged(end, prefix, "postgres").arg("-D").arg(&data),
    ));
    until("it is ready or gives up", || {
        !server.0.is_running() || server.0.text().contains("ready to accept connections")
    });
    eprintln!("{}", server.0.text());
    server.0.is_running().then(|| Running {
        port,
        _processes: Box::new(server),
    })
}

/// One of PostgreSQL's programs, which do not run as root. Root gives the site's files to `nobody`.
fn unprivileged(end: &End, prefix: &Path, name: &str) -> Command {
    let program = prefix.join("bin").join(name);
    if !is_root() {
        return end.command(program.to_str().unwrap());
    }
    run(end
        .command("chown")
        .args(["-R", "nobody"])
        .arg(end.host.site.dir()))
    .succeeded();
    // conda's build cannot be moved, and may lie in root's home. The program then gets mounts of
    // its own, in which that directory is empty but for the build.
    let is_closed = |dir: &&Path| dir.metadata().unwrap().mode() & 0o001 == 0;
    let mut command = end.command("setpriv");
    if let Some(closed) = prefix.ancestors().filter(is_closed).last() {
        let script = format!(
            "(cd {prefix:?}; mount -t tmpfs -o mode=755 none {closed:?}
              mkdir -p {prefix:?}; mount --no-canonicalize --bind . {prefix:?})
             exec \"$0\" \"$@\""
        );
        command = end.command("unshare");
        command.args(["--mount", "sh", "-ec", &script, "setpriv"]);
    }
    command.args(["--reuid=nobody", "--regid=nogroup", "--clear-groups"]);
    command.arg(program);
    command
}

/// A server that is shut down in order, since a killed one leaves shared memory behind.
struct Postmaster(Process);

impl Drop for Postmaster {
    fn drop(&mut self) {
        self.0.signal(Signal::SIGINT);
        until("PostgreSQL stops", || !self.0.is_running());
    }
}
