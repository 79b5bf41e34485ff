//! What `make test-hardware` runs: `hardware SETTINGS_A SETTINGS_B REPORT`.

use std::env;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use qkdkem_tests::hardware;

fn main() -> ExitCode {
    let arguments: Vec<PathBuf> = env::args_os().skip(1).map(PathBuf::from).collect();
    let [a, b, destination] = arguments.as_slice() else {
        eprintln!("usage: hardware SETTINGS_A SETTINGS_B REPORT");
        return ExitCode::from(2);
    };
    // Learn that there is nowhere to write before any key is spent.
    let mut file = match File::create_new(destination) {
        Ok(file) => file,
        Err(error) => {
            eprintln!(
                "cannot create {}: {error}; name a new file with REPORT=",
                destination.display()
            );
            return ExitCode::FAILURE;
        }
    };

    println!("Testing two KMEs with at most {} keys.", hardware::MAX_KEYS);
    let report = hardware::run(a, b);
    let text = report.to_string();
    println!("\n{text}");
    if let Err(error) = file.write_all(text.as_bytes()) {
        eprintln!(
            "cannot write {}: {error}; copy the report above",
            destination.display()
        );
        return ExitCode::FAILURE;
    }
    println!("The report is in {}.", destination.display());
    if report.passed() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
