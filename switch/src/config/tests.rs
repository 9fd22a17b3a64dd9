use std::io::Write;

use clap::{Args, CommandFactory, Parser};
use proptest::prelude::*;
use tempfile::NamedTempFile;

use super::*;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    options: Options,
}

fn load_file(flags: &str, file: &NamedTempFile) -> Result<Settings, String> {
    let line = format!("run --config {} {flags}", file.path().display());
    let flags = Flags::try_parse_from(line.split_whitespace()).map_err(|e| e.to_string())?;
    Settings::load(flags.options).map_err(|error| error.to_string())
}

fn load(flags: &str, text: &str) -> Result<Settings, String> {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    load_file(flags, &file)
}

#[test]
fn every_flag_is_a_key() {
    Flags::command().debug_assert();
    let command = Options::augment_args(clap::Command::new("run"));
    for flag in command.get_arguments().filter_map(|arg| arg.get_long()) {
        let error = load("", &format!("{flag} = 1.5")).unwrap_err();
        assert_eq!(error.contains("unknown key"), flag == "config", "{error}");
    }
}

#[test]
fn flags_win_and_the_file_fills_in() {
    let file = "\u{feff}nic = 'TAP: a '\r\naddress = '192.0.2.1/24'\r\nbusy-poll = true\r\n\r\n\
                kernel_port = ['TCP:22']\r\nclosed = 'Drop'\r\ncpus = [2, 3]\r\nuser = 'root'\r\n";
    let settings = load("--kernel-port udp:53 --busy-poll=false", file).unwrap();
    assert_eq!(settings.links[0].nics(), [Nic::Tap("a".into())]);
    assert_eq!(
        settings.links[0].addresses,
        ["192.0.2.1/24".parse().unwrap()]
    );
    assert_eq!(settings.kernel_ports, ["udp:53".parse().unwrap()]);
    assert_eq!((settings.busy_poll, settings.closed), (false, Closed::Drop));
    assert_eq!(
        (settings.workers, &*settings.links[0].interface),
        (2, "usnet0")
    );
    assert_eq!(settings.user, Some(Account { uid: 0, gid: 0 }));
}

#[test]
fn a_pasted_block_and_any_line_ending_read_like_a_clean_file() {
    for ending in ["\n", "\r\n", "\r"] {
        let text = |mtu| ["```toml", "# A server", "nic = 'tap:a'", mtu, "```", ""].join(ending);
        assert_eq!(
            load("", &text("mtu = 9000")).unwrap().links[0].mtu,
            Some(9000)
        );
        assert!(load("", &text("mtu = 1")).unwrap_err().contains(":4: "));
    }
}

