//! The key exchange methods, and how their payloads differ from a group's shares.

use std::ffi::CStr;

use qkdkem_hybrid::{Group, KEY_ONLY, PAPER_ID_LEN};

/// Each keyword for proposals, with its ID in IKEv2's private range.
///
/// The triple hybrids keep their TLS code points. The other IDs, and the keywords that are not
/// groups' names, are those of the paper's authors.
pub(crate) const KEYWORDS: &[(&CStr, u16)] = &[
    (c"qkd_x25519mlkem768", 65232),
    (c"qkd_p256mlkem768", 65233),
    (c"qkd_p384mlkem1024", 65234),
    (c"qkd_mlkem512", 65525),
    (c"qkd_mlkem768", 65524),
    (c"qkd_mlkem1024", 65523),
    (c"qkd_mlkem1", 65525),
    (c"qkd_mlkem3", 65524),
    (c"qkd_mlkem5", 65523),
    (c"qkd", 65535),
];

const NO_ID: &[u8] = &[0; PAPER_ID_LEN];

#[derive(Clone, Copy)]
pub(crate) struct Method(pub(crate) &'static Group);

impl Method {
    pub(crate) fn with_id(id: u16) -> Option<Self> {
        if id == KEY_ONLY.code_point {
            return Some(Self(&KEY_ONLY));
        }
        let (name, _) = KEYWORDS.iter().find(|(_, it)| *it == id)?;
        Group::named(name.to_str().ok()?).map(Self)
    }

    /// The payload for `share`, which answers `received`.
    ///
    /// The authors' `qkd` sends a key's ID once. Where a share has zeros or an echo, it sends nothing.
    pub(crate) fn payload<'a>(self, share: &'a [u8], received: &[u8]) -> &'a [u8] {
        match self.0 == &KEY_ONLY && (share == NO_ID || share == received) {
            true => &[],
            false => share,
        }
    }

    /// The share that the peer's `payload` stands for.
    pub(crate) fn share(self, payload: &[u8]) -> &[u8] {
        match self.0 == &KEY_ONLY && payload.is_empty() {
            true => NO_ID,
            false => payload,
        }
    }
}

#[cfg(test)]
mod tests {
    use qkdkem_hybrid::Status;

    use super::*;

    #[test]
    fn every_group_that_init_accepts_is_a_keyword_for_itself() {
        for group in Group::built_in().filter(|it| it.status != Status::Research) {
            let is_its_name = |it: &&(&CStr, _)| it.0.to_str() == Ok(group.name);
            let (_, id) = KEYWORDS.iter().find(is_its_name).unwrap();
            assert_eq!(Method::with_id(*id).unwrap().0, group);
        }
    }

    #[test]
    fn the_authors_methods_have_their_ids() {
        let names = [65535, 65525, 65524, 65523].map(|id| Method::with_id(id).unwrap().0.name);
        assert_eq!(
            names,
            ["qkd", "qkd_mlkem512", "qkd_mlkem768", "qkd_mlkem1024"]
        );
    }

    #[test]
    fn qkd_names_its_key_once() {
        let (qkd, id) = (Method(&KEY_ONLY), [7; PAPER_ID_LEN]);
        assert!(qkd.payload(NO_ID, &[]).is_empty());
        assert_eq!(qkd.payload(&id, &[]), id);
        assert!(qkd.payload(&id, &id).is_empty());
        assert_eq!(qkd.share(&[]), NO_ID);
        assert_eq!(qkd.share(&id), id);
    }
}
