//! `qkdkem bench` on a user's own KMEs. `make bench-quick` runs it on its own simulator.

use std::fs;
use std::process::Command;

use qkdkem_tests::*;

fn bench(lab: &Lab, options: &[&str]) -> Command {
    let mut command = qkdkem();
    command.args(["bench", "--quick", "--keys-per-second", "1000"]);
    for (option, site) in [("--config", "alice"), ("--peer-config", "bob")] {
        command.arg(option).arg(lab.host(site).settings());
    }
    command.arg("--out").arg(lab.dir().join("results"));
    command.args(options);
    command
}

fn result(lab: &Lab, name: &str) -> String {
    fs::read_to_string(lab.dir().join("results").join(name)).unwrap()
}

#[test]
fn it_spends_no_more_keys_than_it_said() {
    let lab = Lab::default();
    let plan = bench(&lab, &["--dry-run"]).output().unwrap();
    let plan = String::from_utf8(plan.stdout).unwrap();
    let said: u64 = plan.split(' ').find_map(|it| it.parse().ok()).unwrap();
    assert_eq!(lab.counts().requests(), 0);

    run(&mut bench(&lab, &[])).succeeded().says(&plan);
    let (drawn, _) = lab.keys();
    // The margin is for what three pools may be left with.
    assert!((said - 24..=said).contains(&drawn), "{drawn} of {said}");
    for (name, start) in [
        (
            "kem_own.csv",
            "Algorithm,Iteration,KeyGen(ms),Encaps(ms),Decaps(ms)\nqkd_x25519mlkem768,1,",
        ),
        (
            "tls_process_own.csv",
            "KEM,Cert,Iteration,Time\nqkd_x25519mlkem768,rsa2048,1,",
        ),
    ] {
        assert!(result(&lab, name).starts_with(start), "{name}");
    }
}

#[test]
fn failed_handshakes_are_kept_and_fail_the_run() {
    let lab = Lab::new(Spec::default().api(Api::Etsi004));
    lab.site("bob").inject(Fault::DifferentKeys);
    run(&mut bench(&lab, &["supply"]))
        .failed()
        .says("failures in: supply");
    let samples = result(&lab, "supply.csv");
    let failed = samples
        .lines()
        .find(|line| line.starts_with("own,004 client kept,ms,1,,"));
    assert!(failed.is_some_and(|it| it.contains("differs")), "{samples}");
}

#[test]
fn suites_that_would_drain_a_real_link_are_refused() {
    let lab = Lab::default();
    run(&mut bench(&lab, &["local"]))
        .failed()
        .says("only the suites kem, paper and supply");
    assert_eq!(lab.counts().requests(), 0);
}
