//! The handlers of `/api/v1`.

pub(crate) mod blobs;
pub(crate) mod changes;
pub(crate) mod history;
pub(crate) mod monitoring;
pub(crate) mod nodes;
pub(crate) mod reads;
pub(crate) mod rows;
pub(crate) mod sources;
pub(crate) mod tables;
