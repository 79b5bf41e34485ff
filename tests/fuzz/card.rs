//! A card is refused, or gives a sound name and reads the same when it is printed again. The same
//! text also serves as a name, since chance would never find a card's fingerprint.

#![no_main]

use qkdkem_supply::admission::Card;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(card) = Card::read(bytes) {
        assert_eq!(card.to_string().parse(), Ok(card));
    }
    let named = Card {
        sae_id: String::from_utf8_lossy(bytes).into(),
        keys: Vec::new(),
    };
    if let Ok(card) = named.to_string().parse::<Card>() {
        assert_eq!(card, named);
        assert!(card.sae_id.len() <= 255 && !card.sae_id.contains(char::is_control));
    }
});
