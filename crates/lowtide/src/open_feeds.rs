//! The feeds that a runtime must close before it lets go of its device.

use std::sync::{Arc, Mutex};

use lowtide_os::{fork, lock};

#[derive(Default)]
pub(crate) struct OpenFeeds(Mutex<FeedList>);

#[derive(Clone, Default)]
pub(crate) struct FeedList {
    pub feeds: Vec<Arc<lowtide_video::Feed>>,
    pub groups: Vec<Arc<lowtide_video::Group>>,
    /// The runtime is closing, and takes no more.
    pub is_closed: bool,
}

impl OpenFeeds {
    pub fn is_empty(&self) -> bool {
        self.with(|list| list.feeds.is_empty())
    }

    /// Closing joins each feed's thread, which may itself be waiting for a fork to end. So the feeds are closed from a
    /// copy of the list, while this thread holds up no fork.
    pub fn close(&self) {
        let list = self.with(|list| {
            list.is_closed = true;
            list.clone()
        });
        list.feeds.iter().for_each(|feed| feed.close());
        list.groups.iter().for_each(|group| group.close());
        self.with(|list| (list.feeds, list.groups) = (Vec::new(), Vec::new()));
    }

    /// Runs `body` on the locked list. A fork waits meanwhile, so that no child inherits the lock shut.
    pub fn with<T>(&self, body: impl FnOnce(&mut FeedList) -> T) -> T {
        let _inside = fork::enter();
        body(&mut lock(&self.0))
    }
}

impl FeedList {
    /// `wanted`, or that with a number after it, since two feeds of one source are still two owners in a report.
    pub fn unused_name(&self, wanted: &str) -> Arc<str> {
        let (mut name, mut number) = (wanted.to_owned(), 1);
        while self.feeds.iter().any(|feed| **feed.name() == name) {
            number += 1;
            name = format!("{wanted} #{number}");
        }
        name.into()
    }
}
