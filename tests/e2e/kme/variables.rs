//! The reference provider's environment variables, with no settings file.

use std::fs;
use std::process::Command;

use super::*;

type Variables = Vec<(String, String)>;

/// A host whose `openssl.cnf` names no settings.
fn bare_host(lab: &Lab, sae_id: &str) -> Host {
    let host = lab.host(sae_id);
    let cnf = fs::read_to_string(host.cnf()).unwrap();
    let kept: String = cnf
        .split_inclusive('\n')
        .filter(|line| !line.starts_with("config ="))
        .collect();
    fs::write(host.cnf(), kept).unwrap();
    fs::remove_file(host.settings()).unwrap();
    host
}

fn text(path: std::path::PathBuf) -> String {
    path.display().to_string()
}

fn role(lab: &Lab, role: &str, sae_id: &str) -> Variables {
    let site = lab.site(sae_id);
    let values = [
        ("SAE", sae_id.into()),
        ("KME_HOSTNAME", site.url(Api::Etsi014)),
        ("CERT_PATH", text(site.cert())),
        ("KEY_PATH", text(site.key())),
        ("CA_CERT_PATH", text(site.ca())),
    ];
    values
        .map(|(name, value)| (format!("QKD_{role}_{name}"), value))
        .into()
}

fn serve_with(lab: &Lab, variables: &Variables) -> Server {
    let bob = bare_host(lab, "bob");
    let mut command = OpenSsl::system().command(&bob);
    command
        .args(["s_server", "-www", "-accept", "127.0.0.1:0", "-cert"])
        .arg(bob.site.server_cert());
    Server::start(
        command
            .arg("-key")
            .arg(bob.site.server_key())
            .envs(variables.clone()),
    )
}

fn client_with(lab: &Lab, server: &Server, variables: &Variables) -> Command {
    let mut command = OpenSsl::system().client(&bare_host(lab, "alice"), server.port);
    command.envs(variables.clone());
    command
}

fn get(client: &mut Command) -> Output {
    Process::spawn_with_input(client, b"GET / HTTP/1.0\r\n\r\n").wait()
}

#[test]
fn one_environment_serves_both_ends_in_both_flows() {
    for (switch, master, slave) in [("OFF", "bob", "alice"), ("ON", "alice", "bob")] {
        let lab = Lab::default();
        let switch = vec![("QKD_KEY_ID_CH".into(), switch.into())];
        let variables = [
            role(&lab, "MASTER", master),
            role(&lab, "SLAVE", slave),
            switch,
        ]
        .concat();
        let server = serve_with(&lab, &variables);
        get(&mut client_with(&lab, &server, &variables))
            .succeeded()
            .says(" 200 ");
        assert_eq!(
            (lab.site(master).counts().keys.drawn, lab.keys()),
            (1, (1, 1))
        );

        let mut doctor = qkdkem();
        run(doctor.arg("doctor").envs(variables))
            .succeeded()
            .says("The KME for collecting");
    }
}

#[test]
fn a_changed_code_point_is_used_and_a_missing_variable_is_named() {
    let lab = Lab::default();
    let plain = [role(&lab, "MASTER", "bob"), role(&lab, "SLAVE", "alice")].concat();
    let changed = [
        plain.clone(),
        vec![("QKDKEM_CODEPOINT_MLKEM768".into(), "0xfe77".into())],
    ]
    .concat();
    let server = serve_with(&lab, &changed);
    get(&mut client_with(&lab, &server, &plain)).failed();
    get(client_with(&lab, &server, &plain).env("OQS_CODEPOINT_QKD_MLKEM768", "65143"))
        .succeeded()
        .says(" 200 ");
    assert_eq!(lab.keys(), (1, 1));
    get(client_with(&lab, &server, &changed).env_remove("QKD_SLAVE_KEY_PATH"))
        .failed()
        .says("QKD_SLAVE_KEY_PATH");
}

#[test]
fn the_004_variables_name_each_end_s_own_kme() {
    let lab = Lab::new(Spec::default().api(Api::Etsi004));
    let variables = |sae_id: &str| -> Variables {
        let site = lab.site(sae_id);
        let values = [
            ("QKD_SOURCE_URI", format!("client://{sae_id}")),
            (
                "QKD_DEST_URI",
                format!("server://{}", site.address(Api::Etsi004)),
            ),
            ("QKD_QOS_TTL", "600".into()),
            ("CLIENT_CERT_PEM", text(site.cert())),
            ("CLIENT_CERT_KEY", text(site.key())),
            ("SERVER_CERT_PEM", text(site.ca())),
        ];
        values.map(|(name, value)| (name.into(), value)).into()
    };
    let server = serve_with(&lab, &variables("bob"));
    get(&mut client_with(&lab, &server, &variables("alice")))
        .succeeded()
        .says(" 200 ");
    assert_eq!(lab.keys(), (1, 1));
    await_closed_streams(&lab);
}
