//! Users and groups, by name or number.
//!
//! Names come from `/etc/passwd` and `/etc/group` alone. The C library's look-up loads modules and
//! opens connections, which the sandbox would have to allow for the sake of a reload.

use std::str::FromStr;

use super::file::deserialize_from_str;
use super::values::BadValue;

const USERS: &str = "/etc/passwd";
const GROUPS: &str = "/etc/group";
const NAME: usize = 0;
const ID: usize = 2;
const PRIMARY_GROUP: usize = 3;

/// The `wanted` field of the first line whose `key` field is `value`.
fn look_up(path: &str, key: usize, value: &str, wanted: usize) -> Option<String> {
    let bytes = std::fs::read(path).ok()?;
    let table = String::from_utf8_lossy(&bytes);
    let line = table
        .lines()
        .find(|line| line.split(':').nth(key) == Some(value))?;
    line.split(':').nth(wanted).map(str::to_owned)
}

fn id(path: &str, text: &str) -> Result<u32, BadValue> {
    let text = text.trim();
    let id = text
        .parse()
        .ok()
        .or_else(|| look_up(path, NAME, text, ID)?.parse().ok());
    // To the kernel, all ones means "leave it as it is".
    id.filter(|&id| id != u32::MAX).ok_or_else(|| {
        BadValue(format!(
            "{text:?} is not in {path}; create it, or give its number"
        ))
    })
}

/// The name of a user, if `/etc/passwd` has one.
pub(crate) fn user_name(uid: u32) -> Option<String> {
    look_up(USERS, ID, &uid.to_string(), NAME)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct User(pub(crate) u32);

impl FromStr for User {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        id(USERS, text).map(Self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Group(pub(super) u32);

impl FromStr for Group {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        id(GROUPS, text).map(Self)
    }
}

/// Who the daemon becomes after start-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Account {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
}

impl FromStr for Account {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        if let Some((user, group)) = text.split_once(':') {
            let (uid, gid) = (id(USERS, user)?, id(GROUPS, group)?);
            return Ok(Self { uid, gid });
        }
        let uid = id(USERS, text)?;
        let primary = look_up(USERS, ID, &uid.to_string(), PRIMARY_GROUP);
        let gid = primary.and_then(|gid| gid.parse().ok()).unwrap_or(uid);
        Ok(Self { uid, gid })
    }
}

deserialize_from_str!(User, Group, Account);
