//! Mooncake's messages: an empty topic, a sequence number, and events in MessagePack.

use std::time::Duration;

use serde::Serialize;

use super::zmtp;
use crate::KvEvents;
use crate::core::{Change, ChangePage, Medium};

const MAX_MESSAGE_EVENTS: usize = 64;

/// Numbers the messages and the events of one connection.
#[derive(Default)]
pub(super) struct Encoder {
    sequence: u64,
    event_id: u64,
}

#[derive(Default)]
pub(super) struct Encoded {
    pub(super) bytes: Vec<u8>,
    pub(super) messages: u64,
    pub(super) events: u64,
}

#[derive(Serialize)]
struct Event<'a> {
    event_id: u64,
    timestamp: u64,
    event_type: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    object_key: Option<&'a str>,
    tenant_id: &'a str,
    backend_id: &'a str,
    group_id: Option<&'a str>,
    medium: &'static str,
    seq_hashes: Vec<u64>,
    base_block_idx: Option<u32>,
    model_name: Option<&'a str>,
    block_size: Option<u32>,
    additional_salt: Option<&'a str>,
    lora_name: Option<&'a str>,
    dp_rank: Option<u32>,
    /// This and its like are nil or absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    parent_hash: Option<()>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<()>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    legacy_type: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    block_hashes: Option<Vec<i64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parent_block_hash: Option<()>,
}

impl Encoder {
    /// The messages of a page. If `is_idle` there is at least one.
    ///
    /// Routers forget everything at a number that does not follow the last, which is how a page
    /// starts over. But Dynamo drops a message whose number is the same as the last. So number 1
    /// never has an event: a router that drops it has had nothing since it last forgot.
    pub(super) fn encode(
        &mut self,
        settings: &KvEvents,
        page: &ChangePage,
        since_1970: Duration,
        is_idle: bool,
    ) -> Encoded {
        let timestamp = since_1970.as_millis() as u64;
        let events = page.changes.iter();
        let events = events.filter_map(|it| self.event(settings, it, timestamp));
        let events: Vec<_> = events.collect();

        self.sequence += u64::from(page.starts_over && self.sequence > 0);
        let empty = (page.starts_over || is_idle).then_some(&[][..]);
        let mut encoded = Encoded::default();
        for events in empty.into_iter().chain(events.chunks(MAX_MESSAGE_EVENTS)) {
            self.sequence += 1;
            let batch = (timestamp, events, settings.dp_rank.unwrap_or(0));
            let batch = rmp_serde::to_vec_named(&batch).expect("it is plain data");
            let frames = [&[][..], &self.sequence.to_be_bytes(), &batch];
            zmtp::put_message(&mut encoded.bytes, &frames);
            encoded.messages += 1;
            encoded.events += events.len() as u64;
        }
        encoded
    }

    /// None if no field could name the key. A string that is not UTF-8 would spoil its message.
    fn event<'a>(
        &mut self,
        settings: &'a KvEvents,
        change: &'a Change,
        timestamp: u64,
    ) -> Option<Event<'a>> {
        let (subject, is_stored) = (&change.subject, change.is_stored);
        let key = str::from_utf8(&subject.key).ok()?;
        let hash = number_in(key);
        if hash.is_none() && !settings.emit_object_key {
            return None;
        }
        let (event_type, legacy_type) = match is_stored {
            true => ("stored", "BlockStored"),
            false => ("removed", "BlockRemoved"),
        };
        let is_legacy = settings.emit_legacy_compat;
        self.event_id += 1;
        Some(Event {
            event_id: self.event_id,
            timestamp,
            event_type,
            object_key: settings.emit_object_key.then_some(key),
            tenant_id: subject.tenant.name(),
            backend_id: &settings.backend_id,
            group_id: (subject.group.as_deref()).and_then(|it| str::from_utf8(it).ok()),
            medium: match change.medium {
                Medium::Memory => "cpu",
                Medium::Disk => "disk",
            },
            seq_hashes: Vec::from_iter(hash),
            base_block_idx: is_stored.then_some(0),
            model_name: settings.model_name.as_deref(),
            block_size: settings.block_size,
            additional_salt: settings.additional_salt.as_deref(),
            lora_name: settings.lora_name.as_deref(),
            dp_rank: settings.dp_rank,
            parent_hash: is_stored.then_some(()),
            token_ids: is_stored.then_some(()),
            legacy_type: is_legacy.then_some(legacy_type),
            block_hashes: is_legacy.then(|| Vec::from_iter(hash.map(u64::cast_signed))),
            parent_block_hash: (is_legacy && is_stored).then_some(()),
        })
    }
}

/// The value of a key that is a decimal or `0x` number of 64 bits, and nothing else.
fn number_in(key: &str) -> Option<u64> {
    let hex = key.strip_prefix("0x").or_else(|| key.strip_prefix("0X"));
    let (digits, radix) = hex.map_or((key, 10), |digits| (digits, 16));
    let number = u64::from_str_radix(digits, radix).ok();
    number.filter(|_| !digits.starts_with('+'))
}
