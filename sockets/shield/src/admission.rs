//! Bounds the handshakes that the kernel sees before their peers have proved their addresses.

use std::collections::BTreeMap;

use crate::Settings;
use crate::time::{Micros, SECOND};

/// As long as the wire leg honours a cookie.
const COOKIE_LIFETIME: Micros = 128 * SECOND;
/// How long the kernel's refusal stands for those that it is not asked about.
const REFUSAL_LIFETIME: Micros = SECOND;
/// A port that has accepted anyone so lately refuses only some, by a rule that we cannot know.
const ACCEPTANCE_LIFETIME: Micros = 128 * SECOND;

/// What to do with a SYN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// Ask the kernel. The handshake counts as unproven until [`Admission::release`].
    Ask,
    Cookie,
    Refuse,
}

#[derive(Default)]
struct Port {
    unproven: u32,
    cookies_until: Micros,
    refuses_until: Micros,
    accepts_until: Micros,
}

pub(crate) struct Admission {
    /// Never pruned: there are only so many ports.
    ports: BTreeMap<u16, Port>,
    per_port: u32,
    /// How many more unproven handshakes all ports together may have.
    vacancies: u32,
}

impl Admission {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            ports: BTreeMap::new(),
            per_port: settings.unproven_per_port,
            vacancies: settings.unproven,
        }
    }

    pub(crate) fn judge(&mut self, now: Micros, port: u16) -> Verdict {
        let port = self.ports.entry(port).or_default();
        if port.unproven < self.per_port && self.vacancies > 0 {
            port.unproven += 1;
            self.vacancies -= 1;
            Verdict::Ask
        } else if now < port.refuses_until && now >= port.accepts_until {
            Verdict::Refuse
        } else {
            port.cookies_until = now + COOKIE_LIFETIME;
            Verdict::Cookie
        }
    }

    /// A handshake that was judged [`Verdict::Ask`] is proven, or over.
    pub(crate) fn release(&mut self, port: u16) {
        self.ports.entry(port).or_default().unproven -= 1;
        self.vacancies += 1;
    }

    pub(crate) fn note_refusal(&mut self, now: Micros, port: u16) {
        self.ports.entry(port).or_default().refuses_until = now + REFUSAL_LIFETIME;
    }

    pub(crate) fn note_acceptance(&mut self, now: Micros, port: u16) {
        self.ports.entry(port).or_default().accepts_until = now + ACCEPTANCE_LIFETIME;
    }

    /// Whether a cookie may come back. At other times none can be guessed.
    pub(crate) fn expects_cookie(&self, now: Micros, port: u16) -> bool {
        (self.ports.get(&port)).is_some_and(|port| now < port.cookies_until)
    }
}
