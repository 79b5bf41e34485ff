//! Compiles the one C function.

fn main() {
    println!("cargo::rerun-if-changed=src/abi/set_error.c");
    cc::Build::new()
        .file("src/abi/set_error.c")
        .compile("qkdkem_set_error");
}
