//! The files in which bans outlive the daemon.
//!
//! The sandbox lets no thread open a file for writing, and the daemon's user may own no folder. So
//! two files are opened at start-up, and take turns. Each is lines of JSON: a header, all bans as
//! they were then, and one line for each change since. A line counts only if it is whole, and of
//! the files the later one whose first two lines count. So every change is atomic, and a single
//! ban costs one short write however many there are.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Bans, Change};

const VERSION: u32 = 1;
/// A file is written anew when it names twice as many networks as are banned, and this many more.
const SLACK: usize = 1000;

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    #[serde(default)]
    generation: u64,
}

pub(crate) struct Store {
    /// The one in use, and the other.
    files: [File; 2],
    generation: u64,
    /// How many networks the first names. None if it lacks a change, or ends in a broken line.
    named: Option<usize>,
}

/// What counts of one file.
struct History {
    generation: u64,
    changes: Vec<Change>,
    is_whole: bool,
}

impl Store {
    /// Opens or creates the files of the daemon whose first link is `interface`.
    pub(crate) fn open(folder: &Path, interface: &str) -> io::Result<(Self, Bans)> {
        fs::create_dir_all(folder)?;
        let [first, second] = paths(folder, interface).map(|path| open(&path));
        let ((first, ones), (second, others)) = (first?, second?);
        File::open(folder)?.sync_all()?;
        let generation = |history: &Option<History>| history.as_ref().map(|it| it.generation);
        let (files, history) = match generation(&ones) >= generation(&others) {
            true => ([first, second], ones),
            false => ([second, first], others),
        };
        let store = Self {
            files,
            generation: generation(&history).unwrap_or(0),
            named: (history.as_ref().filter(|it| it.is_whole))
                .map(|it| it.changes.iter().map(|it| it.networks().len()).sum()),
        };
        let changes = history.into_iter().flat_map(|it| it.changes);
        Ok((store, Bans::after(changes)))
    }

    /// Saves a `change` that has led to `bans`. If that fails, the next call makes up for it.
    pub(crate) fn save(&mut self, change: &Change, bans: &Bans) -> io::Result<()> {
        let named = (self.named.take()).map(|named| named + change.networks().len());
        if named.is_some_and(|named| named <= 2 * bans.len() + SLACK) {
            append(&self.files[0], change)?;
            self.named = named;
            return Ok(());
        }
        let header = Header {
            version: VERSION,
            generation: self.generation + 1,
        };
        self.files[1].set_len(0)?;
        append(&self.files[1], &header)?;
        append(&self.files[1], &bans.as_changes())?;
        self.files.reverse();
        self.generation = header.generation;
        self.named = Some(bans.len());
        self.files[1].set_len(0)
    }
}

fn paths(folder: &Path, interface: &str) -> [PathBuf; 2] {
    ["a", "b"].map(|which| folder.join(format!("{interface}.bans.{which}")))
}

fn open(path: &Path) -> io::Result<(File, Option<History>)> {
    let mut options = File::options();
    options.read(true).append(true).create(true);
    let mut file = (options.mode(0o600).custom_flags(libc::O_NOFOLLOW)).open(path)?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let history = read(&bytes)?;
    if !bytes.is_empty() && history.as_ref().is_none_or(|it| !it.is_whole) {
        log::warn!(
            "{} is cut short or damaged; only what comes before that counts",
            path.display()
        );
    }
    Ok((file, history))
}

fn read(bytes: &[u8]) -> io::Result<Option<History>> {
    fn parse<T: DeserializeOwned>(line: Option<&[u8]>) -> Option<T> {
        serde_json::from_slice(line?.strip_suffix(b"\n")?).ok()
    }
    let mut lines = bytes.split_inclusive(|&byte| byte == b'\n');
    let Some(header): Option<Header> = parse(lines.next()) else {
        return Ok(None);
    };
    if header.version != VERSION {
        return Err(io::Error::other(format!(
            "its bans are of version {}, which a later usnetd wrote",
            header.version
        )));
    }
    Ok(parse(lines.next()).map(|mut changes: Vec<Change>| {
        let is_whole = lines.all(|line| parse(Some(line)).map(|it| changes.push(it)).is_some());
        History {
            generation: header.generation,
            changes,
            is_whole,
        }
    }))
}

fn append(file: &File, line: &impl Serialize) -> io::Result<()> {
    let mut out = BufWriter::new(file);
    serde_json::to_writer(&mut out, line)?;
    out.write_all(b"\n")?;
    out.flush()?;
    file.sync_data()
}

#[cfg(test)]
mod tests {
    use super::super::bans::tests::{ban, nets};
    use super::*;

    fn listed(folder: &Path) -> Vec<Change> {
        Store::open(folder, "usnet0").unwrap().1.as_changes()
    }

    fn make(folder: &Path, change: &Change) {
        let (mut store, mut bans) = Store::open(folder, "usnet0").unwrap();
        bans.apply(change);
        store.save(change, &bans).unwrap();
    }

    #[test]
    fn a_crash_at_any_byte_leaves_the_bans_as_before_or_as_after() {
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let (folder, files) = (folder.path(), paths(folder.path(), "usnet0"));
        let contents = || files.each_ref().map(|path| fs::read(path).unwrap());
        let many = Change::Unban(vec![nets("192.0.2.1/32")[0]; 2 * SLACK]);
        let changes = [
            ban("192.0.2.1/32 2001:db8::/32", 0),
            ban("192.0.2.2/32", 77),
            many,
            Change::Unban(nets("2001:db8::/32")),
        ];
        for change in changes {
            let (before, old) = (listed(folder), contents());
            make(folder, &change);
            let (after, new) = (listed(folder), contents());
            assert_ne!(before, after);
            let grown = usize::from(new[1].len() > old[1].len());
            for len in old[grown].len()..=new[grown].len() {
                fs::write(&files[1 - grown], &old[1 - grown]).unwrap();
                fs::write(&files[grown], &new[grown][..len]).unwrap();
                let mut expected = match len == new[grown].len() {
                    true => after.clone(),
                    false => before.clone(),
                };
                assert_eq!(listed(folder), expected);
                expected.push(ban("192.0.2.9/32", 99));
                make(folder, &expected[expected.len() - 1]);
                assert_eq!(listed(folder), expected);
            }
            (files.iter().zip(new)).for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
        }
        assert!(contents().concat().len() < 300, "it was not written anew");
    }

    #[test]
    fn the_first_version_is_read_and_a_later_one_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let [file, _] = paths(folder.path(), "usnet0");
        let text = r#"{"version":1,"generation":3}
[{"ban":[{"until":77,"uid":0},["192.0.2.0/24","2001:db8::/32"]]}]
{"unban":["192.0.2.0/24"]}
"#;
        fs::write(&file, text).unwrap();
        assert_eq!(listed(folder.path()), [ban("2001:db8::/32", 77)]);
        fs::write(&file, "{\"version\":2}\n").unwrap();
        let error = Store::open(folder.path(), "usnet0").err().unwrap();
        assert!(error.to_string().contains("version 2"));
    }
}
