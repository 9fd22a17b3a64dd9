//! Storage for the registers, and the decoding of offsets.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Index, IndexMut};
use std::sync::LazyLock;

use crate::Card;
use crate::registers::{ALIASES, Class, LAYOUTS, Reg};

/// Where each register's first element is stored; the last entry is the total.
const FIRST_SLOT: [usize; LAYOUTS.len() + 1] = {
    let mut first = [0; LAYOUTS.len() + 1];
    let mut i = 0;
    while i < LAYOUTS.len() {
        first[i + 1] = first[i] + LAYOUTS[i].count;
        i += 1;
    }
    first
};
const SLOTS: usize = FIRST_SLOT[LAYOUTS.len()];

/// What is at each word of BAR 0.
static DECODER: LazyLock<Vec<Option<(Reg, u16)>>> = LazyLock::new(|| {
    let mut words = vec![None; Card::BAR_LEN / 4];
    let mut place = |offset: u32, Address(reg, index)| {
        let index = u16::try_from(index).expect("arrays are short");
        let earlier = words[offset as usize / 4].replace((reg, index));
        assert_eq!(earlier, None, "{reg:?} overlaps another register");
    };
    for address in Address::all() {
        place(address.offset(), address);
    }
    for &(reg, first, count, stride) in ALIASES {
        for (offset, index) in (first..).step_by(stride as usize).zip(0..count) {
            place(offset, Address(reg, index));
        }
    }
    words
});

/// The datasheet's name for the register at `offset`, such as `RXDCTL[1]`.
pub fn register_name(offset: u32) -> Option<String> {
    Address::decode(offset).map(|address| address.to_string())
}

/// One element of a register array; element 0 of a single register.
#[derive(Clone, Copy)]
pub(crate) struct Address(pub(crate) Reg, pub(crate) usize);

impl Address {
    pub(crate) fn decode(offset: u32) -> Option<Self> {
        let (reg, index) = (*DECODER.get(offset as usize / 4)?)?;
        offset.is_multiple_of(4).then_some(Self(reg, index.into()))
    }

    fn all() -> impl Iterator<Item = Self> {
        LAYOUTS
            .iter()
            .flat_map(|layout| (0..layout.count).map(|index| Self(layout.reg, index)))
    }

    fn offset(self) -> u32 {
        self.0.layout().offset_of(self.1)
    }

    fn slot(self) -> usize {
        FIRST_SLOT[self.0 as usize] + self.1
    }
}

impl From<Reg> for Address {
    fn from(reg: Reg) -> Self {
        Self(reg, 0)
    }
}

impl From<(Reg, usize)> for Address {
    fn from((reg, index): (Reg, usize)) -> Self {
        Self(reg, index)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.layout().count {
            1 => write!(f, "{:?}", self.0),
            _ => write!(f, "{:?}[{}]", self.0, self.1),
        }
    }
}

pub(crate) struct RegisterFile {
    values: Vec<u32>,
    written: Vec<Option<u32>>,
}

impl RegisterFile {
    /// The registers at power-on, before the first reset.
    pub(crate) fn new() -> Self {
        let at_power_on = |address: Address| match address.0.layout().class {
            Class::Table => {
                (address.offset().wrapping_mul(0x9E37_79B1) | 1 << 31) & address.0.bits()
            }
            _ => 0,
        };
        Self {
            values: Address::all().map(at_power_on).collect(),
            written: vec![None; SLOTS],
        }
    }

    pub(crate) fn reset(&mut self) {
        for (layout, first) in LAYOUTS.iter().zip(FIRST_SLOT) {
            if !matches!(layout.class, Class::Sticky | Class::Table) {
                self.values[first..][..layout.count].fill(layout.initial);
            }
        }
        self.written.fill(None);
    }

    pub(crate) fn bit(&self, address: impl Into<Address>, bit: u32) -> bool {
        is_set(self[address], bit)
    }

    /// The byte at `index` of an array whose words hold four entries each, lowest first.
    pub(crate) fn byte(&self, reg: Reg, index: usize) -> u8 {
        self[(reg, index / 4)].to_le_bytes()[index % 4]
    }

    /// The 64-bit value held in two registers.
    pub(crate) fn pair(&self, [low, high]: [Reg; 2], index: usize) -> u64 {
        u64::from(self[(high, index)]) << 32 | u64::from(self[(low, index)])
    }

    /// Adds one to a counter, which sticks at its maximum.
    pub(crate) fn count(&mut self, address: impl Into<Address>) {
        let counter = &mut self[address];
        *counter = counter.saturating_add(1);
    }

    /// Adds to a 36-bit counter, which sticks at its maximum.
    pub(crate) fn count_bytes(&mut self, pair: [Reg; 2], index: usize, bytes: usize) {
        let total = (self.pair(pair, index).saturating_add(bytes as u64)).min((1 << 36) - 1);
        [self[(pair[0], index)], self[(pair[1], index)]] = halves(total);
    }

    /// What reading a counter does to it.
    pub(crate) fn clear_counter(&mut self, address @ Address(reg, index): Address) {
        match reg.byte_counter() {
            Some([low, _]) if low == reg => {}
            Some([low, _]) => {
                self[(low, index)] = 0;
                self[address] = 0;
            }
            None => self[address] = 0,
        }
    }

    pub(crate) fn note_write(&mut self, address: Address, value: u32) {
        self.written[address.slot()] = Some(value);
    }

    pub(crate) fn written(&self) -> BTreeMap<u32, u32> {
        Address::all()
            .filter_map(|address| Some((address.offset(), self.written[address.slot()]?)))
            .collect()
    }
}

impl<A: Into<Address>> Index<A> for RegisterFile {
    type Output = u32;

    fn index(&self, address: A) -> &u32 {
        &self.values[address.into().slot()]
    }
}

impl<A: Into<Address>> IndexMut<A> for RegisterFile {
    fn index_mut(&mut self, address: A) -> &mut u32 {
        &mut self.values[address.into().slot()]
    }
}

pub(crate) fn is_set(word: u32, bit: u32) -> bool {
    word >> bit & 1 != 0
}

/// Bits `high:low` of `word`, as the datasheet writes them.
pub(crate) fn field(word: u32, high: u32, low: u32) -> u32 {
    word << (31 - high) >> (31 - high + low)
}

/// A word with only `bit` set, if `condition` holds.
pub(crate) fn flag(condition: bool, bit: u32) -> u32 {
    u32::from(condition) << bit
}

/// The low and high halves of `value`.
#[expect(clippy::cast_possible_truncation)]
pub(crate) fn halves(value: u64) -> [u32; 2] {
    [value as u32, (value >> 32) as u32]
}

/// The low 16 bits of `value`.
#[expect(clippy::cast_possible_truncation)]
pub(crate) fn low_word(value: u32) -> u16 {
    value as u16
}
