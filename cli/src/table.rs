//! Plain-text tables and counts.

use comfy_table::{Table, presets};

/// Lines of left-aligned columns.
pub(crate) fn render<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).add_rows(rows);
    table.column_iter_mut().for_each(|column| {
        column.set_padding((0, 2));
    });
    table.trim_fmt() + "\n"
}

/// A column's heading, and what it shows of each item.
type Column<'a, T> = (&'a str, &'a dyn Fn(&T) -> String);

/// A line of headings, and a line for each item.
pub(crate) fn of<T, const N: usize>(
    items: impl IntoIterator<Item = T>,
    columns: [Column<'_, T>; N],
) -> String {
    let headings = columns.map(|(heading, _)| heading.to_owned());
    let row = |item| columns.map(|(_, cell)| cell(&item));
    render([headings].into_iter().chain(items.into_iter().map(row)))
}

/// Others' text, escaped so that it cannot steer the terminal or forge a line.
pub(crate) fn printable(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    text.chars().map(escape).collect()
}

pub(crate) fn counted(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
