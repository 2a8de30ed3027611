//! A simulated process. It stops by having its calls to storage stand still, so that it never gets
//! to clean up, and it meets its faults there.

use std::sync::Arc;

use memwal_memory::Accountant;
use memwal_storage::Storage;
use object_store::path::Path;
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use crate::disk::{Disk, dir_of};
use crate::faults::{Call, Fault, Moment};
use crate::store::Store;
use crate::world::World;

const LONGEST_CALL: std::time::Duration = std::time::Duration::from_millis(10);
/// The budget of which Lance's caches get their part.
const CACHE_BUDGET_BYTES: usize = 128 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Life {
    Running,
    Paused,
    Dead,
}

pub(crate) struct Process {
    pub(crate) name: String,
    pub(crate) world: Arc<World>,
    life: watch::Sender<Life>,
    traps: Mutex<Vec<Trap>>,
}

struct Trap {
    call: Call,
    part_of_path: &'static str,
    fault: Fault,
    sprung: oneshot::Sender<()>,
}

impl std::fmt::Debug for Process {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

impl Process {
    pub(crate) fn start(world: &Arc<World>, role: &str) -> Arc<Self> {
        let mut processes = world.processes.lock();
        let process = Arc::new(Self {
            name: format!("{role} {}", processes.len()),
            world: world.clone(),
            life: watch::Sender::new(Life::Running),
            traps: Mutex::default(),
        });
        processes.push(process.clone());
        world.note(&process.name, "starts");
        process
    }

    pub(crate) fn storage(self: &Arc<Self>) -> Storage {
        Storage::on(
            Arc::new(Store::Faulty(self.clone())),
            &Accountant::new(CACHE_BUDGET_BYTES),
        )
    }

    pub(crate) fn life(&self) -> Life {
        *self.life.borrow()
    }

    pub(crate) fn set(&self, life: Life) {
        if self.life() != Life::Dead && self.life() != life {
            self.world.note(&self.name, format_args!("is {life:?}"));
            self.life.send_replace(life);
        }
    }

    pub(crate) async fn until(&self, wanted: Life) {
        self.life
            .subscribe()
            .wait_for(|life| *life == wanted)
            .await
            .ok();
    }

    /// The next such call meets `fault`. The receiver hears when it takes effect.
    pub(crate) fn trap(
        &self,
        call: Call,
        part_of_path: &'static str,
        fault: Fault,
    ) -> oneshot::Receiver<()> {
        let (sprung, waiting) = oneshot::channel();
        self.traps.lock().push(Trap {
            call,
            part_of_path,
            fault,
            sprung,
        });
        waiting
    }

    pub(crate) fn has_unsprung_trap(&self) -> bool {
        !self.traps.lock().is_empty()
    }

    pub(crate) fn spring_trap(&self, call: Call, path: &Path) -> Option<Fault> {
        let mut traps = self.traps.lock();
        let fits = |trap: &Trap| trap.call == call && path.as_ref().contains(trap.part_of_path);
        let position = traps.iter().position(fits)?;
        let trap = traps.remove(position);
        tokio::spawn(async move {
            tokio::time::sleep(LONGEST_CALL).await;
            trap.sprung.send(())
        });
        Some(trap.fault)
    }

    /// Like a real call, it goes on if the caller stops waiting.
    pub(crate) async fn call<T: Send + 'static>(
        self: &Arc<Self>,
        call: Call,
        path: &Path,
        effect: impl FnOnce(&mut Disk) -> object_store::Result<T> + Send + 'static,
    ) -> object_store::Result<T> {
        self.until(Life::Running).await;
        let (this, path, fault) = (
            self.clone(),
            path.clone(),
            self.world.fault_for(self, call, path),
        );
        match fault {
            Some(Fault::Panic) => std::panic::resume_unwind(Box::new("an injected panic")),
            Some(Fault::LandLate(wait)) => {
                tokio::spawn(async move {
                    tokio::time::sleep(wait).await;
                    let mut disk = this.world.disk.lock();
                    drop(effect(&mut disk));
                    disk.sync(&dir_of(&path));
                });
                Err(injected())
            }
            _ => tokio::spawn(this.carry_out(call, path, fault, effect)).await?,
        }
    }

    async fn carry_out<T>(
        self: Arc<Self>,
        call: Call,
        path: Path,
        fault: Option<Fault>,
        effect: impl FnOnce(&mut Disk) -> object_store::Result<T>,
    ) -> object_store::Result<T> {
        let world = &self.world;
        if let Some(Fault::Slow(wait)) = fault {
            tokio::time::sleep(wait).await;
        }
        world.wait(1..4).await;
        self.pass(Moment::Before, fault).await?;
        let outcome = effect(&mut world.disk.lock());
        let sync = || world.disk.lock().sync(&dir_of(&path));
        if world.is_bucket {
            sync();
        }
        let needs_sync = call == Call::Put && outcome.is_ok() && !world.is_bucket;
        if needs_sync {
            world.wait(1..4).await;
        }
        self.pass(Moment::Unsynced, fault).await?;
        if needs_sync {
            sync();
        }
        self.pass(Moment::After, fault).await?;
        outcome
    }

    async fn pass(&self, moment: Moment, fault: Option<Fault>) -> object_store::Result<()> {
        self.until(Life::Running).await;
        match fault {
            Some(Fault::Fail(at)) if at == moment => return Err(injected()),
            Some(Fault::Crash(at)) if at == moment => self.set(Life::Dead),
            Some(Fault::Pause(at)) if at == moment => self.set(Life::Paused),
            Some(Fault::PowerLoss(at)) if at == moment => self.world.lose_power(),
            _ => {}
        }
        self.until(Life::Running).await;
        Ok(())
    }
}

fn injected() -> object_store::Error {
    object_store::Error::Generic {
        store: "simulated",
        source: "an injected failure".into(),
    }
}
