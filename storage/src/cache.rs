//! Lance's caches and our own, which grow and shrink with what the memory accountant leaves them.

use std::any::{Any, TypeId};
use std::pin::Pin;
use std::sync::Arc;

use async_trait::async_trait;
use lance::session::{CacheSpec, Session};
use lance_core::cache::{CacheBackend, CacheCodec, CacheEntry, InternalCacheKey};
use memwal_memory::{Accountant, Charge, Pool, PoolName};
use parking_lot::Mutex;
use quick_cache::{DefaultHashBuilder, OptionsBuilder, Weighter, sync};
use uuid::Uuid;

/// Only sizes the list of recently evicted keys.
const TYPICAL_ENTRY_BYTES: usize = 256 << 10;
/// What the cache itself takes for an entry.
const OVERHEAD_BYTES: usize = 128;

/// The caches that all Lance sessions of a [`crate::Storage`] share.
#[derive(Debug)]
pub(crate) struct Caches {
    indexes: Arc<Cache>,
    metadata: Arc<Cache>,
}

struct Cache {
    entries: sync::Cache<Key, Weighed, ByBytes>,
    charge: Mutex<Charge>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    /// The id of a session, and Lance's key.
    Lance(Uuid, InternalCacheKey),
    Derived(TypeId, String),
}

type Weighed = (CacheEntry, usize);

#[derive(Clone)]
struct ByBytes;

/// The entries of one session.
#[derive(Debug)]
struct SessionCache {
    cache: Arc<Cache>,
    session: Uuid,
}

/// What we derive from rows that never change, such as their words. It shares the memory of Lance's
/// indexes. A key must name those rows, and all else that the value depends on.
#[derive(Clone, Debug)]
pub struct DerivedCache(Arc<Cache>);

impl DerivedCache {
    pub fn get<T: Any + Send + Sync>(&self, key: String) -> Option<Arc<T>> {
        let (entry, _) = self.0.entries.get(&Key::Derived(TypeId::of::<T>(), key))?;
        entry.downcast().ok()
    }

    /// `load` gives the value and its size in bytes.
    pub async fn get_or_load<T: Any + Send + Sync, E>(
        &self,
        key: String,
        load: impl Future<Output = Result<(T, usize), E>>,
    ) -> Result<Arc<T>, E> {
        let load = async {
            load.await
                .map(|(value, bytes)| (Arc::new(value) as CacheEntry, bytes))
        };
        let (entry, _) = self
            .0
            .get_or_load(&Key::Derived(TypeId::of::<T>(), key), load)
            .await?;
        Ok(entry
            .downcast()
            .unwrap_or_else(|_| unreachable!("the key names the type")))
    }

    /// The most that one task should cache, in one value or in many. More would push too much else out.
    pub fn allowance_bytes(&self) -> usize {
        self.0.charge.lock().pool().limit_bytes() / 8
    }
}

impl Caches {
    pub(crate) fn new(memory: &Accountant) -> Self {
        Self {
            indexes: Cache::new(&memory.pool(PoolName::IndexCache)).into(),
            metadata: Cache::new(&memory.pool(PoolName::MetadataCache)).into(),
        }
    }

    /// A session that sees nothing of what earlier ones have cached.
    pub(crate) fn new_session(&self) -> Arc<Session> {
        let session = Uuid::new_v4();
        let [indexes, metadata] = [&self.indexes, &self.metadata].map(|cache| {
            let cache = cache.clone();
            CacheSpec::Backend(Arc::new(SessionCache { cache, session }))
        });
        Session::with_cache_backends(indexes, metadata, Arc::default()).into()
    }

    pub(crate) fn derived(&self) -> DerivedCache {
        DerivedCache(self.indexes.clone())
    }

    pub(crate) fn clear(&self) {
        self.indexes.entries.clear();
        self.metadata.entries.clear();
        self.resize();
    }

