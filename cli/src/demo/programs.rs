//! Handshakes between an unmodified `openssl s_client` and `openssl s_server`.

use std::{
    path::PathBuf,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use qkdkem_harness::Process;
use qkdkem_hybrid::Group;
use qkdkem_simulator::Site;

use crate::sim;

pub(super) struct Programs {
    openssl: PathBuf,
    version: String,
    module: PathBuf,
    group: &'static Group,
}

impl Programs {
    pub(super) fn new(openssl: PathBuf, module: PathBuf, group: &'static Group) -> Result<Self> {
        let output = Command::new(&openssl)
            .arg("version")
            .env("OPENSSL_CONF", "/dev/null")
            .output();
        let name = openssl.display();
        let output = output
            .with_context(|| format!("cannot run {name}; install it, or name it with --openssl"))?;
        let version = match Vec::from_iter(String::from_utf8_lossy(&output.stdout).split(' '))[..] {
            ["OpenSSL", number, ..] if !number.starts_with(['0', '1']) => number.to_owned(),
            _ => bail!("{name} is not OpenSSL 3.0 or later; name one with --openssl"),
        };
        Ok(Self {
            openssl,
            version,
            module,
            group,
        })
    }

    fn command(&self, site: &Site, subcommand: &str) -> Result<Command> {
        let cnf = sim::write_openssl_cnf(site.dir(), Some(&self.module), self.group.name)?;
        let mut command = Command::new(&self.openssl);
        command
            .arg(subcommand)
            .env("OPENSSL_CONF", cnf)
            .current_dir(site.dir())
            .stdin(Stdio::null());
        Ok(command)
    }

    pub(super) fn describe(&self) -> String {
        format!(
            "unmodified openssl {} s_client and s_server, through openssl.cnf",
            self.version
        )
    }

    pub(super) fn handshake(
        &self,
        client: &Site,
        server: &Site,
    ) -> Result<Result<Duration, String>> {
        let mut command = self.command(server, "s_server")?;
        command.args(["-www", "-naccept", "1", "-accept", "127.0.0.1:0"]);
        command
            .arg("-cert")
            .arg(server.server_cert())
            .arg("-key")
            .arg(server.server_key());
        let mut s_server = Process::spawn(&mut command)?;
        let Ok(address) = s_server.wait_for("ACCEPT ") else {
            bail!(
                "s_server did not start; does {} load? {}",
                self.module.display(),
                reason(&s_server.text())
            );
        };

        let mut command = self.command(client, "s_client")?;
        command.args(["-brief", "-verify_return_error", "-verify_ip", "127.0.0.1"]);
        command
            .args(["-connect", &address, "-CAfile"])
            .arg(client.ca());
        let started = Instant::now();
        let mut s_client = Process::spawn(&mut command)?;
        if let Err(error) = s_client.wait_for("CONNECTION ESTABLISHED") {
            // A client that hangs must not pass for a refused handshake.
            ensure!(!s_client.is_running(), error);
            return Ok(Err(reason(&s_client.text()).to_owned()));
        }
        // Its shutdown is no part of the time.
        let time = started.elapsed();
        // Each has written its audit log by the time that it ends.
        s_client.wait()?;
        s_server.wait()?;
        Ok(Ok(time))
    }
}

/// The first reason in a printed error queue: `thread:error:code:library:function:reason:...`.
fn reason(errors: &str) -> &str {
    let first = errors
        .lines()
        .find_map(|line| line.split_once(":error:")?.1.split(':').nth(3));
    first.unwrap_or(errors.trim())
}
