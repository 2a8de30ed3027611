//! Settings of Lance that it takes only from the environment.
#![allow(unsafe_code)]

/// # Safety
/// No other thread may exist yet. A variable that the user has set keeps its value.
pub(crate) unsafe fn configure() {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let settings = [
        // Lance leaves two cores out of its pool, which is all but one thread on a small machine.
        ("LANCE_CPU_THREADS", cores),
        // Its defaults hide the latency of a bucket, at the price of hundreds of megabytes in a compaction.
        ("LANCE_IO_THREADS", 8),
        ("LANCE_UPLOAD_CONCURRENCY", 2),
        ("LANCE_DEFAULT_FRAGMENT_READAHEAD", 2),
    ];
    for (name, value) in settings {
        if std::env::var_os(name).is_none() {
            // SAFETY: nobody else is reading the environment.
            unsafe { std::env::set_var(name, value.to_string()) };
        }
    }
}
