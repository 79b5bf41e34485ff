//! A site's card: its name and its public admission keys, as text for e-mail.
//!
//! Each field ends with a semicolon, and no field has white space or `>` of its own. So a card reads
//! the same after it has been wrapped, indented or quoted. Its last field shows any other change.

use std::fmt;
use std::io::Read;
use std::str::FromStr;

use aws_lc_rs::digest::{SHA256, digest};
use encoding_rs::UTF_8;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use qkdkem_hybrid::trailer::MAX_ID_LEN;

use super::key::PublicKey;

const START: &str = "qkdkem card 1;";
const MAX_LEN: usize = 1 << 20;
/// One that signs, and one that is to follow it.
const MAX_KEYS: usize = 2;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// What another site needs to know of this one. It can say nothing else.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    /// The site's name.
    pub sae_id: String,
    /// The keys that may sign its hellos.
    pub keys: Vec<PublicKey>,
}

impl Card {
    /// Finds the card in up to 1 MiB of text. An error continues the sentence "this file ...".
    pub fn read(source: impl Read) -> Result<Self, String> {
        let mut bytes = Vec::new();
        match source.take(MAX_LEN as u64 + 1).read_to_end(&mut bytes) {
            Ok(..=MAX_LEN) => Ok(UTF_8.decode(&bytes).0.parse()?),
            Ok(_) => Err("is larger than the limit of 1 MiB; save only the card".into()),
            Err(error) => Err(format!("cannot be read: {error}")),
        }
    }

    /// 128 bits that stand for the name and the keys, for people to compare.
    pub fn fingerprint(&self) -> String {
        let hash = digest(&SHA256, self.body().as_bytes());
        let groups = hash.as_ref()[..16].chunks(2);
        Vec::from_iter(groups.map(|it| format!("{:02x}{:02x}", it[0], it[1]))).join("-")
    }

    fn body(&self) -> String {
        let mut keys = Vec::from_iter(self.keys.iter().map(|key| format!("key: {key};\n")));
        keys.sort();
        let name = utf8_percent_encode(&self.sae_id, ESCAPED);
        format!("{START}\nsite: {name};\n{}", keys.concat())
    }

    /// Reads what follows [`START`], up to the fingerprint.
    fn from_fields(text: &str) -> Option<Self> {
        let mut fields = text.split(';');
        let name = percent_decode_str(fields.next()?.strip_prefix("site:")?);
        let mut card = Self {
            sae_id: name.decode_utf8().ok()?.into(),
            keys: Vec::new(),
        };
        let mut field = fields.next()?;
        while let Some(key) = field.strip_prefix("key:")
            && card.keys.len() < MAX_KEYS
        {
            card.keys.push(key.parse().ok()?);
            field = fields.next()?;
        }
        card.keys.sort();
        let name = &card.sae_id;
        let is_sae_id = (1..=MAX_ID_LEN).contains(&name.len())
            && name.trim() == name
            && !matches!(name.as_str(), "." | "..")
            && !name.contains(char::is_control);
        (is_sae_id && field.strip_prefix("fingerprint:")? == card.fingerprint()).then_some(card)
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}fingerprint: {};", self.body(), self.fingerprint())
    }
}

impl FromStr for Card {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let squeeze = |text: &str| text.replace(|c: char| !c.is_ascii_graphic() || c == '>', "");
        let (text, start) = (squeeze(text), squeeze(START));
        let mut cards = text.split(&start).skip(1).map(Self::from_fields);
        let first = cards.next().ok_or(
            "holds no card; save what `qkdkem peer card` prints at the other site, as plain text",
        )?;
        if cards.any(|other| other != first) {
            return Err("holds several cards that differ; keep only the one to add");
        }
        first.ok_or("holds a card that is cut short or changed; ask for it again")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card(sae_id: &str, keys: u8) -> Card {
        Card {
            sae_id: sae_id.into(),
            keys: (0..keys).map(|byte| PublicKey([byte; 32])).collect(),
        }
    }

    #[test]
    fn a_card_reads_the_same_after_e_mail() {
        let card = card("sae/1; >é\"", 2);
        let text = card.to_string();
        let chars = Vec::from_iter(text.chars());
        let wrapped = Vec::from_iter(chars.chunks(7).map(String::from_iter)).join("\n> ");
        for copy in [
            format!("Hello;\n\n```\n{text}```\n-- \nBob"),
            format!("{text}\nBob wrote:\n> > {}", text.replace('\n', "\r\n> > ")),
            text.replace('\n', " ").replace(' ', "\u{a0}\u{200b}"),
            wrapped,
        ] {
            assert_eq!(copy.parse(), Ok(card.clone()), "{copy}");
        }
    }

    #[test]
    fn a_card_that_is_changed_or_says_more_is_refused() {
        let text = card("bob", 1).to_string();
        for (copy, cause) in [
            (text.replace("bob", "eve"), "changed"),
            (text.replace("AAAA", "AAAB"), "changed"),
            (text.replace("key:", "url: https://kme;\nkey:"), "changed"),
            (text[..text.len() - 3].into(), "cut short"),
            (card("bob", 3).to_string(), "changed"),
            (card("bob\n[kme]", 1).to_string(), "changed"),
            (card("bob ", 1).to_string(), "changed"),
            (card("..", 1).to_string(), "changed"),
            (card(&"b".repeat(256), 1).to_string(), "changed"),
            (format!("{text}{}", card("eve", 1)), "several cards"),
            (String::new(), "no card"),
        ] {
            assert!(copy.parse::<Card>().unwrap_err().contains(cause), "{copy}");
        }
    }
}
