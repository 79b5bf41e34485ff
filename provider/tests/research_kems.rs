//! Known answers for FrodoKEM, BIKE and HQC, through the groups.
//!
//! The test lives in this crate because giving liboqs a fixed generator takes `unsafe`.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::Mutex;

use openssl::hash::{MessageDigest, hash_xof};
use openssl::sha::sha256;
use openssl::symm::{Cipher, encrypt};
use qkdkem_hybrid::{Group, OsRandom, Random, Side};

const QKD_KEY: [u8; 32] = [0x5a; 32];

/// The public key, ciphertext and KEM secret of one exchange.
fn exchange(group: &'static Group, random: &mut dyn Random) -> [Vec<u8>; 3] {
    let pair = group.generate(random).unwrap();
    let (ciphertext, secret) = group.encapsulate(pair.public(), random).unwrap();
    let secret = secret.join(&QKD_KEY);
    assert_eq!(
        pair.decapsulate(&ciphertext)
            .unwrap()
            .join(&QKD_KEY)
            .expose(),
        secret.expose()
    );
    [
        pair.public().to_vec(),
        ciphertext,
        secret.expose().strip_suffix(&QKD_KEY).unwrap().to_vec(),
    ]
}

/// The digests are SHA-256 over pk, ct and ss of the first vector in the HQC team's files.
#[test]
fn hqc() {
    let seed = "9ef877fddbe8891c6e4e79eaf022e563defaca6b152161b9a423e8fe96a403e774b2d352cf74c934069c9de74757f505";
    let mut random = [0; 80];
    hash_xof(
        MessageDigest::shake_256(),
        &[hex::decode(seed).unwrap(), vec![0]].concat(),
        &mut random,
    )
    .unwrap();
    for (name, expected) in [
        (
            "qkd_hqc128",
            "227174aa8c36562b7437750c1ed0e880183267e8c38699c09e15321f1ab9ec00",
        ),
        (
            "qkd_hqc192",
            "80e11abef0fde7820593b5077b574e048ca62d35ad3df96cb59614eed2b64049",
        ),
        (
            "qkd_hqc256",
            "1dd7c28d15aee6d14fe8800615a3aacd7f33187d9f30e9d97a36dee2637028fd",
        ),
    ] {
        let answer = exchange(Group::named(name).unwrap(), &mut &random[..]).concat();
        assert_eq!(hex::encode(sha256(&answer)), expected, "{name}");
    }
}

/// The digests are those that liboqs 0.13 publishes for the first vector of each NIST KAT file.
#[test]
fn frodo_and_bike() {
    // SAFETY: no other test in this program uses liboqs.
    unsafe { OQS_randombytes_custom_algorithm(fixed_random) };
    let mut seed = [0; 48];
    Drbg::new(&std::array::from_fn(|i| i as u8)).fill(&mut seed);
    for (name, expected) in [
        (
            "qkd_bikel1",
            "404a5504e7a13f18fa55a28fe6707329892f6e50201e6e965d9b724158026a34",
        ),
        (
            "qkd_bikel3",
            "b393f15a2ba851fa55caaa1792b844d7ee7d7b358e7c450973df680c01c4db9a",
        ),
        (
            "qkd_bikel5",
            "885fbb436472d61c4eaac3a616272ebee29accc0cf60dc7205bee06477d13905",
        ),
        (
            "qkd_frodo640aes",
            "c1f006531583896c47416e10707d1c8e487fe549df304d7a9c43155d5e47b8b6",
        ),
        (
            "qkd_frodo640shake",
            "df2b77b8e108c61d16c78a99e79f3351ab15840a690f25c1f87a8e89295e9219",
        ),
        (
            "qkd_frodo976aes",
            "7e415ab659d0d08d8f43135e1e9d75a8b342f52b65e8326ebf8135521b987615",
        ),
        (
            "qkd_frodo976shake",
            "0d3d3a3ad11b69a93e72f1233b310884e97be8d16c9981bf1eb1321880cd0658",
        ),
        (
            "qkd_frodo1344aes",
            "2f4f1c352c1b343cce386c54234ca39fe29b48e45c66300f7311f5d3060d82b3",
        ),
        (
            "qkd_frodo1344shake",
            "6e54e319cc590c3f136af81990a04cd0009ef78dec92825d2eb834adfec661dc",
        ),
    ] {
        let group = Group::named(name).unwrap();
        *GENERATOR.lock().unwrap() = Some(Drbg::new(&seed));
        let [pk, ct, ss] = exchange(group, &mut OsRandom);
        *GENERATOR.lock().unwrap() = Some(Drbg::new(&seed));
        let lines = [
            ("seed", seed.to_vec()),
            ("pk", pk),
            ("sk", private_key(group)),
            ("ct", ct),
            ("ss", ss),
        ];
        let lines = lines.map(|(label, bytes)| format!("{label} = {}\n", hex::encode_upper(bytes)));
        assert_eq!(
            hex::encode(sha256(format!("count = 0\n{}", lines.concat()).as_bytes())),
            expected,
            "{name}"
        );
    }
}

