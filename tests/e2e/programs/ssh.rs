//! ssh through `openssl s_client`, and sshd behind stunnel.

use std::fs;
use std::process::Command;

use qkdkem_tests::*;

use super::SECRET;
use super::end::{End, Running, Setup, start};

/// The key of the host, and of the user too. Both ends find it in the lab's directory.
const KEY: &str = "../../ssh-key";

pub(super) fn serve(end: &End) -> Option<Running> {
    let (key, inner, port) = (end.dir.join(KEY), free_port(), free_port());
    if !key.exists() {
        let mut keygen = Command::new("ssh-keygen");
        run(keygen.args(["-t", "ed25519", "-N", "", "-f"]).arg(&key)).succeeded();
    }
    // As root, sshd insists on this directory, which its unit makes.
    if is_root() {
        fs::create_dir_all("/run/sshd").unwrap();
    }
    let config = format!(
        "ListenAddress 127.0.0.1:{inner}\nHostKey {key:?}\nAuthorizedKeysFile {:?}\n\
         AuthenticationMethods publickey\nStrictModes no\nPidFile none\nForceCommand cat\n",
        key.with_extension("pub")
    );
    end.write("sshd_config", &config);
    let mut sshd = end.command("/usr/sbin/sshd");
    sshd.env("OPENSSL_CONF", "/dev/null");
    let sshd = start(sshd.args(["-D", "-e", "-f", "sshd_config"]), inner).unwrap();

    let text = end.text.replace(":2222\n", &format!(":{port}\n"));
    end.write(
        "stunnel.conf",
        &text.replace(":22\n", &format!(":{inner}\n")),
    );
    let stunnel = start(end.command("stunnel").arg("stunnel.conf"), port)?;
    Some(Running {
        port,
        _processes: Box::new((stunnel, sshd)),
    })
}

/// Whether a line comes back from the other site.
pub(super) fn send(end: &End, port: u16) -> bool {
    let text = end.text.replace(":2222 ", &format!(":{port} "));
    echo(end, &text, SECRET).contains(SECRET)
}

/// What ssh prints when it is given `input`. It runs in another directory, and without our variable.
fn echo(end: &End, recipe: &str, input: &str) -> String {
    let key = end.dir.join(KEY);
    let known = format!(
        "* {}",
        fs::read_to_string(key.with_extension("pub")).unwrap()
    );
    end.write("known_hosts", &known);
    end.write("ssh_config", recipe);
    let mut ssh = end.command("ssh");
    ssh.current_dir("/").env("OPENSSL_CONF", "/dev/null");
    ssh.arg("-F")
        .arg(end.dir.join("ssh_config"))
        .arg("-i")
        .arg(key);
    ssh.arg(format!(
        "-oUserKnownHostsFile={:?}",
        end.dir.join("known_hosts")
    ));
    // Should the recipe not apply, this port is closed.
    ssh.args([
        "-T",
        "-oBatchMode=yes",
        "-p",
        &free_port().to_string(),
        "localhost",
    ]);
    Process::spawn_with_input(&mut ssh, input.as_bytes())
        .wait()
        .text
}

#[test]
fn ssh_carries_megabytes_both_ways_on_one_key_from_an_awkward_directory() {
    let lab = Lab::default();
    let server = End::new(&lab, "bob", "sshd", Setup::Qkd);
    let running = server.serve().unwrap();
    let client = End::new(&lab, "alice", "ssh", Setup::Qkd);
    let dir = client.dir.join("%h $a #b 'c");
    let mut init = qkdkem();
    init.args(["init", "--program", "ssh", "--dir"]).arg(&dir);
    init.arg(format!("--remote-address=localhost:{}", running.port));
    let recipe = init.arg("--config").arg(client.host.settings()).output();
    fs::copy(client.dir.join("ca.pem"), dir.join("ca.pem")).unwrap();

    let input = "Q\nR\n".repeat(1 << 20);
    let output = echo(
        &client,
        str::from_utf8(&recipe.unwrap().stdout).unwrap(),
        &input,
    );
    assert!(output.contains(&input), "{:.500}", output);
    assert_eq!(lab.keys(), (1, 1));
}
