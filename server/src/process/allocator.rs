//! Keeps the process's resident memory near what it uses.
//!
//! mimalloc is the faster for small blocks. But it keeps large ones with the thread that made them,
//! and rows are made on one thread and freed on another, so under load it holds several times what
//! is in use. Those go to the C library, which can give back all that is free when it is asked to.
//! Asking costs page faults later, so it is done only while the process is past its budget.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use memwal_memory::Accountant;
use memwal_storage::Storage;
use mimalloc::MiMalloc;

pub(crate) use c_library::{map_buffers_singly, tune};

const LARGE_BYTES: usize = 8 << 10;
const MIN_WATCH_INTERVAL: Duration = Duration::from_millis(20);
const MAX_WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// The watcher sleeps for as long as the process would need to reach its budget at this pace.
const MAX_GROWTH_BYTES_PER_MS: usize = 2 << 20;

const HUGE_BYTES: usize = 2 << 20;
/// Below this budget, huge pages are off and large buffers are unmapped when freed, since rounding blocks
/// up or keeping them for reuse could exceed it.
const ROOMY_BUDGET_BYTES: usize = 1 << 30;
/// Of its freed memory, each arena keeps the budget divided by this, since a fresh page costs more than filling it.
const SPARE_SHARE: usize = 64;

static HAS_ROOM_FOR_HUGE_PAGES: AtomicBool = AtomicBool::new(false);

struct BySize;

/// mimalloc is built without huge pages: with them, one touch brings back 2 MiB of freed memory.
#[global_allocator]
static ALLOCATOR: BySize = BySize;

fn for_size(bytes: usize) -> &'static dyn GlobalAlloc {
    if bytes < LARGE_BYTES {
        &MiMalloc
    } else {
        &System
    }
}

/// Asks for huge pages for a large block, which saves page faults and TLB misses.
fn in_huge_pages(block: *mut u8, bytes: usize) -> *mut u8 {
    if bytes >= HUGE_BYTES && !block.is_null() && HAS_ROOM_FOR_HUGE_PAGES.load(Relaxed) {
        c_library::ask_for_huge_pages(block, bytes);
    }
    block
}

// SAFETY: a block's size decides its allocator, and a block that crosses the line is moved.
unsafe impl GlobalAlloc for BySize {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        in_huge_pages(
            unsafe { for_size(layout.size()).alloc(layout) },
            layout.size(),
        )
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        unsafe { for_size(layout.size()).alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unsafe { for_size(layout.size()).dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        unsafe {
            if (layout.size() < LARGE_BYTES) == (bytes < LARGE_BYTES) {
                return for_size(bytes).realloc(block, layout, bytes);
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(bytes, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(bytes));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}

/// From now on, the accountant is told what the process really holds, caches give back what they may no
/// longer borrow, and free memory goes back to the system whenever the process is past its budget.
pub(crate) fn keep_within(memory: Accountant, storage: Storage) -> std::io::Result<()> {
    let budget_bytes = memory.budget_bytes();
    HAS_ROOM_FOR_HUGE_PAGES.store(budget_bytes >= ROOMY_BUDGET_BYTES, Relaxed);
    map_buffers_singly(budget_bytes < ROOMY_BUDGET_BYTES);
    if budget_bytes > ROOMY_BUDGET_BYTES {
        c_library::keep_spare(budget_bytes / SPARE_SHARE);
    }
    let watch = move || {
        loop {
            let mut resident = resident_bytes().unwrap_or(0);
            if resident > budget_bytes {
                // SAFETY: any thread may call it at any time.
                unsafe { libmimalloc_sys::mi_collect(true) };
                c_library::give_back();
                resident = resident_bytes().unwrap_or(0);
            }
            memory.observe(resident);
            storage.resize_caches();
            let spare_ms = budget_bytes.saturating_sub(resident) / MAX_GROWTH_BYTES_PER_MS;
            std::thread::sleep(
                Duration::from_millis(spare_ms as u64)
                    .clamp(MIN_WATCH_INTERVAL, MAX_WATCH_INTERVAL),
            );
        }
    };
    std::thread::Builder::new()
        .name("memwal-memory".into())
        .spawn(watch)
        .map(drop)
}

fn resident_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.split_once("VmRSS:")?.1.split_whitespace().next()?;
    Some(kib.parse::<usize>().ok()? << 10)
}

#[cfg(target_env = "gnu")]
mod c_library {
    use std::ffi::c_int;

    const M_TRIM_THRESHOLD: c_int = -1;
    const M_TOP_PAD: c_int = -2;
    const M_MMAP_THRESHOLD: c_int = -3;
    const M_ARENA_MAX: c_int = -8;
    const MADV_HUGEPAGE: c_int = 14;
    const PAGE_BYTES: usize = 4096;

    unsafe extern "C" {
        safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
        safe fn malloc_trim(spare_bytes: usize) -> c_int;
        fn madvise(start: *mut u8, bytes: usize, advice: c_int) -> c_int;
    }

    /// Few arenas and no mapping for each block, so that freed memory is used again. Call it before
    /// other threads start.
    pub(crate) fn tune() {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        mallopt(M_ARENA_MAX, cores.min(8) as c_int);
        map_buffers_singly(false);
        mallopt(M_TRIM_THRESHOLD, 16 << 20);
    }

    /// While this is on, a freed buffer goes back to the system at once, and a new one costs page faults.
    pub(crate) fn map_buffers_singly(is_on: bool) {
        mallopt(M_MMAP_THRESHOLD, if is_on { 512 << 10 } else { 32 << 20 });
    }

    pub(super) fn keep_spare(bytes: usize) {
        let bytes = bytes.min(1 << 30) as c_int;
        mallopt(M_TRIM_THRESHOLD, bytes);
        mallopt(M_TOP_PAD, bytes);
    }

    pub(super) fn give_back() {
        malloc_trim(0);
    }

    pub(super) fn ask_for_huge_pages(block: *mut u8, bytes: usize) {
        let before = block.addr() % PAGE_BYTES;
        // SAFETY: this advice changes no contents, and a refusal does no harm.
        unsafe { madvise(block.wrapping_sub(before), before + bytes, MADV_HUGEPAGE) };
    }
}

/// musl maps each large block by itself, and so keeps none.
#[cfg(not(target_env = "gnu"))]
mod c_library {
    pub(crate) fn tune() {}
    pub(crate) fn map_buffers_singly(_: bool) {}
    pub(super) fn keep_spare(_: usize) {}
    pub(super) fn give_back() {}
    pub(super) fn ask_for_huge_pages(_: *mut u8, _: usize) {}
}
