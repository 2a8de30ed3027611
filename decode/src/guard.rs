//! Arrow's and Parquet's readers panic on some malformed input. Here that becomes an error.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

thread_local! {
    static IS_GUARDED: Cell<bool> = const { Cell::new(false) };
}

/// `None` if `read` panicked.
pub fn guarded<T>(read: impl FnOnce() -> T) -> Option<T> {
    let outer = IS_GUARDED.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(read));
    IS_GUARDED.set(outer);
    outcome.ok()
}

/// Keeps the panics that become errors out of the process's log. Others are reported as before.
pub fn silence_caught_panics() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if !IS_GUARDED.get() {
            report(panic);
        }
    }));
}
