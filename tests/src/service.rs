//! A service's directory, set up by `qkdkem init`, in which the files of `cli/recipes/` run.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::thread;

use crate::{
    Host, Lab, OpenSsl, Output, Process, Server, free_port, is_root, module, process, qkdkem, root,
    run,
};

/// The page of the origin, which is the plain HTTP server behind the recipes' proxies.
pub const ORIGIN_PAGE: &str = "hello from the origin";

/// The origin's port. It runs as long as the tests do.
static ORIGIN: LazyLock<u16> = LazyLock::new(|| {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let answer = |mut stream: TcpStream| {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        lines.take_while(|line| !line.is_empty()).for_each(drop);
        let len = ORIGIN_PAGE.len();
        let _ = write!(
            stream,
            "HTTP/1.0 200 OK\r\nContent-Length: {len}\r\n\r\n{ORIGIN_PAGE}"
        );
    };
    thread::spawn(move || listener.incoming().flatten().for_each(answer));
    port
});

/// The port of the origin.
pub fn origin() -> u16 {
    *ORIGIN
}

/// The servers' key. An ECDSA key would make TLS 1.2 fail whenever `Groups` lacks its curve, and so
/// hide a downgrade that an RSA key allows.
static RSA_KEY: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let output = process::command("openssl")
        .args(["genrsa", "2048"])
        .output();
    output.unwrap().stdout
});

/// The text of a file in `cli/recipes/`.
pub fn recipe(name: &str) -> String {
    fs::read_to_string(root().join("cli/recipes").join(name)).unwrap()
}

/// A service's directory at a site: `openssl.cnf`, `ca.pem`, and an RSA certificate for localhost.
pub struct Service {
    /// Its site's settings, with pools off.
    pub host: Host,
    /// Where its files are, and where its programs run.
    pub dir: PathBuf,
    openssl: OpenSsl,
}

impl Service {
    /// A service that requires QKD, and runs the programs that come with `openssl`.
    pub fn new(lab: &Lab, sae_id: &str, openssl: &OpenSsl) -> Self {
        let host = lab.host(sae_id).without_pool();
        let service = Self {
            dir: host.file("service"),
            host,
            openssl: openssl.clone(),
        };
        service.init(&[]);
        fs::copy(service.host.site.ca(), service.dir.join("ca.pem")).unwrap();
        fs::write(service.dir.join("server.key"), &*RSA_KEY).unwrap();
        let mut request = process::command("openssl");
        request.current_dir(&service.dir).args(
            "req -x509 -key server.key -out server.pem -CA ca.pem -CAkey ../../ca.key -subj /CN=localhost \
             -addext subjectAltName=DNS:localhost,DNS:qkd.localhost,IP:127.0.0.1"
                .split(' '),
        );
        run(&mut request).succeeded();
        fs::write(
            service.dir.join("site.pem"),
            service.read("server.pem") + &service.read("server.key"),
        )
        .unwrap();
        service
    }

    /// Runs `qkdkem init` anew, and returns its standard output and error.
    #[track_caller]
    pub fn init(&self, flags: &[&str]) -> (String, String) {
        let mut init = qkdkem();
        init.args(["init", "--force", "--dir"])
            .arg(&self.dir)
            .arg("--module")
            .arg(module());
        let output = init
            .arg("--config")
            .arg(self.host.settings())
            .args(flags)
            .output()
            .unwrap();
        let [lines, notes] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        assert!(output.status.success(), "{notes}");
        (lines, notes)
    }

