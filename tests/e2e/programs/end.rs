//! One end of a connection: a program's recipe, and the state of its `openssl.cnf`.

use std::any::Any;
use std::fs;
use std::process::Command;

use qkdkem_tests::*;

use super::{http, postfix, postgres};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Setup {
    /// As `init` leaves it.
    Qkd,
    /// With X25519 in place of our group.
    Classical,
    NoModule,
    /// A line that OpenSSL cannot parse, so that most programs ignore the file.
    StrayLine,
}

/// It derefs to its [`Service`].
pub(super) struct End {
    pub(super) program: &'static str,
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
    pub(super) fn new(lab: &Lab, site: &str, program: &'static str, setup: Setup) -> Self {
        let service = Service::new(lab, site, &OpenSsl::system());
        let (mut text, _) = service.init(&["--program", program]);
        let service = match setup {
            Setup::Qkd => service,
            Setup::Classical => {
                text = text.replace(TRIPLE, "X25519").replace("0xFED0", "0x001D");
                service.cnf_line("1.Groups", "1.Groups = X25519")
            }
            Setup::NoModule => service.cnf_line("module", "module = /missing.so"),
            Setup::StrayLine => service.cnf_line("# Keep the order", "Keep the order"),
        };
        Self {
            program,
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
            _ => http::serve(self),
        }
    }

    /// Runs it as a client, and returns whether its data got through.
    pub(super) fn send(&self, port: u16) -> bool {
        match self.program {
            "postfix-client" => postfix::send(self, port),
            "psql" => postgres::query(self, port),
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

/// Starts a program and waits until it listens, or has refused to start. It makes no trial
/// connection, for which a stunnel would spend a key.
pub(super) fn start(command: &mut Command, port: u16) -> Option<Running> {
    let process = Process::spawn(command);
    let listening = format!(" 0100007F:{port:04X} 00000000:0000 0A ");
    until("it listens or gives up", || {
        !process.is_running()
            || fs::read_to_string("/proc/net/tcp")
                .unwrap()
                .contains(&listening)
    });
    if !process.is_running() {
        eprintln!("{}", process.wait().failed().text);
        return None;
    }
    Some(Running {
        port,
        _processes: Box::new(process),
    })
}
