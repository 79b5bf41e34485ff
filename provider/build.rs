//! Compiles the one C function, and keeps the module from being unmapped.

fn main() {
    println!("cargo::rerun-if-changed=src/abi/set_error.c");
    cc::Build::new()
        .file("src/abi/set_error.c")
        .compile("qkdkem_set_error");
    // Thread-local destructors and our exit handler point into the module after it is unloaded.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
