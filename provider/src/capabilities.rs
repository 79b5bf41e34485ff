//! The TLS-GROUP capability, by which libssl learns of our groups.

use std::ffi::{CStr, CString, c_char, c_int, c_void};

use crate::abi::params::{self, Param};
use crate::abi::{self, OSSL_CALLBACK};
use crate::instance::Instance;

const TLS_1_3: i32 = abi::TLS1_3_VERSION as i32;
const NO_LIMIT: i32 = 0;
const NEVER: i32 = -1;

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
    let describe_all = || {
        instance
            .setup
            .groups()
            .iter()
            .try_for_each(|(group, code_point)| {
                let name = CString::new(group.name).ok()?;
                let (code_point, security_bits) =
                    (u32::from(*code_point), u32::from(group.security_bits));
                let description = [
                    Param::text(abi::OSSL_CAPABILITY_TLS_GROUP_NAME, &name),
                    Param::text(abi::OSSL_CAPABILITY_TLS_GROUP_NAME_INTERNAL, &name),
                    Param::text(abi::OSSL_CAPABILITY_TLS_GROUP_ALG, &name),
                    Param::uint(abi::OSSL_CAPABILITY_TLS_GROUP_ID, &code_point),
                    Param::uint(abi::OSSL_CAPABILITY_TLS_GROUP_SECURITY_BITS, &security_bits),
                    Param::uint(abi::OSSL_CAPABILITY_TLS_GROUP_IS_KEM, &1),
                    Param::int(abi::OSSL_CAPABILITY_TLS_GROUP_MIN_TLS, &TLS_1_3),
                    Param::int(abi::OSSL_CAPABILITY_TLS_GROUP_MAX_TLS, &NO_LIMIT),
                    Param::int(abi::OSSL_CAPABILITY_TLS_GROUP_MIN_DTLS, &NEVER),
                    Param::int(abi::OSSL_CAPABILITY_TLS_GROUP_MAX_DTLS, &NEVER),
                    Param::END,
                ];
                // SAFETY: OpenSSL passed the callback with its argument.
                unsafe { params::pass(&description, callback, argument) }
            })
    };
    abi::catch(describe_all).is_some().into()
}
