//! The text of a settings file, changed so that its comments and layout stay.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use qkdkem_supply::settings::DEFAULT_KME;
use toml_edit::visit_mut::{self, VisitMut};
use toml_edit::{ArrayOfTables, DocumentMut, Item, Table, Value};

pub(crate) struct Draft {
    document: DocumentMut,
    path: PathBuf,
}

impl Draft {
    /// `text` is that of the file at `path`, which is absolute.
    pub(crate) fn new(text: &str, path: &Path) -> anyhow::Result<Self> {
        let document = text.parse();
        Ok(Self {
            document: document.with_context(|| format!("cannot change {}", path.display()))?,
            path: path.into(),
        })
    }

    /// The directory that its paths are relative to.
    pub(crate) fn dir(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// The section `[name]`, which is added if it is missing.
    pub(crate) fn section(&mut self, name: &str) -> &mut Table {
        let table = match self.take(name).into_table() {
            Ok(table) => table,
            Err(_) => Table::new(),
        };
        self.document[name] = Item::Table(table);
        self.document[name].as_table_mut().expect("it was just set")
    }

    pub(crate) fn add_kme(&mut self, label: &str, table: Table) -> anyhow::Result<()> {
        if label == DEFAULT_KME {
            let is_new = self.document.insert("kme", table.into()).is_none();
            ensure!(
                is_new,
                "`[kme]` is there already; choose another --kme-section"
            );
            return Ok(());
        }
        let kmes = self.section("kmes");
        kmes.set_implicit(kmes.is_implicit() || kmes.position().is_none());
        ensure!(
            kmes.insert(label, table.into()).is_none(),
            "`[kmes.{label}]` is there already; choose another --kme-section, or give `qkdkem peer \
             add` only that flag"
        );
        Ok(())
    }

    /// Whether the KME with this label has each setting of `table`.
    pub(crate) fn kme_has(&self, label: &str, table: &Table) -> bool {
        let section = match label {
            DEFAULT_KME => self.document.get("kme"),
            _ => self.document.get("kmes").and_then(|it| it.get(label)),
        };
        let plain = |item: &Item| item.to_string().trim().parse::<toml::Value>().ok();
        // A file may leave out `api`, which the address implies.
        let mut wanted = table.iter().filter(|(key, _)| *key != "api");
        wanted.all(|(key, it)| section.and_then(|it| it.get(key)).and_then(plain) == plain(it))
    }

    /// The `[[peer]]` sections, in their order. A file may also have one `[peer]`, or an inline list.
    pub(crate) fn peers(&mut self) -> &mut ArrayOfTables {
        let peers = match self.take("peer").into_array_of_tables() {
            Ok(peers) => peers,
            Err(other) => other.into_table().into_iter().collect(),
        };
        self.document["peer"] = Item::ArrayOfTables(peers);
        let peers = self.document["peer"].as_array_of_tables_mut();
        peers.expect("it was just set")
    }

    pub(crate) fn add_peer(&mut self, sae_id: &str) -> &mut Table {
        let peers = self.peers();
        peers.push(Table::from_iter([("sae_id", sae_id)]));
        peers.iter_mut().last().expect("one was just added")
    }

    /// Removes a peer with the comment that touches its heading. Earlier comments are not about it.
    pub(crate) fn remove_peer(&mut self, position: usize) {
        let peer = self.peers().remove(position);
        let above = prefix(&peer).replace("\r\n", "\n");
        let Some((kept, _)) = above.rsplit_once("\n\n") else {
            return;
        };
        // A comment can only be kept as the start of what follows it.
        let mut next = Next {
            after: peer.position(),
            found: None,
            comment: None,
        };
        next.visit_document_mut(&mut self.document);
        if next.found.is_some() {
            next.comment = Some(kept.into());
            next.visit_document_mut(&mut self.document);
        } else {
            let end = self.document.trailing().as_str().unwrap_or_default();
            self.document.set_trailing(format!("{kept}\n{end}"));
        }
    }

    /// Takes an item out, to be put back as a section. The spaces around an inline one's key would
    /// end up inside the brackets.
    fn take(&mut self, name: &str) -> Item {
        if self.document.get(name).is_some_and(Item::is_value)
            && let Some(mut key) = self.document.key_mut(name)
        {
            key.leaf_decor_mut().clear();
        }
        std::mem::take(&mut self.document[name])
    }
}

impl fmt::Display for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.document.fmt(f)
    }
}

/// Sets `key` if there is a value. A comment at the end of its line stays.
pub(crate) fn set(table: &mut Table, key: &str, value: Option<impl Into<Value>>) {
    if let Some(mut value) = value.map(Into::into) {
        if let Some(old) = table.get(key).and_then(Item::as_value) {
            *value.decor_mut() = old.decor().clone();
        }
        table[key] = value.into();
    }
}

fn prefix(table: &Table) -> &str {
    let prefix = table.decor().prefix();
    prefix.and_then(|it| it.as_str()).unwrap_or_default()
}

/// On a first visit it finds the section that follows a position. On a second it puts `comment` there.
struct Next {
    after: Option<isize>,
    found: Option<isize>,
    comment: Option<String>,
}

impl VisitMut for Next {
    fn visit_table_mut(&mut self, table: &mut Table) {
        let position = table.position();
        if position > self.after && self.found.is_none_or(|it| position <= Some(it)) {
            self.found = position;
            if let Some(comment) = self.comment.take() {
                let prefix = format!("{comment}\n{}", prefix(table));
                table.decor_mut().set_prefix(prefix);
            }
        }
        visit_mut::visit_table_mut(self, table);
    }
}
