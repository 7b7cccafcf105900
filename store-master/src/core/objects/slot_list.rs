//! An intrusive list, for the order in which leases end.

use crate::core::ids::Slot;

/// A queue of slots from which any can be taken out, all in constant time and 8 bytes a slot.
pub(crate) struct SlotList {
    /// A ring through the first node. The slots' nodes follow, and point at themselves when not
    /// queued.
    nodes: Vec<Node>,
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
        Self {
            nodes: vec![Node::alone(0)],
        }
    }
}

impl SlotList {
    pub(crate) fn first(&self) -> Option<Slot> {
        self.nodes[0].next.checked_sub(1).map(Slot)
    }

    /// Puts `slot` last, wherever it was.
    pub(crate) fn push_back(&mut self, slot: Slot) {
        self.remove(slot);
        let at = slot.0 + 1;
        let known = self.nodes.len() as u32;
        self.nodes.extend((known..=at).map(Node::alone));
        let previous = std::mem::replace(&mut self.nodes[0].previous, at);
        self.nodes[previous as usize].next = at;
        self.nodes[at as usize] = Node { previous, next: 0 };
    }

    pub(crate) fn remove(&mut self, slot: Slot) {
        let at = slot.0 + 1;
        if let Some(node) = self.nodes.get_mut(at as usize) {
            let Node { previous, next } = std::mem::replace(node, Node::alone(at));
            self.nodes[previous as usize].next = next;
            self.nodes[next as usize].previous = previous;
        }
    }
}
