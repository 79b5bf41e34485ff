//! The TLS-GROUP capability, by which libssl learns of our groups, and of those that the lock closes.

use std::ffi::{CStr, CString, c_char, c_int, c_void};

use crate::abi::params::{self, Param};
use crate::abi::{self, OSSL_CALLBACK};
use crate::closed;
use crate::instance::Instance;

/// The first and the last version that may use a group.
type Versions = [i32; 2];
const FROM_TLS_1_3: Versions = [abi::TLS1_3_VERSION as i32, 0];
const NEVER: Versions = [-1, -1];

pub(crate) unsafe extern "C" fn get(
    provctx: *mut c_void,
    capability: *const c_char,
    callback: OSSL_CALLBACK,
    argument: *mut c_void,
) -> c_int {
    // SAFETY: OpenSSL passes our context and a C string.
    let (instance, capability) = unsafe { (Instance::from_c(provctx), CStr::from_ptr(capability)) };
    if !capability.to_bytes().eq_ignore_ascii_case(b"TLS-GROUP") {
        // We have none of any other kind, which is no failure.
        return 1;
    }
    let describe = |name: &CStr, code_point: u32, security_bits: u32, tls: Versions| {
        let description = [
            Param::text(abi::OSSL_CAPABILITY_TLS_GROUP_NAME, name),
            Param::text(abi::OSSL_CAPABILITY_TLS_GROUP_NAME_INTERNAL, name),
            Param::text(abi::OSSL_CAPABILITY_TLS_GROUP_ALG, name),
            Param::uint(abi::OSSL_CAPABILITY_TLS_GROUP_ID, &code_point),
            Param::uint(abi::OSSL_CAPABILITY_TLS_GROUP_SECURITY_BITS, &security_bits),
            Param::uint(abi::OSSL_CAPABILITY_TLS_GROUP_IS_KEM, &1),
            Param::int(abi::OSSL_CAPABILITY_TLS_GROUP_MIN_TLS, &tls[0]),
            Param::int(abi::OSSL_CAPABILITY_TLS_GROUP_MAX_TLS, &tls[1]),
            Param::int(abi::OSSL_CAPABILITY_TLS_GROUP_MIN_DTLS, &NEVER[0]),
            Param::int(abi::OSSL_CAPABILITY_TLS_GROUP_MAX_DTLS, &NEVER[1]),
            Param::END,
        ];
        // SAFETY: OpenSSL passed the callback with its argument.
        unsafe { params::pass(&description, callback, argument) }
    };
    let describe_all = || {
        for (group, code_point) in instance.setup.groups() {
            let (name, bits) = (CString::new(group.name).ok()?, group.security_bits.into());
            describe(&name, (*code_point).into(), bits, FROM_TLS_1_3)?;
        }
        if let Some(lock) = &instance.lock {
            for code_point in instance.report(c"get_capabilities", "lock", || {
                lock.groups_to_close(provctx)
            })? {
                describe(closed::GROUP, code_point, 0, NEVER)?;
            }
        }
        Some(())
    };
    abi::status(describe_all)
}
