//! An intrusive list, for the order in which leases end.

use crate::core::ids::Slot;
use crate::core::tables::{Paged, prefetch};

/// A queue of slots from which any can be taken out, all in constant time and 8 bytes a slot.
pub(crate) struct SlotList {
    /// A ring through the first node. The slots' nodes follow, and point at themselves when not
    /// queued.
    nodes: Paged<Node>,
}

#[derive(Clone, Copy)]
struct Node {
    previous: u32,
    next: u32,
}

impl Node {
    fn alone(at: u32) -> Self {
        Self {
            previous: at,
            next: at,
        }
    }
}

impl Default for SlotList {
    fn default() -> Self {
        let mut nodes = Paged::new(Node::alone);
        nodes.get_or_blank(0);
        Self { nodes }
    }
}

impl SlotList {
    /// Makes room for a slot as it comes into use. Left to the first lookups of a large index, that
    /// would take a page for each of their keys.
    pub(crate) fn reserve(&mut self, slot: Slot) {
        self.nodes.get_or_blank(slot.0 + 1);
    }

    pub(crate) fn first(&self) -> Option<Slot> {
        self.nodes[0].next.checked_sub(1).map(Slot)
    }

    /// Puts `slot` last, wherever it was.
    pub(crate) fn push_back(&mut self, slot: Slot) {
        self.remove(slot);
        let at = slot.0 + 1;
        let previous = std::mem::replace(&mut self.nodes[0].previous, at);
        self.nodes[previous].next = at;
        self.nodes[at] = Node { previous, next: 0 };
    }

    pub(crate) fn remove(&mut self, slot: Slot) {
        let at = slot.0 + 1;
        let Node { previous, next } = std::mem::replace(&mut self.nodes[at], Node::alone(at));
        self.nodes[previous].next = next;
        self.nodes[next].previous = previous;
    }

    pub(crate) fn prefetch(&self, slots: &[Slot]) {
        let nodes = || slots.iter().map(|it| &self.nodes[it.0 + 1]);
        prefetch(nodes().map(|it| it.next));
        prefetch(nodes().map(|it| self.nodes[it.previous].next ^ self.nodes[it.next].previous));
    }
}
