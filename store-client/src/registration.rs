//! Memory of the client's own that transfers can use.

use std::slice;

use tokio::runtime::Handle;
use transfer_engine::{Access, Buffer, Engine, Region, Result};

/// Unregisters a region when dropped.
pub(crate) struct Registration {
    engine: Engine,
    runtime: Handle,
    region: Region,
}

impl Registration {
    /// Registers `len` new, zeroed bytes with `engine`.
    pub(crate) async fn allocate(
        engine: &Engine,
        runtime: &Handle,
        len: usize,
    ) -> Result<(Self, Buffer)> {
        let buffer = Buffer::allocate(len, Access::Local)?;
        Ok((Self::new(engine, runtime, buffer.region()).await?, buffer))
    }

    pub(crate) async fn new(engine: &Engine, runtime: &Handle, region: &Region) -> Result<Self> {
        // Made first, since a registration that is dropped halfway still has to be undone.
        let this = Self {
            engine: engine.clone(),
            runtime: runtime.clone(),
            region: region.clone(),
        };
        this.engine.register(slice::from_ref(&this.region)).await?;
        Ok(this)
    }

    pub(crate) fn len(&self) -> usize {
        self.region.len()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let (engine, region) = (self.engine.clone(), self.region.clone());
        // It fails only if the engine has let go of the memory already, or never had it.
        (self.runtime).spawn(async move { engine.unregister(&[region]).await });
    }
}
