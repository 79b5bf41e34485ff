//! Accepts each number once, although numbers may come somewhat out of order.

/// How far behind the highest number another may be.
const WIDTH: u64 = 4096;

#[derive(Default)]
pub(super) struct Window {
    highest: u64,
    /// A bit for each number, in a ring. It is empty until the first number comes.
    seen: Vec<u64>,
}

impl Window {
    /// Notes a number, and says whether it is new for certain.
    pub(super) fn insert(&mut self, number: u64) -> bool {
        if self.highest.saturating_sub(number) >= WIDTH {
            return false;
        }
        self.seen.resize(WIDTH as usize / 64, 0);
        let place = |number: u64| ((number % WIDTH / 64) as usize, 1 << (number % 64));
        for passed in (self.highest..number).rev().take(WIDTH as usize) {
            let (word, bit) = place(passed + 1);
            self.seen[word] &= !bit;
        }
        self.highest = self.highest.max(number);
        let (word, bit) = place(number);
        let is_new = self.seen[word] & bit == 0;
        self.seen[word] |= bit;
        is_new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accepts_each_number_once_and_none_that_is_too_old() {
        let mut window = Window::default();
        let mut accept = |number| u8::from(window.insert(number));
        assert_eq!([2, 1, 2, 1].map(&mut accept), [1, 1, 0, 0]);
        assert_eq!(
            [4097, 2, 1, 4098, 3, 3].map(&mut accept),
            [1, 0, 0, 1, 1, 0]
        );
        assert_eq!([u64::MAX, u64::MAX - 1, 5000].map(accept), [1, 1, 0]);
    }
}
