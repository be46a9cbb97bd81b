//! Which identifier hears of which connection.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use softrnic_packet::cm::{CommId, ServiceId};
use softrnic_qp::{CmState, Engine};

use super::events::{Mailing, News};
use crate::edge::Outcome;
use crate::host::Host;
use crate::verbs::{Context, Pd, alloc_pd, open_context};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Key {
    Listener(ServiceId),
    Connection(CommId),
}

/// `mailings` is locked after the device, never before.
#[derive(Default)]
pub(crate) struct Registry {
    mailings: Mutex<FxHashMap<Key, Arc<Mailing>>>,
    /// The addresses of the context and the domain that all identifiers share.
    shared: Mutex<Option<[usize; 2]>>,
}

impl Registry {
    pub(crate) fn hear(&self, engine: &mut Engine) {
        while let Some((id, state)) = engine.poll_connection_news() {
            let (key, news) = match (state, engine.terms(id)) {
                (CmState::Requested, Ok(terms)) => (Key::Listener(terms.service), News::Request),
                (CmState::Established | CmState::Ended(_), _) => {
                    (Key::Connection(id), News::Change(state))
                }
                _ => continue,
            };
            if let Some(mailing) = self.mailings.lock().get(&key) {
                mailing.send(news);
            }
        }
    }

    pub(super) fn add(&self, key: Key, mailing: &Arc<Mailing>) {
        self.mailings.lock().insert(key, Arc::clone(mailing));
    }

    pub(super) fn remove(&self, key: Key) {
        self.mailings.lock().remove(&key);
    }

    pub(crate) fn close_all(&self, engine: &mut Engine) {
        for key in std::mem::take(&mut *self.mailings.lock()).into_keys() {
            if let Key::Connection(id) = key {
                engine.close(id);
            }
        }
    }
}

/// They last as long as the process.
pub(super) fn context_and_domain(host: &'static Host) -> Outcome<(&'static Context, &'static Pd)> {
    let mut shared = host.connections.shared.lock();
    let [context, pd] = match *shared {
        Some(both) => both,
        None => {
            let context = open_context(host)?;
            // SAFETY: it has just been made.
            let pd = alloc_pd(unsafe { &*context })?;
            *shared.insert([context.expose_provenance(), pd.expose_provenance()])
        }
    };
    // SAFETY: neither is ever freed.
    Ok(unsafe {
        (&*std::ptr::with_exposed_provenance(context), &*std::ptr::with_exposed_provenance(pd))
    })
}