    /// The text of one of its files, which is empty if the file is missing.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.dir.join(name)).unwrap_or_default()
    }

    /// Replaces the lines of its `openssl.cnf` that begin with `start`.
    #[track_caller]
    pub fn cnf_line(self, start: &str, line: &str) -> Self {
        let old = self.read("openssl.cnf");
        let new = Vec::from_iter(
            old.lines()
                .map(|it| if it.starts_with(start) { line } else { it }),
        )
        .join("\n")
            + "\n";
        assert_ne!(old, new, "no line begins with {start}");
        fs::write(self.dir.join("openssl.cnf"), new).unwrap();
        self
    }

    /// Writes its `openssl.cnf` anew, without the lock.
    pub fn unlocked(self) -> Self {
        self.init(&["--allow-other-tls"]);
        self
    }

    /// Takes its `openssl.cnf` away, which leaves an ordinary OpenSSL.
    pub fn classical(self) -> Self {
        fs::remove_file(self.dir.join("openssl.cnf")).unwrap();
        self
    }

    /// A program in its directory, under its `openssl.cnf`.
    pub fn command(&self, program: &str) -> Command {
        let mut command = process::command(program);
        if let Some(bin) = self
            .openssl
            .program("openssl")
            .parent()
            .filter(|bin| bin.is_absolute())
        {
            command.env("PATH", format!("{}:/usr/sbin:/usr/bin:/bin", bin.display()));
        }
        command
            .current_dir(&self.dir)
            .env("OPENSSL_CONF", self.dir.join("openssl.cnf"));
        command
    }

    /// Saves a recipe with only its ports changed, and returns the command that runs it.
    /// `tls` takes the place of 8443, `plain` of 8081, and the origin's port of 8080.
    pub fn prepare(&self, name: &str, text: &str, tls: u16, plain: u16) -> Command {
        let mut text = text.to_owned();
        for (usual, port) in [(8443, tls), (8081, plain), (8080, *ORIGIN)] {
            text = text.replace(&format!(":{usual}"), &format!(":{port}"));
        }
        fs::write(self.dir.join(name), text).unwrap();
        let (program, args) = match name.rsplit('.').next() {
            Some("conf") => {
                let user = if is_root() {
                    "user nobody nogroup;"
                } else {
                    ""
                };
                let mut nginx = self.command("nginx");
                nginx
                    .arg("-p")
                    .arg(&self.dir)
                    .args(["-c", name, "-e", "error.log"]);
                nginx.arg("-g").arg(format!("daemon off; {user}"));
                return nginx;
            }
            Some("cfg") => ("haproxy", vec!["-f", name]),
            Some("py") => ("python3", vec![name]),
            _ => ("sh", vec![name]),
        };
        let mut command = self.command(program);
        command.args(args);
        command
    }

    /// Runs a client's recipe against a port.
    #[track_caller]
    pub fn fetch(&self, name: &str, port: u16) -> Output {
        run(&mut self.prepare(name, &recipe(name), port, 0))
    }

    /// Starts a server's recipe.
    #[track_caller]
    pub fn serve(&self, name: &str) -> Server {
        self.serve_text(name, &recipe(name))
    }

    /// Like [`serve`](Self::serve), but with `text` in place of the recipe's own.
    #[track_caller]
    pub fn serve_text(&self, name: &str, text: &str) -> Server {
        let port = free_port();
        listen(&mut self.prepare(name, text, port, 0), port)
    }

    /// Starts an `s_server` whose TLS options come only from `openssl.cnf` and `flags`.
    #[track_caller]
    pub fn s_server(&self, flags: &[&str]) -> Server {
        let usual = "s_server -www -accept 127.0.0.1:0 -cert server.pem -key server.key";
        Server::start(self.command("openssl").args(usual.split(' ')).args(flags))
    }

    /// Has an `s_client` fetch a page. Its TLS options come only from `openssl.cnf` and `flags`.
    #[track_caller]
    pub fn s_client(&self, port: u16, flags: &[&str]) -> Output {
        let mut client = self.command("openssl");
        client.args([
            "s_client",
            "-ign_eof",
            "-connect",
            &format!("127.0.0.1:{port}"),
        ]);
        Process::spawn_with_input(client.args(flags), b"GET / HTTP/1.0\r\n\r\n").wait()
    }

    /// `qkdkem probe` from this site.
    pub fn probe_command(&self, port: u16, flags: &[&str]) -> Command {
        let mut probe = qkdkem();
        probe
            .args(["probe", &format!("127.0.0.1:{port}"), "--config"])
            .arg(self.host.settings());
        for (flag, usual) in [("--timeout", "60s"), ("--cafile", "ca.pem")] {
            if !flags.contains(&flag) {
                probe.args([flag, usual]);
            }
        }
        probe.current_dir(&self.dir).args(flags);
        probe
    }

    /// Runs `qkdkem probe` from this site.
    #[track_caller]
    pub fn probe(&self, port: u16, flags: &[&str]) -> Output {
        run(&mut self.probe_command(port, flags))
    }
}

/// Starts a server, and waits until it takes connections on `port`.
#[track_caller]
pub fn listen(command: &mut Command, port: u16) -> Server {
    let process = Process::spawn(command);
    let connect = || TcpStream::connect(("127.0.0.1", port)).ok();
    process.until("listen", connect).unwrap();
    Server { port, process }
}
