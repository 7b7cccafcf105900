use super::index::Slot;

/// Queues of slots from which any can be taken out, all in constant time and 8 bytes a slot. A slot
/// is in at most one of them.
pub(super) struct List<const QUEUES: u32 = 1> {
    /// Queue `n` is a ring through node `n`. The slots' nodes follow, and point at themselves when
    /// not queued.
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

impl<const QUEUES: u32> Default for List<QUEUES> {
    fn default() -> Self {
        Self {
            nodes: (0..QUEUES).map(Node::alone).collect(),
        }
    }
}

impl<const QUEUES: u32> List<QUEUES> {
    pub(super) fn first_of(&self, queue: u32) -> Option<Slot> {
        let head = self.nodes[queue as usize];
        head.next.checked_sub(QUEUES).map(Slot)
    }

    /// Puts `slot` last in `queue`, wherever it was.
    pub(super) fn push_back(&mut self, queue: u32, slot: Slot) {
        self.remove(slot);
        let at = slot.0 + QUEUES;
        let known = self.nodes.len() as u32;
        self.nodes.extend((known..=at).map(Node::alone));
        let previous = std::mem::replace(&mut self.nodes[queue as usize].previous, at);
        self.nodes[previous as usize].next = at;
        self.nodes[at as usize] = Node {
            previous,
            next: queue,
        };
    }

    /// Takes `slot` out, and says whether it was queued.
    pub(super) fn remove(&mut self, slot: Slot) -> bool {
        let at = slot.0 + QUEUES;
        let Some(node) = self.nodes.get_mut(at as usize) else {
            return false;
        };
        let Node { previous, next } = std::mem::replace(node, Node::alone(at));
        self.nodes[previous as usize].next = next;
        self.nodes[next as usize].previous = previous;
        next != at
    }
}
