//! Settings of the whole process, which its libraries offer no safe call for.
#![allow(unsafe_code)]

/// Built without huge pages: with them, one touch brings back 2 MiB of freed memory, and a steady
/// load comes to hold several times what it uses.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// `mi_option_purge_delay` in mimalloc's header.
const PURGE_DELAY: libmimalloc_sys::mi_option_t = 15;
/// The default of a second keeps hundreds of megabytes after every compaction. With no delay at
/// all, page faults cost a quarter of the throughput.
const PURGE_DELAY_MS: std::ffi::c_long = 100;

/// # Safety
/// No other thread may exist yet. A variable that the user has set is left to decide.
pub(crate) unsafe fn configure() {
    if std::env::var_os("MIMALLOC_PURGE_DELAY").is_none() {
        // SAFETY: nobody else is using the allocator's options.
        unsafe { libmimalloc_sys::mi_option_set(PURGE_DELAY, PURGE_DELAY_MS) };
    }
    // Lance leaves two cores out of its pool, which is all but one thread on a small machine.
    if std::env::var_os("LANCE_CPU_THREADS").is_none() {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // SAFETY: nobody else is reading the environment.
        unsafe { std::env::set_var("LANCE_CPU_THREADS", cores.to_string()) };
    }
}