#[test]
fn errors_name_the_line_and_the_fix() {
    for (text, expected) in [
        (
            "\n\nadress = 1",
            ":3: unknown key \"adress\"; did you mean `address`?",
        ),
        ("kernel_ports = []", "did you mean `kernel-port`?"),
        (
            "closed = 'dorp'",
            ":1: unknown answer \"dorp\"; did you mean `drop`?",
        ),
        ("nic = 03:00.0", "needs quotes"),
        ("kernel-port = tcp:22", "needs quotes"),
        ("shield = True", "in lower case"),
        ("[[filter]]\ndeny = '192.0.2.66:443'", "leave out the port"),
        ("address = 192.0.2.1/24", "needs quotes"),
        ("\nnic\u{a0}= 'tap:a'", ":2: U+00A0 is no plain space"),
        ("nic = “tap:a”", "U+201C"),
        ("busy-poll = 'true'", "without quotes"),
        ("cpus = '0,1'", "make a list"),
        ("cpus = 0\ncpus = 1", ":2: this key was given before"),
        ("[[quota]]\nmtu = 9000", ":2: `mtu` belongs to no table"),
        ("nic = 'modle:x'", "did you mean `model`?"),
        ("nic = 'eth0'", "macvtap:IFACE"),
        (
            "address = [\n'192.0.2.1/24',\n'192.0.2.3']",
            ":3: 192.0.2.3 lacks its prefix",
        ),
        ("address = '192.0.2.0/24'", "names a whole network"),
        ("kernel-port = 22", "as in tcp:22"),
        ("kernel-port = 'tcp:65536'", "from 1 to 65535"),
        ("kernel-port = 'tcp:9-8'", "as in 8-9"),
        ("kernel-port = 'tcp:8:9'", "takes a hyphen, as in 8-9"),
        ("kernel-port = 'tcp:8-'", "from 1 to 65535"),
        ("kernel-port = ['tcp:8,9']", "each port or range by itself"),
        ("kernel-port = 'tcp:shh'", "has no tcp service \"shh\""),
        ("kernel-port = 'domain'", "write tcp:domain, udp:domain"),
        ("kernel-port = 'tpc:22'", "unknown protocol \"tpc\""),
        ("kernel-port = 'tcp:22:192.0.2.1 5'", "is not an address"),
        (
            "kernel-port = 'udp:10-20'\n[[endpoint]]\npath = '/a'\nports = '18-30/udp'",
            "port udp:18-20 is given twice",
        ),
        (
            "[[endpoint]]\npath = '/a'\nports = 'udp:1-60000'",
            "give it an `address`",
        ),
        ("kernel-port = 'sctp:9'", "leave out the port"),
        ("kernel-port = 'proto2'", ":1: proto2 is IGMP or"),
        (
            "kernel-port = 'tcp:22:192.0.2.9'\n[[endpoint]]\npath = '/a'\nports = 'tcp:22'",
            "port tcp:22 is given twice",
        ),
        ("user = 4294967295", "is not in /etc/passwd"),
        ("\n[[grant]]\nports = 'tcp:80'", ":2: a grant needs either"),
        (
            "[[grant]]\nuser = 1\nport = 'tcp:80'",
            ":3: unknown key \"port\"; did you mean `ports`?",
        ),
        (
            "\n[[filter]]\nports = 'tcp:22'",
            ":2: a filter needs `allow`",
        ),
        (
            "[[filter]]\nports = []\ndeny = '::1'",
            "leave it out for every port",
        ),
        ("[[filter]]\nports = 'gre'", ":2: gre has no ports"),
        (
            "[[filter]]\ndeny = [\n'192.0.2.1',\n'example.org']",
            ":4: \"example.org\" is not an address",
        ),
        ("[[filter]]\nnew-per-second = 0", "from 1 to 1000000"),
        (
            "[[filter]]\nnew-per-sec = 1",
            "did you mean `new-per-second`?",
        ),
        ("[quota]\nflows = 1", "double brackets"),
        (
            "address = '192.0.2.1/25'\ngateway = '192.0.2.200'",
            ":2: gateway 192.0.2.200 is in none of the addresses'",
        ),
        ("gateway = ['192.0.2.2', '192.0.2.3']", "of one family"),
        (
            "socket = '/a'\nlegacy_socket = '/a'",
            ":2: socket /a is given twice",
        ),
        ("workers = 2\ncpus = 1", ":2: `cpus` lists 1"),
        ("interface = 'a'", "interface name a is given twice"),
        (&"#".repeat(2 << 20), "longer than 1 MiB"),
        (&format!("cpus = {}", "[".repeat(100_000)), ":1: "),
    ] {
        let error = load("--nic tap:a", text).unwrap_err();
        assert!(error.contains(expected), "{error}");
        assert_eq!(error.lines().count(), 1, "{error}");
    }
}

