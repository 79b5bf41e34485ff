//! Either side's share, in each built-in group, through the length checks and into the KEMs.

#![no_main]

use std::sync::LazyLock;

use qkdkem_hybrid::{Group, KeyPair, OsRandom, Side};

static CLIENTS: LazyLock<Vec<(&Group, KeyPair)>> = LazyLock::new(|| {
    let client = |group: &'static Group| (group, group.generate(&mut OsRandom).unwrap());
    Group::built_in().map(client).collect()
});

libfuzzer_sys::fuzz_target!(|input: (u8, u16, &[u8], &[u8])| {
    let (row, at, patch, suffix) = input;
    let (group, client) = &CLIENTS[usize::from(row) % CLIENTS.len()];
    // Random bytes are never a valid public key, so a good share is damaged instead.
    let damaged = |base: &[u8]| {
        let mut share = [base, suffix].concat();
        let tail = share.iter_mut().skip(usize::from(at) % base.len());
        tail.zip(patch).for_each(|(byte, new)| *byte = *new);
        share
    };
    for side in [Side::Client, Side::Server] {
        assert!(group.split(side, patch).is_err() || patch.len() > group.base_len(side));
    }

    let hello = damaged(client.public());
    let Ok(hello) = group.split(Side::Client, &hello) else {
        return;
    };
    let Ok((reply, _)) = group.encapsulate(hello.base, &mut OsRandom) else {
        return;
    };
    assert_eq!(reply.len(), group.base_len(Side::Server));
    if let Ok(reply) = group.split(Side::Server, &damaged(&reply))
        && let Ok(secret) = client.decapsulate(reply.base)
    {
        assert_eq!(secret.join(&[1; 32]).expose().len(), group.secret_len());
    }
});
