use std::collections::VecDeque;

use sendoff_outbox::Position;

/// One pass over the journal. Its entries settle in any order, and its position follows them.
#[derive(Debug)]
pub(super) struct Lane {
    /// Where the next read continues.
    pub(super) read: Position,
    /// Positions from the first unsettled one on, each with whether it has settled.
    open: VecDeque<(Position, bool)>,
}

impl Lane {
    pub(super) fn at(read: Position) -> Self {
        Self { read, open: VecDeque::new() }
    }

    pub(super) fn open(&mut self, position: Position) {
        self.open.push_back((position, false));
    }

    pub(super) fn settle(&mut self, position: Position) {
        if let Ok(index) = self.open.binary_search_by_key(&position, |&(open, _)| open) {
            self.open[index].1 = true;
        }
        while self.open.pop_front_if(|(_, settled)| *settled).is_some() {}
    }

    /// How many entries would be sent again after a crash, at most.
    pub(super) fn span(&self) -> usize {
        self.open.len()
    }

    /// Makes the next read return this position again.
    pub(super) fn move_back_to(&mut self, position: Position) {
        self.read = self.read.min(position - 1);
    }

    pub(super) fn has_moved_back(&self) -> bool {
        self.open.back().is_some_and(|&(last, _)| last > self.read)
    }

    /// The position that is safe to store.
    pub(super) fn position(&self) -> Position {
        self.open.front().map_or(self.read, |&(first, _)| self.read.min(first - 1))
    }
}
