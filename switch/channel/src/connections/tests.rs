use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use fastrand::Rng;
use rustix::io::pwrite;

use super::*;

fn random_connection(rng: &mut Rng) -> Connection {
    let is_v4 = rng.bool();
    let mut end = || {
        let address = match is_v4 {
            true => IpAddr::from(rng.u32(..).to_ne_bytes()),
            false => IpAddr::from(rng.u128(..).to_ne_bytes()),
        };
        SocketAddr::new(address, rng.u16(..))
    };
    Connection {
        local: end(),
        remote: end(),
        state: rng.choice(State::ALL).unwrap(),
        next_hop: [(); 6].map(|()| rng.u8(..)),
        link: rng.u8(..),
        snd_una: rng.u32(..),
        snd_nxt: rng.u32(..),
        rcv_nxt: rng.u32(..),
        rtt: rng
            .bool()
            .then(|| Duration::from_micros(rng.u64(1..1 << 24))),
        unacknowledged: rng.u32(..),
        unread: rng.u32(..),
        rtt_variance: Duration::from_micros(rng.u64(..1 << 24)),
        snd_wnd: rng.u32(..),
        rcv_wnd: rng.u32(..),
        cwnd: rng.u32(..),
        mss: rng.u16(..),
        retransmissions: rng.u32(..),
        is_unaccepted: rng.bool(),
    }
}

fn read(table: &Table) -> Vec<Connection> {
    let table = Published::new(table.as_fd()).unwrap();
    table.read(0..table.rows())
}

#[test]
fn the_switch_reads_what_the_service_last_wrote() {
    let (table, mut rng) = (Table::new().unwrap(), Rng::with_seed(1));
    let mut model = BTreeMap::new();
    for _ in 0..5000 {
        let (index, connection) = (rng.usize(..2000), random_connection(&mut rng));
        if rng.u8(..3) == 0 {
            table.clear(index);
            model.remove(&index);
        } else {
            table.set(index, &connection);
            model.insert(index, connection);
        }
    }
    for beyond in [MAX_ROWS, usize::MAX] {
        table.set(beyond, &random_connection(&mut rng));
    }
    assert_eq!(read(&table), Vec::from_iter(model.into_values()));
    let bytes_taken = rustix::fs::fstat(&table).unwrap().st_blocks * 512;
    assert!(bytes_taken <= 2000 * 96 + 3 * 4096);
}

/// Follows docs/protocol.md to the byte.
#[test]
fn the_documented_row_is_read() {
    let table = Table::new().unwrap();
    let words: [u64; 4] = [
        3 | 250 << 8 | 80 << 32 | 4000 << 48,
        1 | 2 << 32,
        3 | 4 << 32,
        5 | 6 << 32,
    ];
    let mapped = |last: u8| [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 255, 255, 192, 0, 2, last];
    let words = words.map(u64::to_ne_bytes);
    let row = [
        words.as_flattened(),
        &[2, 0, 0, 0, 0, 9],
        &1460_u16.to_ne_bytes(),
        &mapped(1),
        &mapped(2),
        &(7_u64 | 8 << 32).to_ne_bytes(),
        &(9_u64 | 10 << 32).to_ne_bytes(),
        &(11_u64 | 1 << 8).to_ne_bytes(),
    ]
    .concat();
    pwrite(&table, &0x7573_6e65_7463_0001_u64.to_ne_bytes(), 0).unwrap();
    pwrite(&table, &2_u64.to_ne_bytes(), 8).unwrap();
    pwrite(&table, &row, 8192 + 96).unwrap();
    let expected = Connection {
        local: "192.0.2.1:80".parse().unwrap(),
        remote: "192.0.2.2:4000".parse().unwrap(),
        state: State::Established,
        next_hop: [2, 0, 0, 0, 0, 9],
        link: 11,
        snd_una: 1,
        snd_nxt: 2,
        rcv_nxt: 3,
        rtt: Some(Duration::from_micros(250)),
        unacknowledged: 5,
        unread: 4,
        retransmissions: 6,
        is_unaccepted: true,
        mss: 1460,
        snd_wnd: 7,
        rcv_wnd: 8,
        cwnd: 9,
        rtt_variance: Duration::from_micros(10),
    };
    assert_eq!(read(&table), [expected]);
}

#[test]
fn rubbish_gives_only_connections_that_could_exist() {
    let (table, mut rng) = (Table::new().unwrap(), Rng::with_seed(2));
    let mut rubbish = vec![0; 96 * 10_000];
    rng.fill(&mut rubbish);
    pwrite(&table, &rubbish, 8).unwrap();
    let mut mixed = random_connection(&mut rng);
    mixed.local = "192.0.2.1:80".parse().unwrap();
    mixed.remote = "[2001:db8::2]:80".parse().unwrap();
    table.set(0, &mixed);
    let connections = read(&table);
    assert!((100..1000).contains(&connections.len()));
    assert!(
        connections
            .iter()
            .all(|it| it.local.is_ipv4() == it.remote.is_ipv4())
    );
}

#[test]
fn only_a_memory_file_of_the_known_format_is_a_table() {
    let (socket, _peer) = UnixStream::pair().unwrap();
    let error = Published::new(socket.as_fd()).unwrap_err();
    assert!(error.to_string().contains("no memory file"));
    let table = Table::new().unwrap();
    pwrite(&table, &(FORMAT + 1).to_ne_bytes(), 0).unwrap();
    let error = Published::new(table.as_fd()).unwrap_err();
    assert!(error.to_string().contains("unknown format"));
}

#[test]
fn statistics_keep_to_their_kind_and_limit() {
    let table = Table::new().unwrap();
    let names = Vec::from_iter((0..100).map(|number| format!("{number:_>32}")));
    table.set_statistics(Statistic::Event, names.iter().map(|name| (&name[..], 1)));
    table.set_statistics(Statistic::Drop, [("late", 2), ("lost", 3)]);
    table.set_statistics(Statistic::Drop, [("late", 4), ("lost", 5)]);
    let published = Published::new(table.as_fd()).unwrap();
    let events = names.into_iter().take(MAX_STATISTICS).map(|name| (name, 1));
    let drops = [("late".into(), 4), ("lost".into(), 5)];
    assert_eq!(
        published.statistics(Statistic::Event),
        Vec::from_iter(events)
    );
    assert_eq!(published.statistics(Statistic::Drop), drops);
    assert_eq!(published.statistics(Statistic::Level), []);
}

/// Follows docs/protocol.md to the byte.
#[test]
fn only_a_plain_name_makes_a_statistic() {
    let table = Table::new().unwrap();
    let names: [&[u8]; 5] = [b"a\"b", b"a\n", b"\xff", b"Upper", b"plain_1"];
    for (slot, name) in (128..).zip(names) {
        pwrite(&table, name, 64 + 40 * slot).unwrap();
        pwrite(&table, &slot.to_ne_bytes(), 64 + 40 * slot + 32).unwrap();
    }
    let published = Published::new(table.as_fd()).unwrap();
    assert_eq!(
        published.statistics(Statistic::Level),
        [("plain_1".into(), 132)]
    );
}