    pub(crate) fn resize(&self) {
        self.indexes.resize();
        self.metadata.resize();
    }
}

impl Cache {
    fn new(pool: &Pool) -> Self {
        // An entry must fit in its shard, and one partition of an index can be large.
        let options = OptionsBuilder::new()
            .estimated_items_capacity(1 + pool.ceiling_bytes() / TYPICAL_ENTRY_BYTES)
            .weight_capacity(pool.share_bytes() as u64)
            .shards(1)
            .build();
        let Ok(options) = options else {
            unreachable!("both capacities are given");
        };
        let (hasher, lifecycle) = (DefaultHashBuilder::default(), Default::default());
        Self {
            entries: sync::Cache::with_options(options, ByBytes, hasher, lifecycle),
            charge: pool.charge(0).into(),
        }
    }

    /// Evicts down to the pool's present limit, or makes room up to it.
    fn resize(&self) {
        let mut charge = self.charge.lock();
        let limit = charge.pool().limit_bytes() as u64;
        if limit != self.entries.capacity() {
            self.entries.set_capacity(limit);
        }
        charge.set(self.entries.weight() as usize);
    }

    /// Concurrent callers share one load of a missing entry. Also returns whether the entry was cached.
    async fn get_or_load<E>(
        &self,
        key: &Key,
        load: impl Future<Output = Result<Weighed, E>>,
    ) -> Result<(CacheEntry, bool), E> {
        match self.entries.get_value_or_guard_async(key).await {
            Ok((entry, _)) => Ok((entry, true)),
            Err(vacancy) => {
                let (entry, bytes) = load.await?;
                self.admit(|| drop(vacancy.insert((entry.clone(), bytes))));
                Ok((entry, false))
            }
        }
    }

    fn admit(&self, insert: impl FnOnce()) {
        self.resize();
        insert();
        self.charge.lock().set(self.entries.weight() as usize);
    }
}

impl Weighter<Key, Weighed> for ByBytes {
    fn weight(&self, _: &Key, (_, bytes): &Weighed) -> u64 {
        bytes.saturating_add(OVERHEAD_BYTES) as u64
    }
}

impl std::fmt::Debug for Cache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Cache of {} entries", self.entries.len())
    }
}

#[async_trait]
impl CacheBackend for SessionCache {
    async fn get_resident(&self, key: &InternalCacheKey) -> Option<CacheEntry> {
        let (entry, _) = self.cache.entries.get(&Key::Lance(self.session, *key))?;
        Some(entry)
    }

    async fn get(&self, key: &InternalCacheKey, _: Option<CacheCodec>) -> Option<CacheEntry> {
        self.get_resident(key).await
    }

    async fn insert(
        &self,
        key: &InternalCacheKey,
        entry: CacheEntry,
        bytes: usize,
        _: Option<CacheCodec>,
    ) {
        let (entries, key) = (&self.cache.entries, Key::Lance(self.session, *key));
        self.cache.admit(|| entries.insert(key, (entry, bytes)));
    }

    async fn get_or_insert<'a>(
        &self,
        key: &InternalCacheKey,
        loader: Pin<Box<dyn Future<Output = lance::Result<Weighed>> + Send + 'a>>,
        _: Option<CacheCodec>,
    ) -> lance::Result<(CacheEntry, bool)> {
        let key = Key::Lance(self.session, *key);
        self.cache.get_or_load(&key, loader).await
    }

    async fn clear(&self) {
        self.cache
            .entries
            .retain(|key, _| !matches!(key, Key::Lance(session, _) if *session == self.session));
        self.cache.resize();
    }

    async fn num_entries(&self) -> usize {
        self.cache.entries.len()
    }

    async fn size_bytes(&self) -> usize {
        self.cache.entries.weight() as usize
    }

    fn capacity_bytes(&self) -> Option<usize> {
        Some(self.cache.charge.lock().pool().limit_bytes())
    }
}
