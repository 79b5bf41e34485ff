//! Says how the module is linked.

fn main() {
    // Thread-local destructors and our exit handler point into the module after it is unloaded.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    // With an unwinder of its own, the module does not make each host load libgcc_s, which takes
    // a third of the time of loading it. No unwinding crosses its boundary.
    if std::env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|env| env == "gnu") {
        println!("cargo::rustc-link-arg-cdylib=-Wl,--whole-archive,-lgcc_eh,--no-whole-archive");
    }
}
