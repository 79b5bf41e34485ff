//! Takes whatever could be a key out of a KME's text.
//!
//! A key has too many spellings to list, so this knows what a message looks like instead: words,
//! small numbers, dates and IDs. All else is noise, and a stretch with enough noise is removed.

use std::ops::Range;

/// A stretch with this much noise is removed. A letter or digit of base64 or hex has [`NOISE`].
const MAX_NOISE: usize = 12 * NOISE;
const NOISE: usize = 2;
/// Digits alone have less, so that an address or a count stays.
const DIGIT_NOISE: usize = 1;
const MAX_WORD_LEN: usize = 20;
const MAX_NAME_LEN: usize = 40;

/// A UUID, and a date with a time. `x` is a hex digit, and `T` may be a space.
const SHAPES: [&str; 2] = [
    "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx",
    "xxxx-xx-xxTxx:xx:xx",
];
/// Parts of names like `KeyIDNotFound` that are too short for words, or not spelled like them.
const SHORT_WORDS: &[&str] = &[
    "ID", "Id", "IO", "No", "Of", "By", "To", "SAE", "KME", "QKD", "SQL", "SSL", "TLS", "HTTP",
    "Http", "JSON", "UUID",
];

/// Characters with nothing between them that would end a key in any encoding.
struct Run {
    at: Range<usize>,
    /// `None` if it has one of the [`SHAPES`], and so always stays.
    noise: Option<usize>,
}

/// `asked` is what we have sent the KME. Names and IDs from there are no keys, however they look.
pub(crate) fn redact(text: &str, asked: &str) -> String {
    let runs = runs(text, asked);
    let (mut redacted, mut copied, mut next) = (String::new(), 0, 0);
    while let Some(stretch) = noisy_stretch(&runs[next..]) {
        let stretch = widen(text, &runs[next..], stretch);
        redacted += &text[copied..runs[next + stretch.start].at.start];
        redacted += "[redacted]";
        next += stretch.end;
        copied = runs[next - 1].at.end;
    }
    redacted + &text[copied..]
}

/// The first runs in a row that have too much noise. A word ends a row, unless it is very short or
/// as long as the run before it, as the pieces of a folded key are.
fn noisy_stretch(runs: &[Run]) -> Option<Range<usize>> {
    let (mut start, mut sum) = (0, 0);
    for (index, run) in runs.iter().enumerate() {
        match run.noise {
            Some(noise @ 1..) => sum += noise,
            Some(0) if sum > 0 && [1, 2, runs[index - 1].at.len()].contains(&run.at.len()) => {}
            _ => (start, sum) = (index + 1, 0),
        }
        if sum >= MAX_NOISE {
            return Some(start..index + 1);
        }
    }
    None
}

/// Takes in the neighbours that may be more of the same key, and only look like words by chance.
fn widen(text: &str, runs: &[Run], Range { mut start, mut end }: Range<usize>) -> Range<usize> {
    let widths = runs[start..end].iter().map(|run| run.at.len());
    let width = widths.max().filter(|&width| width >= 4);
    let is_full = |run: &Run| Some(run.at.len()) == width;
    // Python shows printable bytes as they are, spaces too.
    let is_escaped = text[runs[start].at.start..runs[end - 1].at.end].contains("\\x");
    let belongs = |run: &Run, [left, right]: [&Run; 2]| {
        let between = &text[left.at.end..right.at.start];
        let is_apart = between.contains(' ') && !between.contains('\n');
        let is_apart = is_apart && !(is_escaped && run.at.len() <= 4);
        run.noise
            .is_some_and(|noise| noise > 0 || !is_apart || is_full(run))
    };
    while start > 0 && belongs(&runs[start - 1], [&runs[start - 1], &runs[start]]) {
        start -= 1;
    }
    while let Some(run) = runs.get(end) {
        // The last piece of a key that is folded with spaces is shorter than the others.
        let is_last_piece = end - start > 1 && is_full(&runs[end - 1]) && run.noise.is_some();
        if !is_last_piece && !belongs(run, [&runs[end - 1], run]) {
            break;
        }
        end += 1;
    }
    start..end
}