/// The digest covers the private key too, which a group never gives out.
fn private_key(group: &Group) -> Vec<u8> {
    /// How `OQS_KEM` begins.
    #[repr(C)]
    struct Header {
        names: [*const c_char; 2],
        flags: [u8; 2],
        public_key_len: usize,
        private_key_len: usize,
    }
    let name = CString::new(group.part_names().collect::<String>()).unwrap();
    // SAFETY: the KEM exists, and the buffers have the lengths that it states.
    unsafe {
        let kem = OQS_KEM_new(name.as_ptr());
        let header = kem.cast::<Header>().as_ref().unwrap();
        assert_eq!(header.public_key_len, group.base_len(Side::Client));
        let (mut public, mut private) = (
            vec![0; header.public_key_len],
            vec![0; header.private_key_len],
        );
        assert_eq!(
            OQS_KEM_keypair(kem, public.as_mut_ptr(), private.as_mut_ptr()),
            0
        );
        OQS_KEM_free(kem);
        private
    }
}

unsafe extern "C" {
    fn OQS_randombytes_custom_algorithm(fill: unsafe extern "C" fn(*mut u8, usize));
    fn OQS_KEM_new(name: *const c_char) -> *mut c_void;
    fn OQS_KEM_keypair(kem: *const c_void, public: *mut u8, private: *mut u8) -> c_int;
    fn OQS_KEM_free(kem: *mut c_void);
}

static GENERATOR: Mutex<Option<Drbg>> = Mutex::new(None);

unsafe extern "C" fn fixed_random(bytes: *mut u8, len: usize) {
    // SAFETY: liboqs passes a buffer of that length.
    GENERATOR
        .lock()
        .unwrap()
        .as_mut()
        .unwrap()
        .fill(unsafe { std::slice::from_raw_parts_mut(bytes, len) });
}

/// CTR_DRBG of SP 800-90A with AES-256, from which NIST's KAT files are made.
struct Drbg {
    key: [u8; 32],
    counter: u128,
}

impl Drbg {
    fn new(seed: &[u8; 48]) -> Self {
        let mut drbg = Self {
            key: [0; 32],
            counter: 0,
        };
        drbg.update(seed);
        drbg
    }

    fn fill(&mut self, bytes: &mut [u8]) {
        bytes.copy_from_slice(&self.mask(&vec![0; bytes.len()]));
        self.update(&[0; 48]);
    }

    fn update(&mut self, input: &[u8; 48]) {
        let state = self.mask(input);
        self.key.copy_from_slice(&state[..32]);
        self.counter = u128::from_be_bytes(state[32..].try_into().unwrap());
    }

    fn mask(&mut self, input: &[u8]) -> Vec<u8> {
        let first = self.counter.wrapping_add(1).to_be_bytes();
        self.counter = self.counter.wrapping_add(input.len().div_ceil(16) as u128);
        encrypt(Cipher::aes_256_ctr(), &self.key, Some(&first), input).unwrap()
    }
}
