//! A key-value store that writes each answer over its request: `kv_store [ADDRESS]`.
//!
//! Each datagram is `GET key`, `SET key value` or `DEL key`. The answer is `VALUE value`, `OK`,
//! `MISSING` or `ERROR reason`.

mod support;

use std::collections::HashMap;
use std::process::ExitCode;

use usnet_sockets::Stack;

const MAX_ENTRIES: usize = 100_000;
const MAX_REQUEST_LEN: usize = 1400;

type Store = HashMap<Vec<u8>, Vec<u8>>;

fn main() -> ExitCode {
    support::run("0.0.0.0:7379", |address| {
        let socket = Stack::global()?.udp_bind(address)?;
        println!("listening on {}", socket.local_addr()?);
        let mut store = Store::new();
        loop {
            socket.recv_batch(|batch| {
                for mut datagram in batch {
                    let (status, value) = execute(&mut store, datagram.payload());
                    if datagram.set_len(status.len() + value.len()).is_ok() {
                        let (start, rest) = datagram.payload_mut().split_at_mut(status.len());
                        start.copy_from_slice(status.as_bytes());
                        rest.copy_from_slice(value);
                        datagram.reply();
                    }
                }
            })?;
        }
    })
}

fn execute<'a>(store: &'a mut Store, request: &[u8]) -> (&'static str, &'a [u8]) {
    let mut words = request.trim_ascii().splitn(3, |&byte| byte == b' ');
    let verb = words.next().unwrap_or_default();
    let is = |name: &str| verb.eq_ignore_ascii_case(name.as_bytes());
    let status = match (words.next(), words.next()) {
        _ if request.len() > MAX_REQUEST_LEN => "ERROR the request is over 1400 bytes",
        (Some(key), None) if is("GET") => match store.get(key) {
            Some(value) => return ("VALUE ", value),
            None => "MISSING",
        },
        (Some(key), None) if is("DEL") => store.remove(key).map_or("MISSING", |_| "OK"),
        (Some(key), Some(value)) if is("SET") => {
            if store.len() >= MAX_ENTRIES && !store.contains_key(key) {
                return ("ERROR the store is full", &[]);
            }
            store.insert(key.to_vec(), value.to_vec());
            "OK"
        }
        _ => "ERROR send GET key, SET key value or DEL key",
    };
    (status, &[])
}