fn runs(text: &str, asked: &str) -> Vec<Run> {
    let mut runs = Vec::<Run>::new();
    for (at, c) in text.char_indices() {
        let end = at + c.len_utf8();
        if runs.last().is_some_and(|run| run.at.end > at) {
            continue;
        }
        let shape = SHAPES.iter().find(|shape| has_shape(text, at, shape));
        match (shape, runs.last_mut()) {
            (Some(shape), _) => runs.push(Run {
                at: at..at + shape.len(),
                noise: None,
            }),
            _ if !(c.is_alphanumeric() || is_binary(c) || "+/=-_%\\&#;".contains(c)) => {}
            (_, Some(run)) if run.at.end == at && run.noise.is_some() => run.at.end = end,
            _ => runs.push(Run {
                at: at..end,
                noise: Some(0),
            }),
        }
    }
    for run in &mut runs {
        run.noise = run.noise.map(|_| noise(&text[run.at.clone()], asked));
    }
    runs
}

fn has_shape(text: &str, at: usize, shape: &str) -> bool {
    let fits = |(found, wanted): (&u8, u8)| match wanted {
        b'x' => found.is_ascii_hexdigit(),
        b'T' => b"T ".contains(found),
        _ => *found == wanted,
    };
    let found = text.as_bytes().get(at..at + shape.len());
    found.is_some_and(|found| found.iter().zip(shape.bytes()).all(fits))
}

/// What raw bytes become in text.
fn is_binary(c: char) -> bool {
    c == char::REPLACEMENT_CHARACTER || c.is_control() && !c.is_ascii_whitespace()
}

fn noise(run: &str, asked: &str) -> usize {
    let of_part = |part: &str| match part.len() {
        len if len >= 6 && asked.contains(part) => 0,
        len if part.bytes().all(|it| it.is_ascii_digit()) => len * DIGIT_NOISE,
        _ if is_name(part) => 0,
        len => len * NOISE,
    };
    let parts = run.split(|c: char| !c.is_ascii_alphanumeric());
    let signs = run.chars().filter(|&c| is_binary(c) || "+%\\".contains(c));
    let padding = usize::from(run.len() > 1 && run.ends_with('='));
    match parts.map(of_part).sum::<usize>() + (signs.count() + padding) * NOISE {
        // A path or a query has a few numbers among its words.
        noise if noise < MAX_NOISE.min(run.len() / 2) => 0,
        noise => noise,
    }
}

/// Whether letters and digits are one word, or several joined as in `Base64FormatError`.
fn is_name(part: &str) -> bool {
    let bytes = part.as_bytes();
    if bytes.iter().all(u8::is_ascii_hexdigit) {
        return false;
    }
    if bytes[1..].iter().all(u8::is_ascii_lowercase) && bytes[0].is_ascii_alphabetic()
        || bytes.iter().all(u8::is_ascii_uppercase)
    {
        return bytes.len() <= 5 || bytes.len() <= MAX_WORD_LEN && can_be_spoken(part);
    }
    let starts_word = |&at: &usize| match (bytes[at - 1], bytes[at]) {
        (b'A'..=b'Z', b'A'..=b'Z') => bytes.get(at + 1).is_some_and(u8::is_ascii_lowercase),
        (before, this) => {
            this.is_ascii_uppercase() || before.is_ascii_digit() != this.is_ascii_digit()
        }
    };
    let mut start = 0;
    let mut ends = (1..bytes.len()).filter(starts_word).chain([bytes.len()]);
    bytes.len() <= MAX_NAME_LEN
        && ends.all(|end| is_word(&part[std::mem::replace(&mut start, end)..end]))
}

fn is_word(word: &str) -> bool {
    match word.as_bytes() {
        [b'0'..=b'9', ..] => word.len() <= 4,
        [_, b'a'..=b'z', _, ..] if can_be_spoken(word) => true,
        _ => SHORT_WORDS.contains(&word),
    }
}

fn can_be_spoken(word: &str) -> bool {
    let is_vowel = |c: char| "aeiouy".contains(c.to_ascii_lowercase());
    word.contains(is_vowel) && word.split(is_vowel).all(|consonants| consonants.len() <= 4)
}
