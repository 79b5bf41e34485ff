//! One end of a connection: a program's recipe, and the state of its `openssl.cnf`.

use std::any::Any;
use std::fs;
use std::process::Command;

use qkdkem_tests::*;

use super::{http, messages, postfix, postgres, ssh};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Setup {
    /// As `init` leaves it.
    Qkd,
    /// With X25519 in place of our group, and no lock.
    Classical,
    /// The recipe names X25519 in place of our group, under the lock.
    Disobedient,
    /// The recipe neither names our group nor checks for it.
    Unnamed,
    NoModule,
    UnnamedWithNoModule,
    /// A line that OpenSSL cannot parse, so that most programs ignore the file.
    StrayLine,
}

/// It derefs to its [`Service`].
pub(super) struct End {
    pub(super) program: &'static str,
    /// Which version of the program, if not the system's.
    pub(super) version: Option<&'static str>,
    /// The recipe.
    pub(super) text: String,
    service: Service,
}

/// A server on a loopback port, which stops when this is dropped.
pub(super) struct Running {
    pub(super) port: u16,
    pub(super) _processes: Box<dyn Any>,
}

impl End {
    /// `name` is a recipe's, perhaps followed by a space and the program's version.
    pub(super) fn new(lab: &Lab, site: &str, name: &'static str, setup: Setup) -> Self {
        use Setup::*;
        let (program, version) = name
            .split_once(' ')
            .map_or((name, None), |it| (it.0, Some(it.1)));
        let service = Service::new(lab, site, &OpenSsl::system());
        let (text, _) = service.init(&["--program", program]);
        let text = match setup {
            Classical | Disobedient => text.replace(TRIPLE, "X25519").replace("0xFED0", "0x001D"),
            Unnamed | UnnamedWithNoModule => without_our_group(&text),
            Qkd | NoModule | StrayLine => text,
        };
        let service = match setup {
            Qkd | Unnamed => service,
            Classical => service.unlocked().cnf_line("1.Groups", "1.Groups = X25519"),
            Disobedient => service.cnf_line("1.Groups", "1.Groups = X25519"),
            NoModule | UnnamedWithNoModule => service.cnf_line("module", "module = /missing.so"),
            StrayLine => service.cnf_line("# Keep the order", "Keep the order"),
        };
        Self {
            program,
            version,
            text,
            service,
        }
    }

    /// Starts it as a server, unless it refuses to start.
    pub(super) fn serve(&self) -> Option<Running> {
        match self.program {
            "postfix" => Some(postfix::serve(self)),
            "postgresql" => postgres::serve(self),
            "postgresql-stunnel" => postgres::serve_behind_stunnel(self),
            "sshd" => ssh::serve(self),
            "redis" | "mosquitto" | "rsyslog" => messages::serve(self),
            _ => http::serve(self),
        }
    }

    /// Runs it as a client, and returns whether its data got through.
    pub(super) fn send(&self, port: u16) -> bool {
        match self.program {
            "postfix-client" => postfix::send(self, port),
            "psql" => postgres::query(self, port),
            "ssh" => ssh::send(self, port),
            "redis-cli" | "mosquitto_pub" => messages::send(self, port),
            _ => http::fetch(self, port),
        }
    }

    pub(super) fn write(&self, name: &str, text: &str) {
        let path = self.dir.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
}

impl std::ops::Deref for End {
    type Target = Service;

    fn deref(&self) -> &Service {
        &self.service
    }
}

fn without_our_group(recipe: &str) -> String {
    let mut text = recipe.to_owned();
    for option in ["--curves", "-groups", "curves"] {
        text = text.replace(&format!(" {option} {TRIPLE}"), "");
    }
    for check in [
        "not offers_only(context, GROUPS)",
        "! openssl list -providers | grep -q qkdkem",
    ] {
        text = text.replace(
            check,
            if text.contains("#!/bin/sh") {
                "false"
            } else {
                "False"
            },
        );
    }
    let text = text.replace("openssl list -providers | grep qkdkem && ", "");
    let names_groups = |line: &&str| {
        [TRIPLE, "tls_eecdh_auto", "tls_ffdhe_auto"]
            .iter()
            .any(|it| line.contains(it))
    };
    let text = String::from_iter(text.split_inclusive('\n').filter(|it| !names_groups(it)));
    assert_ne!(text, recipe);
    text
}

/// Starts a program and waits until it listens, or has refused to start. It makes no trial
/// connection, for which a stunnel would spend a key.
pub(super) fn start(command: &mut Command, port: u16) -> Option<Running> {
    let process = Process::spawn(command);
    let listening = format!(" 0100007F:{port:04X} 00000000:0000 0A ");
    // rsyslog runs on without its port.
    let has_no_port = || process.text().contains("Could not create tcp listener");
    until("it listens or gives up", || {
        !process.is_running()
            || has_no_port()
            || fs::read_to_string("/proc/net/tcp")
                .unwrap()
                .contains(&listening)
    });
    if !process.is_running() {
        // Without any cryptography, Node aborts.
        let output = process.wait();
        assert!(!output.status.success(), "{}", output.text);
        eprintln!("{}", output.text);
        return None;
    }
    (!has_no_port()).then(|| Running {
        port,
        _processes: Box::new(process),
    })
}
