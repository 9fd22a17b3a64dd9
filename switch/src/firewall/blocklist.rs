//! Lists of networks as they are published: one to a line, with comments after `#` or `;`.

use std::io::{self, BufRead, Read};

use ipnet::IpNet;

use super::MAX_BANS;
use crate::config::Prefix;

const MAX_LINE_LEN: usize = 4096;
/// How much of a bad line is repeated.
const QUOTED_CHARS: usize = 60;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Read(#[from] io::Error),
    #[error("line {line}: {problem}")]
    Line { line: usize, problem: String },
}

/// All networks in `input`, or the first line that is not one.
pub(super) fn read(mut input: impl BufRead) -> Result<Vec<IpNet>, Error> {
    let (mut networks, mut bytes) = (Vec::new(), Vec::new());
    for line in 1.. {
        bytes.clear();
        let mut bounded = input.by_ref().take(MAX_LINE_LEN as u64 + 1);
        if bounded.read_until(b'\n', &mut bytes)? == 0 {
            break;
        }
        let bad = |problem| Error::Line { line, problem };
        networks.extend(parse(&bytes).map_err(bad)?);
        if networks.len() > MAX_BANS {
            return Err(bad(format!("there may be {MAX_BANS} bans")));
        }
    }
    Ok(networks)
}

fn parse(line: &[u8]) -> Result<Option<IpNet>, String> {
    if line.contains(&0) {
        return Err("this is UTF-16, compressed or no text; unpack it, or save it as UTF-8".into());
    }
    if line.trim_ascii_end().contains(&b'\r') {
        return Err("a line ends in a carriage return alone; save the list with LF or CRLF".into());
    }
    if line.len() > MAX_LINE_LEN {
        return Err(format!("it is longer than {MAX_LINE_LEN} bytes"));
    }
    // A comment may be in any encoding, and lists that were joined have a byte-order mark each.
    let text = String::from_utf8_lossy(line);
    let entry = text.split(['#', ';']).next().unwrap_or_default();
    let entry = entry.trim_start_matches('\u{feff}').trim();
    match entry.parse() {
        Ok(Prefix(network)) => Ok(Some(network)),
        Err(_) if entry.is_empty() => Ok(None),
        Err(_) => Err(format!(
            "{:?} is not one address or network, such as 192.0.2.0/24",
            String::from_iter(entry.chars().take(QUOTED_CHARS))
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::super::bans::tests::nets;
    use super::*;

    #[test]
    fn lists_are_read_as_they_are_published() {
        let list = b"\xef\xbb\xbf; Z\xfcrich\r\n192.0.2.0/24 ; SBL1\r\n\r\n\t198.51.100.7\t# x\n\
                     # only\n2001:DB8::/32\n::ffff:203.0.113.0/120\n203.0.113.9/30";
        let expected = "192.0.2.0/24 198.51.100.7/32 2001:db8::/32 203.0.113.0/24 203.0.113.8/30";
        assert_eq!(read(&list[..]).unwrap(), nets(expected));
    }

    #[test]
    fn a_bad_line_is_named() {
        for (list, expected) in [
            (
                "192.0.2.1\n\n192.0.2.256\n",
                "line 3: \"192.0.2.256\" is not",
            ),
            ("192.0.2.0/33", "line 1: "),
            ("192.0.2.1 5", "line 1: "),
            ("<html>\x1b", "\"<html>\\u{1b}\""),
            ("1\x009\x002\x00", "UTF-16"),
            ("# list\r192.0.2.1\r", "carriage return alone"),
            (&"#".repeat(5000), "longer than 4096"),
        ] {
            let error = read(list.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
