//! Clients' connections.

use store_protocol::limits::MAX_TENANTS;
use store_protocol::{
    ClientInfo, Id, InvalidTenant, Readiness, Reason, Refusal, Reply, Welcome, micros,
};

use crate::core::Core;
use crate::core::clients::ClientState;
use crate::core::ids::{CallId, SessionId};
use crate::core::objects::TenantId;
use crate::core::prompts::CallHistory;

impl Core {
    /// Takes a new connection, and gives what to tell its caller. It ends with an
    /// [`Event::Closed`](crate::core::Event::Closed).
    pub fn open(&mut self, session: SessionId, caller: &ClientInfo) -> Result<Welcome, Refusal> {
        let invalid = |error: InvalidTenant| Refusal::new(Reason::Malformed, error.to_string());
        let name = caller.tenant.parse().map_err(invalid)?;
        let tenant = self.catalog.tenants.enter(&name).ok_or_else(|| {
            let detail = format!("{MAX_TENANTS} other tenants have objects, connections or quotas");
            Refusal::new(Reason::OverLimit, detail)
        })?;
        self.catalog.tenants[tenant].sessions += 1;
        let home = Some(&*caller.home).filter(|it| !it.is_empty());
        let client = ClientState {
            tenant,
            home: home.unwrap_or_default().into(),
            host: home.map(|it| self.catalog.hosts.add_client(it)),
            history: CallHistory::default(),
            swept_at: Id::default(),
        };
        self.clients.insert(session, client);
        Ok(Welcome {
            guard_micros: micros(self.config.guard),
            renew_micros: micros(self.config.renewal()),
            silence_micros: micros(self.config.donor_timeout),
            is_rebuilding: self.recovery.is_some(),
            evicts_from_disk: self.config.evict_from_disk,
            disk: self.config.disk_grant.clone(),
        })
    }

    pub(super) fn pong(&mut self, call: CallId) {
        let readiness = match self.recovery {
            Some(_) => Readiness::Rebuilding,
            None => Readiness::Ready,
        };
        self.reply(call, Reply::Pong(readiness.into()));
    }

    pub(super) fn forget_client(&mut self, session: SessionId) {
        if let Some(client) = self.clients.remove(&session) {
            self.catalog.tenants[client.tenant].sessions -= 1;
            if let Some(host) = client.host {
                self.catalog.hosts.remove_client(host);
            }
        }
    }

    pub(super) fn tenant_of(&self, session: SessionId) -> TenantId {
        let client = self.clients.get(&session);
        client.map_or_else(TenantId::default, |it| it.tenant)
    }
}
