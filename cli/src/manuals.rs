//! Man pages and shell completions, made from the command's own definition and from the manual.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{fs, mem};

use anyhow::Context;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Inline, Roff, bold, italic, roman};
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

const SETTINGS: &str = include_str!("../../docs/settings.md");
/// What a command's definition cannot say, under a heading with the name of its page.
const SECTIONS: &str = concat!("\n", include_str!("../../packaging/man-sections.md"));
const SOURCE: &str = concat!("qkdkem ", env!("CARGO_PKG_VERSION"));
/// The pages have no date. An empty string would be dropped, and the next field taken for it.
const DATE: &str = " ";
/// A path or a key that is split over two lines cannot be copied or searched for.
const NO_HYPHENS: &str = ".nr HY 0\n";

/// Print the completion script for a shell.
#[derive(clap::Args)]
pub(crate) struct Completions {
    /// The shell that will read it
    shell: Shell,
}

/// Write a man page for each command, and one for the settings.
#[derive(clap::Args)]
pub(crate) struct ManPages {
    /// An existing directory
    dir: PathBuf,
}

pub(crate) fn completions(
    args: Completions,
    mut command: clap::Command,
) -> anyhow::Result<ExitCode> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "qkdkem", &mut script);
    print!("{}", String::from_utf8(script)?);
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn man_pages(args: ManPages, command: clap::Command) -> anyhow::Result<ExitCode> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    write_command_pages(&command, &args.dir)
        .and_then(|()| fs::write(args.dir.join("qkdkem.toml.5"), settings_page()))
        .with_context(|| format!("cannot write to {}", args.dir.display()))?;
    Ok(ExitCode::SUCCESS)
}

fn write_command_pages(command: &clap::Command, dir: &Path) -> io::Result<()> {
    let name = command.get_display_name().unwrap_or(command.get_name());
    let sections = SECTIONS
        .split("\n# ")
        .find_map(|part| part.strip_prefix(name)?.strip_prefix('\n'));
    // The sections say in full what the note after `--help` says in brief.
    let command = match sections {
        Some(_) => &command.clone().after_help(None),
        None => command,
    };
    let man = Man::new(command.clone()).date(DATE).source(SOURCE);
    let mut page = Vec::from(NO_HYPHENS);
    man.render(&mut page)?;
    to_roff(sections.unwrap_or_default()).to_writer(&mut page)?;
    fs::write(dir.join(man.get_filename()), page)?;
    command
        .get_subcommands()
        .filter(|it| !it.is_hide_set())
        .try_for_each(|it| write_command_pages(it, dir))
}

fn settings_page() -> String {
    let body = SETTINGS.split_once('\n').unwrap_or_default().1;
    let mut page = Roff::new();
    page.control("TH", ["qkdkem.toml", "5", DATE, SOURCE]);
    page.extend([to_roff(&format!(
        "## Name\nqkdkem.toml - the settings of the qkdkem provider, agent and command\n\
         ## Description\n{body}\n\
         ## See also\n`qkdkem`(1), `qkdkem-init`(1), `qkdkem-doctor`(1), `qkdkem-agent`(1)\n\n\
         The pages named in brackets are in `share/doc/qkdkem/docs`."
    ))]);
    NO_HYPHENS.to_owned() + &page.render()
}

/// A table becomes a list, since its long cells would not fit a terminal. A row's first cell is the
/// term, its last is the text, and any between follow the term with their column's name.
fn to_roff(markdown: &str) -> Roff {
    let mut roff = Roff::new();
    let mut text: Vec<Inline> = Vec::new();
    let mut font: fn(String) -> Inline = roman;
    let (mut columns, mut cells) = (Vec::new(), Vec::new());
    let mut link = String::new();
    let mut number = None;
    for event in Parser::new_ext(markdown, Options::ENABLE_TABLES) {
        match event {
            Event::Text(it) => text.push(font(it.to_string())),
            Event::Code(it) => text.push(bold(&*it)),
            Event::SoftBreak => text.push(roman(" ")),
            Event::Start(Tag::Emphasis | Tag::Strong) => font = italic,
            Event::End(TagEnd::Emphasis | TagEnd::Strong) => font = roman,
            Event::Start(Tag::Link { dest_url, .. }) => link = dest_url.to_string(),
            Event::End(TagEnd::Link) => {
                let page = link.split('#').next().filter(|it| !it.is_empty());
                text.extend(page.map(|it| roman(format!(" ({it})"))));
            }
            Event::End(TagEnd::Heading(_)) => {
                // The name of a TOML section keeps its case.
                let words = text.drain(..).map(|it| match it {
                    Inline::Roman(words) => roman(words.to_uppercase()),
                    code => code,
                });
                roff.control("SH", []).text(Vec::from_iter(words));
            }
            Event::End(TagEnd::Paragraph) => {
                roff.control("PP", []).text(mem::take(&mut text));
            }
            Event::End(TagEnd::CodeBlock) => {
                roff.control("IP", []).control("EX", []);
                roff.text(mem::take(&mut text)).control("EE", []);
            }
            Event::Start(Tag::List(first)) => number = first,
            Event::End(TagEnd::Item) => {
                let mark = number.map_or(r"\(bu".into(), |it| format!("{it}."));
                number = number.map(|it| it + 1);
                roff.control("IP", [&*mark, "4"]).text(mem::take(&mut text));
            }
            Event::End(TagEnd::TableCell) => cells.push(mem::take(&mut text)),
            Event::End(TagEnd::TableHead) => columns = mem::take(&mut cells),
            Event::End(TagEnd::TableRow) => {
                let meaning = cells.pop().unwrap_or_default();
                let mut row = columns.iter().zip(cells.drain(..));
                let mut term = row.next().map(|it| it.1).unwrap_or_default();
                for (column, cell) in row.filter(|it| !it.1.is_empty()) {
                    term.extend([&[roman("  (")], &column[..], &[roman(": ")]].concat());
                    term.extend(cell.into_iter().chain([roman(")")]));
                }
                roff.control("TP", []).text(term).text(meaning);
            }
            _ => {}
        }
    }
    roff
}
