//! A PKCS#11 URI is refused, or means the same when it is written out again.

#![no_main]

use qkdkem_supply::settings::TokenUri;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = text.parse::<TokenUri>();
    let Ok(uri) = format!("pkcs11:{text:.150}").parse::<TokenUri>() else {
        return;
    };
    let mut again = String::from("pkcs11:");
    for (name, value) in [
        ("token", &uri.token),
        ("manufacturer", &uri.manufacturer),
        ("model", &uri.model),
        ("serial", &uri.serial),
        ("object", &uri.object),
        ("id", &uri.id),
    ] {
        if let Some(value) = value {
            let escaped = String::from_iter(value.iter().map(|byte| format!("%{byte:02x}")));
            again += &format!("{name}={escaped};");
        }
    }
    assert_eq!(again.parse(), Ok(uri));
});
