//! The state that a feed's thread is started with, and that every stage on that thread borrows.

use std::sync::Arc;

use crate::address::Place;
use crate::host::Host;
use crate::options::FeedOptions;
use crate::ring::Ring;
use crate::stop::StopSignal;

/// Everything that a feed's thread works with. It shares the ring and the stop signal with the feed's handle.
pub(crate) struct FeedContext {
    pub place: Place,
    pub options: FeedOptions,
    pub host: Host,
    pub ring: Arc<Ring>,
    pub stop: Arc<StopSignal>,
}