#[test]
fn links_are_cards_bonds_and_vlans() {
    let file = "[[link]]\non = 'usnet2'\nvlan = '100'\ninterface = 'v'\naddress = 'fe80::1/64'\n\
                [[link]]\nnic = 'tap:c'\naddress = 'fe80::1/64'";
    for flags in ["--nic tap:a --nic tap:b", "--nic tap:a,tap:b"] {
        assert_eq!(
            load(&format!("{flags} --bond 802.3AD"), file)
                .unwrap()
                .to_string(),
            "lacp bond of tap:a and tap:b as usnet0; VLAN 100 on usnet2 as v, address fe80::1/64; \
             tap:c as usnet2, address fe80::1/64; grants: 0, endpoints: 0"
        );
    }
    let links = load("", "[[link]]\nnic = ['tap:a']").unwrap().links;
    assert_eq!((links.len(), &*links[0].interface), (1, "usnet0"));
}

#[test]
fn a_wrong_link_is_told_by_its_line() {
    let vlan = |id: u16| format!("[[link]]\non = 'usnet0'\nvlan = {id}\n");
    for (text, expected) in [
        (&*vlan(0), ":3: a VLAN is a number from 1 to 4094"),
        (&vlan(4095), ":3: a VLAN is a number from 1 to 4094"),
        (&vlan(7).repeat(2), ":6: VLAN 7 on usnet0 is given twice"),
        (
            &(vlan(7) + "mtu = 1501"),
            ":4: a VLAN's MTU of 1501 is above the 1500 of usnet0",
        ),
        (&(vlan(7) + "nic = 'tap:b'"), ":4: a VLAN has no `nic`"),
        (
            &(vlan(7) + "interface = 'usnet0'"),
            ":4: interface name usnet0 is given twice",
        ),
        (
            &(vlan(7) + "address = '192.0.2.1/25'"),
            ":4: address 192.0.2.1 is given twice",
        ),
        (
            &(vlan(7) + "[[link]]\non = 'usnet1'\nvlan = 8"),
            ":5: usnet1 is a VLAN",
        ),
        (&(1..=64).map(vlan).collect::<String>(), "at most 64 links"),
        (
            "[[link]]\non = 'usnet'\nvlan = 7",
            ":2: no link has the interface usnet; did you mean `usnet0`?",
        ),
        ("[[link]]\nvlan = 7", ":2: a VLAN needs `on`"),
        ("[[link]]\non = 'usnet0'", ":2: `on` makes this link a VLAN"),
        ("\n[[link]]\nmtu = 1400", ":2: a link needs either"),
        ("[[link]]\nnic = 'tap:a'", ":2: card tap:a is given twice"),
        (
            "[[link]]\nnic = ['tap:b', 'tap:c']",
            ":2: several cards make a bond",
        ),
        (
            "[[link]]\nnic = 'macvtap:b'\nbond = 'lacp'",
            ":2: macvtap:b cannot be in a bond",
        ),
        ("bond = 'active_backup'", "did you mean `active-backup`?"),
        ("vlan = 7", ":1: `vlan` belongs in a [[link]]"),
    ] {
        let error = load("--nic tap:a --address 192.0.2.1/24", text).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn the_file_is_not_blamed_for_a_flag() {
    let file = "nic = 'tap:a'\naddress = '192.0.2.1/25'\ngateway = '192.0.2.2'";
    let error = load("--gateway 192.0.2.200", file).unwrap_err();
    assert!(error.starts_with("gateway 192.0.2.200"), "{error}");
}

#[test]
fn a_users_quota_wins_over_everybodys() {
    let file = "[[quota]]\nuser = 7\nflows = 1\n[[quota]]\nflows = 2\nclaims = 3";
    let quotas = load("--nic tap:a", file).unwrap().quotas;
    assert_eq!((quotas.of(7).flows, quotas.of(7).claims), (1, 3));
    assert_eq!((quotas.of(8).flows, quotas.of(8).channels), (2, 1024));
}

#[test]
fn a_reload_changes_only_the_policy() {
    let file = NamedTempFile::new().unwrap();
    let settings = load_file("--nic tap:a", &file).unwrap();
    std::fs::write(&file, "mtu = 9000\nkernel-port = 'tcp:22'").unwrap();
    let reloaded = settings.reload().unwrap();
    assert_eq!(
        (reloaded.links[0].mtu, reloaded.kernel_ports.len()),
        (None, 1)
    );
}

#[test]
fn port_rules_take_remote_addresses_and_ports() {
    for (text, canonical) in [
        (" Tcp : 22 ", "tcp:22"),
        ("tcp:22:192.0.2.9/24", "tcp:22:192.0.2.0/24"),
        ("udp:123:192.0.2.9:123", "udp:123:192.0.2.9/32:123"),
        ("tcp:22:2001:db8::1:22", "tcp:22:2001:db8::1:22/128"),
        ("tcp:22:[2001:db8::1]:22", "tcp:22:2001:db8::1/128:22"),
        ("gre:2001:db8::/32", "gre:2001:db8::/32"),
        ("proto253", "proto253"),
        ("PROTO253", "proto253"),
        ("9000/tcp", "tcp:9000"),
        (" 9000 / TCP ", "tcp:9000"),
        ("tcp/9000", "tcp:9000"),
        ("tcp 9000", "tcp:9000"),
        ("udp: 60000 - 61000", "udp:60000-61000"),
        ("udp:60000–61000", "udp:60000-61000"),
        ("60000:61000/udp", "udp:60000-61000"),
        ("1-65535/tcp:192.0.2.0/24", "tcp:1-65535:192.0.2.0/24"),
        ("tcp : 22 : 192.0.2.0 / 24", "tcp:22:192.0.2.0/24"),
        ("udp:53:[2001:db8::1] : 53", "udp:53:2001:db8::1/128:53"),
        ("tcp:22:[::ffff:192.0.2.9]", "tcp:22:192.0.2.9/32"),
        ("tcp:22:::/0", "tcp:22:::/0"),
        ("gre:::/0", "gre:::/0"),
        ("tcp:SSH", "tcp:22"),
        ("ssh", "tcp:22"),
        ("tcp:ftp-data", "tcp:20"),
        ("www/tcp", "tcp:80"),
    ] {
        assert_eq!(text.parse::<PortRule>().unwrap().to_string(), canonical);
    }
}

#[test]
fn filters_are_read_and_reloaded() {
    let file = NamedTempFile::new().unwrap();
    let settings = load_file("--nic tap:a", &file).unwrap();
    let text = "[[filter]]\nports = ['443/TCP', 'udp:1-9']\nallow = []\nnew_per_second = '20'\n\
                [[filter]]\ndeny = '::ffff:192.0.2.66'";
    std::fs::write(&file, text).unwrap();
    let filters = settings.reload().unwrap().filters;
    let expected = [
        "tcp:443, udp:1-9: allow nobody; 20 new a second for each peer",
        "every port: deny 192.0.2.66/32",
    ];
    assert_eq!(
        Vec::from_iter(filters.iter().map(Filter::to_string)),
        expected
    );
}

#[test]
fn durations_are_read_as_people_type_them() {
    let seconds = |text: &str| text.parse::<Period>().ok().map(|it| it.0.as_secs());
    for text in ["600", "600s", " 10m ", "10M", "10 min", "9m 60s"] {
        assert_eq!(seconds(text), Some(600), "{text}");
    }
    for text in ["", "0", "-1", "soon", "101years", "18446744073709551615"] {
        assert_eq!(seconds(text), None, "{text}");
    }
}

proptest! {
    #[test]
    fn a_port_rule_reads_back_as_it_prints(
        text in "(tcp|udp|gre|proto[0-9]{1,3})(:([0-9]{1,5}|[0-9]{1,3}-[0-9]{1,5}|192.0.2.1|2001:db8::|\\PC)(/[0-9]{1,3})?){0,3}"
    ) {
        if let Ok(rule) = text.parse::<PortRule>() {
            prop_assert_eq!(rule.to_string().parse::<PortRule>().unwrap(), rule);
        }
    }
}
