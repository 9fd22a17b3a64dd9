//! Lists of system calls, and the seccomp programs that enforce them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{c_int, c_long};

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

/// A test of the low 32 bits of one argument.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Test {
    position: u8,
    mask: u32,
    value: u32,
}

impl Test {
    pub(super) fn masked(position: u8, mask: u32, value: u32) -> Self {
        Self {
            position,
            mask,
            value,
        }
    }

    pub(super) fn is(position: u8, value: c_int) -> Self {
        Self::masked(position, u32::MAX, value.cast_unsigned())
    }

    pub(super) fn has(position: u8, bits: c_int) -> Self {
        Self::masked(position, bits.cast_unsigned(), bits.cast_unsigned())
    }

    pub(super) fn lacks(position: u8, bits: c_int) -> Self {
        Self::masked(position, bits.cast_unsigned(), 0)
    }

    fn compile(&self) -> Result<SeccompCondition, BackendError> {
        let operator = SeccompCmpOp::MaskedEq(self.mask.into());
        let width = SeccompCmpArgLen::Dword;
        SeccompCondition::new(self.position, width, operator, self.value.into())
    }
}

/// What a thread may call. Anything else ends the process.
#[derive(Default)]
pub(super) struct Calls {
    /// A call is allowed if its arguments pass every test of one of its entries.
    allowed: BTreeMap<c_long, BTreeSet<Vec<Test>>>,
    failing: BTreeSet<c_long>,
}

impl Calls {
    pub(super) fn allow(&mut self, calls: &[c_long]) {
        for &call in calls {
            self.allow_if(call, &[]);
        }
    }

    pub(super) fn allow_if(&mut self, call: c_long, tests: &[Test]) {
        self.allowed.entry(call).or_default().insert(tests.into());
    }

    /// Makes `calls` fail with `ENOSYS`, unless they are allowed.
    pub(super) fn fail(&mut self, calls: &[c_long]) {
        self.failing.extend(calls);
    }

    pub(super) fn union(mut self, other: Self) -> Self {
        for (call, entries) in other.allowed {
            self.allowed.entry(call).or_default().extend(entries);
        }
        self.failing.extend(other.failing);
        self
    }

    /// Two programs, since each has one action for a match. Linux runs both, and takes the
    /// stricter result. Install them in this order: the second may forbid installing.
    pub(super) fn compile(&self) -> Result<[BpfProgram; 2], BackendError> {
        let failing = self.failing.iter();
        let failing = failing.filter(|call| !self.allowed.contains_key(call));
        let failing: BTreeMap<_, _> = failing.map(|&call| (call, Vec::new())).collect();
        let mut survivable = failing.clone();
        for (&call, entries) in &self.allowed {
            survivable.insert(call, rules(entries)?);
        }
        let missing = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
        Ok([
            program(failing, missing, SeccompAction::Allow)?,
            program(survivable, SeccompAction::Allow, SeccompAction::Trap)?,
        ])
    }
}

/// To seccompiler, a call with no rules matches whatever its arguments are.
fn rules(entries: &BTreeSet<Vec<Test>>) -> Result<Vec<SeccompRule>, BackendError> {
    if entries.iter().any(Vec::is_empty) {
        return Ok(Vec::new());
    }
    let rule = |tests: &Vec<Test>| {
        SeccompRule::new(tests.iter().map(Test::compile).collect::<Result<_, _>>()?)
    };
    entries.iter().map(rule).collect()
}

fn program(
    rules: BTreeMap<c_long, Vec<SeccompRule>>,
    on_match: SeccompAction,
    otherwise: SeccompAction,
) -> Result<BpfProgram, BackendError> {
    let architecture = std::env::consts::ARCH.try_into()?;
    SeccompFilter::new(rules, otherwise, on_match, architecture)?.try_into()
}
