//! Copying a manifest that goes on changing.

use std::collections::BTreeSet;
use std::time::Duration;

use store_protocol::{Id, ManifestPage};

use super::{Manifest, PAGE_BYTES, PAGE_COPIES};

/// How far an export has come.
#[derive(Debug, Default)]
pub(super) struct ExportCursor {
    /// The pages have gone through the manifest up to here.
    last: Option<Id>,
    /// What has been committed or forgotten behind that since.
    changed: BTreeSet<Id>,
}

impl Manifest {
    pub(crate) fn start_export(&mut self) {
        self.export = Some(ExportCursor::default());
    }

    pub(crate) fn end_export(&mut self) {
        self.export = None;
    }

    /// The next copies to add, and placements to forget. After a page that is the last, whoever has
    /// applied them all has this manifest.
    pub(crate) fn export(&mut self, now: Duration) -> Option<(ManifestPage, Vec<Id>)> {
        let mut export = self.export.take()?;
        let (mut page, mut forgotten, mut bytes) = (ManifestPage::default(), Vec::new(), 0);
        while page.copies.len() + forgotten.len() < PAGE_COPIES
            && bytes < PAGE_BYTES
            && let Some(placement) = export.changed.pop_first()
        {
            match self.get(placement) {
                Some(copy) => bytes += super::add_to(&mut page, copy, now),
                None => forgotten.push(placement),
            }
        }
        if export.changed.is_empty() {
            let next = self.page_after(export.last, now);
            export.last = next.copies.last().map(|it| it.placement).or(export.last);
            page.copies.extend(next.copies);
            page.is_last = next.is_last;
        }
        self.export = Some(export);
        Some((page, forgotten))
    }

    pub(super) fn note_change(&mut self, placement: Id) {
        if let Some(export) = &mut self.export
            && Some(placement) <= export.last
        {
            export.changed.insert(placement);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use store_protocol::Commit;

    use super::*;

    const NOW: Duration = Duration::ZERO;

    fn step(from: &mut Manifest, to: &mut Manifest) -> bool {
        let (page, forgotten) = from.export(NOW).unwrap();
        forgotten.into_iter().for_each(|it| _ = to.forget(it));
        page.copies.into_iter().for_each(|it| to.commit(it, NOW));
        page.is_last
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(16))]

        #[test]
        fn an_export_ends_equal_whatever_changes_between_its_pages(
            edits in vec((any::<bool>(), 0..6000_u64, 0..3000_u64), 1..8),
        ) {
            let (mut from, mut to) = (Manifest::default(), Manifest::default());
            from.start_export();
            for (len, (is_commit, start, count)) in (0..).zip([(true, 0, 5000)].into_iter().chain(edits)) {
                for placement in (start..start + count).map(|serial| Id { epoch: 1, serial }) {
                    match is_commit {
                        true => from.commit(Commit { placement, len, ..Commit::default() }, NOW),
                        false => _ = from.forget(placement),
                    }
                }
                step(&mut from, &mut to);
            }
            while !step(&mut from, &mut to) {}
            prop_assert!(from.copies().eq(to.copies()));
        }
    }
}
