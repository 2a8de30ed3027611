//! Makes a run depend on its seed alone. A process does one run.
//!
//! Lance reads the clock and draws file names by itself, so time and randomness are injected below
//! it: this program defines the C library's `clock_gettime` and `getrandom`. All tasks share one
//! thread, whose clock jumps to the next timer whenever none of them can go on.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_uint};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Duration;

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// In 2033. The kernel's own monotonic clock never gets there, so no timed wait of a thread ends.
const START: Duration = Duration::from_secs(2_000_000_000);

const REAL_TIME_LIMIT: Duration = Duration::from_secs(120);

static SEED: AtomicU64 = AtomicU64::new(0);
static SKIPPED_SECONDS: AtomicU64 = AtomicU64::new(0);
static ELAPSED_NANOS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static DRAWS: Cell<u64> = const { Cell::new(0) };
}

#[repr(C)]
struct Timespec {
    seconds: i64,
    nanos: i64,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(_clock: c_int, time: *mut Timespec) -> c_int {
    let now = START + elapsed() + Duration::from_secs(SKIPPED_SECONDS.load(Relaxed));
    let now = Timespec {
        seconds: now.as_secs() as i64,
        nanos: now.subsec_nanos().into(),
    };
    // SAFETY: the caller passes room for one, as POSIX requires.
    unsafe { time.write(now) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, length: usize, _flags: c_uint) -> isize {
    for index in 0..length {
        let draw = DRAWS.replace(DRAWS.get() + 1);
        let byte = xxh3_64_with_seed(&draw.to_le_bytes(), SEED.load(Relaxed)) as u8;
        // SAFETY: the caller passes room for `length` bytes.
        unsafe { buffer.add(index).write(byte) };
    }
    length as isize
}

/// Simulated time since the run began.
pub(crate) fn elapsed() -> Duration {
    Duration::from_nanos(ELAPSED_NANOS.load(Relaxed))
}

/// Sets the clock forward, without firing a timer.
pub(crate) fn skip(time: Duration) {
    SKIPPED_SECONDS.fetch_add(time.as_secs(), Relaxed);
}

/// Ties this thread, and whatever it starts, to the nth core that it may use. Lance and DataFusion
/// divide their work by the number of cores, which must not differ between machines.
pub(crate) fn stay_on_core(nth: usize) -> std::io::Result<()> {
    unsafe extern "C" {
        fn sched_getaffinity(thread: c_int, size: usize, cores: *mut [u64; 16]) -> c_int;
        fn sched_setaffinity(thread: c_int, size: usize, cores: *const [u64; 16]) -> c_int;
    }
    let check = |status| {
        if status == 0 {
            Ok(())
        } else {
            Err(std::io::Error::last_os_error())
        }
    };
    let (mut allowed, mut chosen) = ([0; 16], [0; 16]);
    // SAFETY: the size is that of the set.
    check(unsafe { sched_getaffinity(0, size_of_val(&allowed), &mut allowed) })?;
    if let Some(core) = (0..1024)
        .filter(|core| allowed[core / 64] >> (core % 64) & 1 == 1)
        .nth(nth)
    {
        chosen[core / 64] = 1 << (core % 64);
    }
    // SAFETY: likewise.
    check(unsafe { sched_setaffinity(0, size_of_val(&chosen), &chosen) })
}

/// Call it while the process has one thread.
pub(crate) fn run<T>(seed: u64, work: impl Future<Output = T>) -> std::io::Result<T> {
    stay_on_core(0)?;
    SEED.store(seed, Relaxed);
    // Other threads count from 0, and must not repeat this one's draws.
    DRAWS.set(1 << 63);
    for (name, value) in [("LANCE_CPU_THREADS", "1"), ("TOKIO_WORKER_THREADS", "1")] {
        // SAFETY: nobody else is reading the environment.
        unsafe { std::env::set_var(name, value) };
    }
    std::thread::spawn(move || {
        std::thread::sleep(REAL_TIME_LIMIT);
        eprintln!("FAILED: seed {seed}: a thread is stuck");
        std::process::exit(1)
    });
    let (began, held) = (tokio::time::Instant::now(), Mutex::new(hold_cpu_pool()));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .on_thread_park(move || {
            let mut held = held.lock();
            held.send(()).ok();
            *held = hold_cpu_pool();
        })
        .on_thread_unpark(move || ELAPSED_NANOS.store(began.elapsed().as_nanos() as u64, Relaxed))
        .build()?;
    let outcome = runtime.block_on(work);
    // The tasks of crashed servers never end, and must not run their clean-up.
    std::mem::forget(runtime);
    Ok(outcome)
}

/// Lance computes on a pool of its own. This waits for all that is queued there, and then occupies
/// its one thread until told to let go, so that the pool works only while every task waits.
fn hold_cpu_pool() -> mpsc::Sender<()> {
    let ((release, released), (arrive, arrived)) = (mpsc::channel(), mpsc::channel());
    drop(lance_core::utils::tokio::spawn_cpu(move || {
        arrive.send(()).ok();
        released.recv()
    }));
    arrived.recv().ok();
    release
}
