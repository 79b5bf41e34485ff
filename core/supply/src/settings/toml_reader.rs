//! Reads TOML into tables of known keys. serde would say what is wrong only as a sentence, and a
//! helpful message needs the particulars.

use std::ops::Range;

use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

pub(super) type Value<'a> = Spanned<DeValue<'a>>;

/// What is wrong with a file. Its span says where.
pub(super) enum Mistake {
    Syntax(toml::de::Error),
    UnknownKey(String, &'static [&'static str]),
    MissingKey(&'static str),
    /// The value is not of the kind that is expected, as the sentence says.
    NotA(Kind, String),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Text,
    Number,
    Boolean,
    Table,
}

pub(super) type Read<T> = Result<T, Spanned<Mistake>>;

pub(super) fn read<T: FromToml>(text: &str) -> Read<T> {
    let at = |error: toml::de::Error| {
        Spanned::new(error.span().unwrap_or_default(), Mistake::Syntax(error))
    };
    let table = DeTable::parse(text).map_err(at)?;
    T::read(&Spanned::new(
        table.span(),
        DeValue::Table(table.into_inner()),
    ))
}

pub(super) trait FromToml: Sized {
    fn read(value: &Value<'_>) -> Read<Self>;

    /// What it is if its key is left out, unless that is a mistake.
    fn absent() -> Option<Self> {
        None
    }
}

macro_rules! plain_values {
    ($($type:ty: $kind:ident),*) => {$(
        impl FromToml for $type {
            fn read(value: &Value<'_>) -> Read<Self> {
                Self::deserialize(ValueDeserializer::from(value.clone())).map_err(|error| {
                    Spanned::new(value.span(), Mistake::NotA(Kind::$kind, error.message().into()))
                })
            }
        }
    )*};
}
plain_values!(String: Text, bool: Boolean, f64: Number, u32: Number, usize: Number);

impl<T: FromToml> FromToml for Option<T> {
    fn read(value: &Value<'_>) -> Read<Self> {
        T::read(value).map(Some)
    }

    fn absent() -> Option<Self> {
        Some(None)
    }
}

impl<T: FromToml> FromToml for Spanned<T> {
    fn read(value: &Value<'_>) -> Read<Self> {
        Ok(Self::new(value.span(), T::read(value)?))
    }
}

/// A list, or its only entry without the brackets.
pub(super) struct OneOrMany<T>(pub(super) Vec<T>);

impl<T: FromToml> FromToml for OneOrMany<T> {
    fn read(value: &Value<'_>) -> Read<Self> {
        match value.get_ref() {
            DeValue::Array(items) => items.iter().map(T::read).collect::<Read<_>>().map(Self),
            _ => Ok(Self(vec![T::read(value)?])),
        }
    }
}

/// A table whose keys the user chooses, in the order of the file.
pub(super) struct Named<T>(pub(super) Vec<(Spanned<String>, T)>);

impl<T: FromToml> FromToml for Named<T> {
    fn read(value: &Value<'_>) -> Read<Self> {
        let mut entries = Vec::new();
        for (name, value) in table(value)? {
            entries.push((Spanned::new(name.span(), name.to_string()), T::read(value)?));
        }
        entries.sort_by_key(|(name, _)| name.span().start);
        Ok(Self(entries))
    }
}

fn table<'v, 'a>(value: &'v Value<'a>) -> Read<&'v DeTable<'a>> {
    value.get_ref().as_table().ok_or_else(|| {
        let sentence = format!(
            "a section belongs here, and this is a {}",
            value.get_ref().type_str()
        );
        Spanned::new(value.span(), Mistake::NotA(Kind::Table, sentence))
    })
}

/// A table that has no other keys than the known ones.
pub(super) struct Table<'v, 'a>(&'v DeTable<'a>, Range<usize>);

impl<'v, 'a> Table<'v, 'a> {
    pub(super) fn new(value: &'v Value<'a>, known: &'static [&'static str]) -> Read<Self> {
        let table = table(value)?;
        match table
            .keys()
            .find(|key| !known.contains(&key.get_ref().as_ref()))
        {
            Some(key) => Err(Spanned::new(
                key.span(),
                Mistake::UnknownKey(key.to_string(), known),
            )),
            None => Ok(Self(table, value.span())),
        }
    }

    pub(super) fn get<T: FromToml>(&self, key: &'static str) -> Read<T> {
        match self.0.get(key) {
            Some(value) => T::read(value),
            None => {
                T::absent().ok_or_else(|| Spanned::new(self.1.clone(), Mistake::MissingKey(key)))
            }
        }
    }
}

/// Declares a struct for each table, with a field for each key.
macro_rules! tables {
    ($($name:ident { $($key:ident: $type:ty,)* })*) => {
        use $crate::settings::toml_reader::{FromToml, Read, Table, Value};
        $(pub(super) struct $name {
            $(pub(super) $key: $type,)*
        }

        impl $name {
            pub(super) const KEYS: &[&str] = &[$(stringify!($key)),*];
        }

        impl FromToml for $name {
            fn read(value: &Value<'_>) -> Read<Self> {
                let table = Table::new(value, Self::KEYS)?;
                Ok(Self { $($key: table.get(stringify!($key))?,)* })
            }
        })*
    };
}
pub(super) use tables;
