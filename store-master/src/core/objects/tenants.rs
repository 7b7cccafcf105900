//! The tenants that the master knows, their quotas, and what each has stored and been served.

use std::hash::BuildHasher;
use std::ops;

use foldhash::quality::FixedState;
use hashbrown::HashMap;
use store_protocol::limits::MAX_TENANTS;
use store_protocol::{Blocks, Tenant, TenantReport};

use crate::Quotas;

/// The gets in a row that it takes to change what a tenant is known for.
const MAX_HABIT: i8 = 16;

pub(crate) struct Tenants {
    /// The default tenant's is the first.
    accounts: Vec<Account>,
    by_name: HashMap<Tenant, TenantId>,
    /// The sum of the quotas, if the master has quotas.
    promised_bytes: Option<u128>,
    /// The memory that there is to share.
    pub(crate) capacity: u64,
}

/// A tenant's place among the [`Tenants`], reused once nothing refers to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct TenantId {
    at: u16,
    /// From its name. Hashes of its keys take this and not its place, since they may outlast that.
    salt: u32,
}

/// A key, and whose it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Key<'a> {
    pub(crate) tenant: TenantId,
    pub(crate) bytes: &'a [u8],
}

#[derive(Default)]
pub(crate) struct Account {
    pub(crate) name: Tenant,
    pub(crate) sessions: usize,
    pub(crate) keys: u64,
    pub(crate) charged_bytes: u64,
    /// The parts of that which could be evicted now, and which leases and pins keep.
    pub(crate) evictable_bytes: u64,
    pub(crate) kept_bytes: u64,
    pub(crate) quota: Option<u64>,
    pub(crate) refused_keys: u64,
    pub(crate) quota_evicted_bytes: u64,
    pub(crate) blocks: Blocks,
    /// The blocks that were found behind a miss, less those that were got all the same, since the
    /// last were counted.
    pub(crate) stranded: i64,
    /// Rises with each get that follows a lookup of its keys, and falls with any other.
    habit: i8,
}

impl TenantId {
    pub(crate) fn key(self, bytes: &[u8]) -> Key<'_> {
        Key {
            tenant: self,
            bytes,
        }
    }

    /// Equal for the ids that one name has had, and seldom for others.
    pub(crate) fn salt(self) -> u32 {
        self.salt
    }

    pub(crate) fn position(self) -> usize {
        self.at.into()
    }
}

impl Tenants {
    pub(crate) fn new(quotas: Option<&Quotas>) -> Self {
        let mut tenants = Self {
            accounts: vec![Account::default()],
            by_name: HashMap::from([(Tenant::default(), TenantId::default())]),
            promised_bytes: quotas.map(|_| 0),
            capacity: 0,
        };
        quotas.into_iter().for_each(|it| tenants.set_quotas(it));
        tenants
    }

    pub(crate) fn find(&self, name: &Tenant) -> Option<TenantId> {
        self.by_name.get(name).copied()
    }

    /// Finds or makes a tenant's account, unless there are too many in use.
    pub(crate) fn enter(&mut self, name: &Tenant) -> Option<TenantId> {
        if let Some(known) = self.find(name) {
            return Some(known);
        }
        let account = Account {
            name: name.clone(),
            ..Account::default()
        };
        let mut at = self.accounts.len();
        if at < MAX_TENANTS {
            self.accounts.push(account);
        } else {
            at = self.accounts.iter().position(Account::is_unused)?;
            let unused = std::mem::replace(&mut self.accounts[at], account);
            self.by_name.remove(&unused.name);
        }
        let id = TenantId {
            at: at as u16,
            salt: FixedState::default().hash_one(name.name()) as u32,
        };
        self.by_name.insert(name.clone(), id);
        Some(id)
    }

    pub(crate) fn has_quotas(&self) -> bool {
        self.promised_bytes.is_some()
    }

    /// Replaces all the quotas.
    pub(crate) fn set_quotas(&mut self, quotas: &Quotas) {
        for account in &mut self.accounts {
            account.quota = quotas.get(&account.name).copied();
        }
        for (name, &bytes) in quotas {
            match self.enter(name) {
                Some(id) => self[id].quota = Some(bytes),
                None => {
                    tracing::error!(tenant = ?name.name(), "too many tenants for this one's quota")
                }
            }
        }
        self.promised_bytes = Some(quotas.values().map(|&it| u128::from(it)).sum());
    }

    /// What `tenant` may be charged.
    pub(crate) fn effective_quota(&self, tenant: TenantId) -> u64 {
        self.share_of(&self[tenant])
    }

    pub(crate) fn overdrawn(&self) -> Vec<TenantId> {
        let ids = self.accounts.iter().filter(|it| it.is_overdrawn());
        ids.filter_map(|it| self.find(&it.name)).collect()
    }

    pub(crate) fn report(&self) -> Vec<TenantReport> {
        let has_news = |it: &&Account| {
            it.keys + it.refused_keys + it.blocks.needed() > 0 || it.quota.is_some()
        };
        let describe = |account: &Account| {
            let mut entry = TenantReport::default();
            entry.name = account.name.to_string();
            entry.keys = account.keys;
            entry.charged_bytes = account.charged_bytes;
            entry.requested_quota_bytes = account.quota;
            entry.effective_quota_bytes = self.share_of(account);
            entry.refused_keys = account.refused_keys;
            entry.quota_evicted_bytes = account.quota_evicted_bytes;
            entry.blocks = account.blocks;
            entry
        };
        let mut entries = Vec::from_iter(self.accounts.iter().filter(has_news).map(describe));
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        entries
    }

    /// Quotas that promise more than there is shrink alike, so that no tenant evicts another.
    fn share_of(&self, account: &Account) -> u64 {
        let (quota, capacity) = (account.quota.unwrap_or(0), u128::from(self.capacity));
        match self.promised_bytes.filter(|&it| it > capacity) {
            Some(promised) => (u128::from(quota) * capacity / promised) as u64,
            None => quota,
        }
    }
}

impl Account {
    pub(crate) fn note_get(&mut self, follows_lookup: bool) {
        let step = if follows_lookup { 1 } else { -1 };
        self.habit = (self.habit + step).clamp(-MAX_HABIT, MAX_HABIT);
    }

    /// Whether its clients ask before they get, and so never count on a put to have lasted.
    pub(crate) fn asks_first(&self) -> bool {
        self.habit > 0
    }

    /// Its charge, less what writers and readers hold for a moment.
    pub(crate) fn finished_bytes(&self) -> u64 {
        self.evictable_bytes + self.kept_bytes
    }

    /// Whether it holds more than the quota that it was given.
    pub(crate) fn is_overdrawn(&self) -> bool {
        self.quota
            .is_some_and(|quota| self.finished_bytes() > quota)
    }

    fn is_unused(&self) -> bool {
        !self.name.is_default() && self.sessions == 0 && self.keys == 0 && self.quota.is_none()
    }
}

impl ops::Index<TenantId> for Tenants {
    type Output = Account;

    fn index(&self, id: TenantId) -> &Account {
        &self.accounts[id.position()]
    }
}

impl ops::IndexMut<TenantId> for Tenants {
    fn index_mut(&mut self, id: TenantId) -> &mut Account {
        &mut self.accounts[id.position()]
    }
}
