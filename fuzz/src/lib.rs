//! What the fuzz targets share. `run.sh` runs them.

pub mod case;
pub mod model;
pub mod mutate;
mod watch;

pub use watch::watch;
