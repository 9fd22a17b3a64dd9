//! Marks a thread while it runs a caller's closure under a stack's lock, so that a socket call from
//! there fails instead of waiting for ever.

use std::cell::Cell;

use crate::error::Error;

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Runs a caller's `closure` with the mark set.
pub(crate) fn call<T>(closure: impl FnOnce() -> T) -> T {
    struct Unmark;
    impl Drop for Unmark {
        fn drop(&mut self) {
            INSIDE.set(false);
        }
    }
    INSIDE.set(true);
    let _unmark = Unmark;
    closure()
}

pub(crate) fn check_outside() -> Result<(), Error> {
    match INSIDE.get() {
        true => Err(Error::InsideClosure),
        false => Ok(()),
    }
}
