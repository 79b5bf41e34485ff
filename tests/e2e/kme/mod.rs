//! Real key managers: their profiles and habits, ETSI 004, the doctor and the hardware suite.

mod credentials;
mod doctor;
mod front_ends;
mod habits;
mod hardware;
mod health;
mod kept_streams;
mod pkcs11;
mod profiles;
mod streams;
mod variables;

use qkdkem_tests::*;

const MODELS: [Profile; 2] = [Profile::CerberisXgr, Profile::Qukaydee];
const FLOWS: [&str; 2] = ["server", "client"];

fn serve(host: &Host) -> Server {
    OpenSsl::system().server(host, &[])
}

#[track_caller]
fn fetch(host: &Host, server: &Server) -> Output {
    OpenSsl::system().fetch(host, server.port, &[])
}

/// A network whose KMEs all have these faults.
fn lab_with(spec: Spec, faults: &[Fault]) -> Lab {
    let lab = Lab::new(spec);
    for site in lab.sites() {
        faults.iter().for_each(|fault| site.inject(fault.clone()));
    }
    lab
}

/// Runs `openssl` in the directory of a host's site.
#[track_caller]
fn openssl_at(host: &Host, arguments: &str) {
    let mut command = host.command("openssl");
    command
        .env("OPENSSL_CONF", "/dev/null")
        .current_dir(host.site.dir());
    run(command.args(arguments.split_whitespace())).succeeded();
}

/// Removes the lines that set `key`.
fn without(host: Host, key: &str) -> Host {
    let setting = format!("{key} =");
    host.edit(|text| {
        text.split_inclusive('\n')
            .filter(|line| !line.starts_with(&setting))
            .collect()
    })
}

#[track_caller]
fn await_closed_streams(lab: &Lab) {
    until("every stream is closed", || {
        lab.sites()
            .iter()
            .all(|site| site.counts().open_streams == 0)
    });
    assert!(
        lab.sites()
            .iter()
            .all(|site| site.counts().expired_streams == 0)
    );
}
