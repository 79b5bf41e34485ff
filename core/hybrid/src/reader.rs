//! Reads a trailer's values from the front of some bytes.

pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl Reader<'_> {
    pub(crate) fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    pub(crate) fn number(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    /// From one to `max` items, up to the end.
    pub(crate) fn list<T>(self, max: usize, item: fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        self.any(max, item).filter(|items| !items.is_empty())
    }

    /// At most `max` items, up to the end.
    pub(crate) fn any<T>(mut self, max: usize, item: fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while items.len() < max && !self.0.is_empty() {
            items.push(item(&mut self)?);
        }
        self.0.is_empty().then_some(items)
    }
}
