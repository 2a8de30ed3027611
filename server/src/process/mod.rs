//! What concerns the whole process: its allocator, environment, log and exit code.

pub(crate) mod allocator;
pub(crate) mod environment;
pub(crate) mod exit;
pub(crate) mod logging;
pub(crate) mod machine;
pub(crate) mod recent;
