//! `qkdkem groups`: the table of groups.

use qkdkem_hybrid::{GROUPS, Group, Layout, Side};

use crate::table;

#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) fn run(_: Args) -> anyhow::Result<()> {
    let heading = [
        "GROUP",
        "CODE POINT",
        "BUILT ON",
        "CLIENT SHARE",
        "SERVER SHARE",
        "SECRET",
        "STATUS",
    ];
    let rows = GROUPS.iter().map(|group| {
        let mut row = row(group);
        if !group.is_built_in() {
            row[6] += ", not built in";
        }
        row
    });
    let mut text = table::render([heading.map(String::from)].into_iter().chain(rows));
    text += "\nSizes are in bytes; + stands for the trailer. Each secret ends with a 32-byte QKD key.\n";
    if !GROUPS.iter().all(Group::is_built_in) {
        text += "For the groups not built in, run `make build FEATURES=research`, or cargo with `--features research`.\n";
    }
    print!("{text}");
    Ok(())
}

fn row(group: &Group) -> [String; 7] {
    let share = |side| match group.layout {
        Layout::Paper => group.max_share_len(side).to_string(),
        Layout::Trailer => format!("{}+", group.base_len(side)),
    };
    [
        group.name.into(),
        format!("{:#06x}", group.code_point),
        group.part_names().collect::<Vec<_>>().join(", "),
        share(Side::Client),
        share(Side::Server),
        group.secret_len().to_string(),
        group.status.to_string(),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_docs_have_the_same_table() {
        let documented: Vec<_> = include_str!("../../docs/protocol.md")
            .lines()
            .filter(|line| line.starts_with("| qkd_"))
            .collect();
        let actual: Vec<_> = GROUPS
            .iter()
            .map(|group| format!("| {} |", row(group).join(" | ")))
            .collect();
        assert_eq!(documented, actual);
    }
}
