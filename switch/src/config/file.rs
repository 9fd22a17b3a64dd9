//! Reading the TOML file, with errors that point at the line and suggest the fix.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use clap::Args;
use serde::Deserialize;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, Deserializer, IntoDeserializer, SeqAccess, Visitor};
use toml::de::DeTable;

use super::values::{BadValue, suggest};
use super::{Error, LinkConflict, Options};

const MAX_LEN: u64 = 1 << 20;

pub(super) struct Source {
    path: PathBuf,
    text: String,
}

impl Source {
    pub(super) fn read(path: &Path) -> Result<Self, Error> {
        let path = path.to_owned();
        match read_text(&path) {
            Ok(text) => Ok(Self { path, text }),
            Err(cause) => Err(Error::Read { path, cause }),
        }
    }

    pub(super) fn options(&self) -> Result<Options, Error> {
        let start = |error: &toml::de::Error| error.span().map_or(0, |span| span.start);
        let table = DeTable::parse(&self.text).map_err(|error| {
            let line = self.text.lines().nth(self.line_at(start(&error)) - 1);
            let message = explain_syntax(error.message(), line.unwrap_or_default());
            self.error_at(start(&error), message)
        })?;
        Options::deserialize(toml::Deserializer::from(table))
            .map_err(|error| self.error_at(start(&error), reword(error.message())))
    }

    /// Points at the line of `key`, if the file has that key.
    pub(super) fn blame(&self, key: &str, conflict: impl Into<Error> + fmt::Display) -> Error {
        let (table, _) = DeTable::parse_recoverable(&self.text);
        let mut keys = table.get_ref().keys();
        match keys.find(|found| found.get_ref().replace('_', "-") == key) {
            Some(found) => self.error_at(found.span().start, conflict.to_string()),
            None => conflict.into(),
        }
    }

    /// Points at the key that `conflict` is about in the `[[link]]` at `position`, or at its head.
    pub(super) fn blame_link(&self, position: usize, conflict: LinkConflict) -> Error {
        let (table, _) = DeTable::parse_recoverable(&self.text);
        let links = table.get_ref().get("link");
        let Some(link) = links.and_then(|links| links.get_ref().get(position)) else {
            return conflict.into();
        };
        let culprit = link.get_ref().get(conflict.key()).unwrap_or(link);
        self.error_at(culprit.span().start, conflict.to_string())
    }

    fn error_at(&self, offset: usize, message: String) -> Error {
        Error::File {
            path: self.path.clone(),
            line: self.line_at(offset),
            message,
        }
    }

    fn line_at(&self, offset: usize) -> usize {
        let before = self.text.bytes().take(offset);
        1 + before.filter(|&byte| byte == b'\n').count()
    }
}

fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    if File::open(path)?
        .take(MAX_LEN + 1)
        .read_to_end(&mut bytes)? as u64
        > MAX_LEN
    {
        return Err(io::Error::other("it is longer than 1 MiB"));
    }
    let text = String::from_utf8(bytes);
    let text = text.map_err(|_| io::Error::other("it is not UTF-8 text; save it as such"))?;
    Ok(tidy(&text))
}

/// Takes out what TOML has no meaning for, and keeps the lines' numbers: a carriage return that ends
/// a line alone, and the fences of a block that was copied from a manual.
fn tidy(text: &str) -> String {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let lines = text.split(['\r', '\n']);
    let lines = lines.map(|line| {
        if line.trim_start().starts_with("```") {
            ""
        } else {
            line
        }
    });
    Vec::from_iter(lines).join("\n")
}

/// Names the usual causes behind the parser's complaints about `line`.
fn explain_syntax(message: &str, line: &str) -> String {
    let is_typographic = |c: &char| !c.is_ascii() && (c.is_whitespace() || "‘’“”„".contains(*c));
    let is_unquoted = [
        "invalid boolean",
        "invalid datetime",
        "invalid float",
        "string values must be quoted",
    ]
    .iter()
    .any(|start| message.starts_with(start));
    match line.chars().find(is_typographic) {
        Some(c) => format!(
            "U+{:04X} is no plain space or quote; type it again",
            c as u32
        ),
        None if is_unquoted => {
            "a value needs quotes, unless it is a number, or true or false in lower case".into()
        }
        None if message == "duplicate key" => {
            "this key was given before; several values make a list: [\"a\", \"b\"]".into()
        }
        None => message.into(),
    }
}

/// Puts serde's messages in the terms of this file.
fn reword(message: &str) -> String {
    if let Some(rest) = message.strip_prefix("unknown field `")
        && let Some((key, expected)) = rest.rsplit_once("`, expected")
    {
        let quoted = expected.split('`').skip(1).step_by(2);
        let keys: Vec<&str> = quoted.filter(|key| !key.contains('_')).collect();
        let flags = Options::augment_args(clap::Command::new("run"));
        let mut flags = flags.get_arguments().filter_map(clap::Arg::get_long);
        if key != "config" && flags.any(|flag| flag == key.replace('_', "-")) {
            return format!("`{key}` belongs to no table; move it above the first [[...]]");
        }
        if ["on", "vlan"].contains(&key) {
            return format!("`{key}` belongs in a [[link]] table; a VLAN is a link of its own");
        }
        return format!("unknown key {key:?}; {}", suggest(key, &keys));
    }
    match message {
        "invalid type: map, expected a sequence" => {
            "this table can be repeated, so its name takes double brackets: [[...]]".into()
        }
        _ if message.ends_with("expected a boolean") => {
            "expected true or false, without quotes".into()
        }
        _ => message.replace("missing field", "missing key"),
    }
}

/// Reads a string or an integer as the flag of the same name would be read.
pub(super) struct Scalar<T>(pub(super) PhantomData<T>);

impl<T: FromStr<Err = BadValue>> Visitor<'_> for Scalar<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string or a whole number")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

macro_rules! deserialize_from_str {
    ($($type:ty),*) => {$(
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                input.deserialize_any(super::file::Scalar(std::marker::PhantomData))
            }
        }
    )*};
}
pub(super) use deserialize_from_str;

/// Reads a list, whose brackets may be left out around a single value.
pub(super) fn one_or_many<'de, D, T>(input: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    struct List<T>(PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a value or a list of values")
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
            if text.contains(',') {
                return Err(E::custom("several values make a list: [\"a\", \"b\"]"));
            }
            Ok(vec![T::deserialize(text.into_deserializer())?])
        }

        fn visit_i64<E: de::Error>(self, number: i64) -> Result<Vec<T>, E> {
            self.visit_str(&number.to_string())
        }

        fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
            Vec::deserialize(SeqAccessDeserializer::new(items))
        }
    }

    input.deserialize_any(List(PhantomData))
}
