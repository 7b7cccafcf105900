//! The folder that donors share: which subfolder a new one takes, and which are left to nobody.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use store_protocol::limits::DISK_BLOCK_BYTES;

use super::folder::{self, Folder};

const PREFIX: &str = "kvferry-";
const MAX_SUBFOLDERS: usize = 1024;

/// How long a donor waits for one that has adopted its subfolder, and must close that first.
const RETURN_TIMEOUT: Duration = Duration::from_secs(30);

/// How long a subfolder is left to its own donor's restart. One that another store used is wiped by
/// this one's master, so it is left for as long as its own would have it back.
const ORPHANED_AFTER: Duration = Duration::from_secs(5);
const FOREIGN_ORPHANED_AFTER: Duration = Duration::from_secs(60 * 60);

/// A shared folder, as the donors of one store see it.
#[derive(Clone, Debug)]
pub(crate) struct ParentFolder {
    path: PathBuf,
    /// The address of the store's master.
    store: String,
    unused_since: HashMap<PathBuf, Instant>,
}

impl ParentFolder {
    pub(crate) fn new(path: &Path, store: &str) -> Self {
        Self {
            path: path.to_owned(),
            store: store.to_owned(),
            unused_since: HashMap::new(),
        }
    }

    /// Claims the subfolder that is most likely the donor's own, and a new one only if all have
    /// their donors. So the order in which donors start does not matter.
    pub(super) fn claim(&self, capacity: u64) -> io::Result<Folder> {
        let capacity = capacity - capacity % DISK_BLOCK_BYTES;
        let mut attempts = Vec::new();
        for (nth, path) in self.subfolders() {
            let (len, is_foreign) = (folder::data_bytes(&path), self.is_foreign(&path));
            let misfit = (is_foreign, len > capacity, len != capacity);
            let attempt = |timeout| (misfit, timeout, len.abs_diff(capacity), nth);
            attempts.push(attempt(Duration::ZERO));
            // Another store may be serving what it has adopted, which this one's master would wipe.
            attempts.extend((!is_foreign).then(|| attempt(RETURN_TIMEOUT)));
        }
        attempts.sort_unstable();
        let known = attempts
            .into_iter()
            .map(|(_, timeout, _, nth)| (nth, timeout));
        for (nth, timeout) in known.chain((0..MAX_SUBFOLDERS).map(|nth| (nth, Duration::ZERO))) {
            let path = self.path.join(format!("{PREFIX}{nth}"));
            if let Some(folder) = Folder::claim(&path, Duration::ZERO, timeout)? {
                // Only a hint, so a full file system must not stop the start.
                let _ = folder.set_store(&self.store);
                return Ok(folder);
            }
        }
        let reason = format!("{MAX_SUBFOLDERS} donors use it already");
        Err(io::Error::other(reason))
    }

    /// The subfolders that have been unused for too long, each time that this was asked.
    pub(crate) fn orphans(&mut self, now: Instant) -> Vec<PathBuf> {
        let (mut orphans, mut unused_since) = (Vec::new(), HashMap::new());
        for (_, path) in self.subfolders().filter(|(_, it)| folder::is_unused(it)) {
            let since = self.unused_since.get(&path).copied().unwrap_or(now);
            let timeout = match self.is_foreign(&path) {
                true => FOREIGN_ORPHANED_AFTER,
                false => ORPHANED_AFTER,
            };
            match now - since >= timeout {
                true => orphans.push(path),
                false => _ = unused_since.insert(path, since),
            }
        }
        self.unused_since = unused_since;
        orphans
    }

    fn subfolders(&self) -> impl Iterator<Item = (usize, PathBuf)> + use<> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        entries.filter_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            let nth = name.strip_prefix(PREFIX)?.parse().ok()?;
            let path = entry.path();
            (name == format!("{PREFIX}{nth}") && folder::has_state(&path)).then_some((nth, path))
        })
    }

    fn is_foreign(&self, subfolder: &Path) -> bool {
        folder::store_of(subfolder).is_some_and(|it| it != self.store)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(parent: &ParentFolder, blocks: u64) -> Folder {
        let folder = parent.claim(blocks * DISK_BLOCK_BYTES).unwrap();
        let (_, data) = folder.open_files().unwrap();
        data.set_len(blocks * DISK_BLOCK_BYTES).unwrap();
        folder
    }

    #[test]
    fn donors_of_other_sizes_and_stores_find_their_subfolders_in_any_order() {
        let root = tempfile::tempdir().unwrap();
        let [red, blue] = ["red", "blue"].map(|it| ParentFolder::new(root.path(), it));
        let donors = [(&red, 9), (&red, 2), (&blue, 9), (&red, 5)];
        let first = donors.map(|(parent, blocks)| claim(parent, blocks));
        let ids = first.map(|it| it.state().donor);
        for order in [[3, 2, 1, 0], [1, 3, 0, 2], [2, 0, 3, 1]] {
            let again = order.map(|nth| claim(donors[nth].0, donors[nth].1));
            assert_eq!(again.map(|it| it.state().donor), order.map(|nth| ids[nth]));
        }
    }

    #[test]
    fn what_another_store_has_adopted_is_not_asked_back() {
        let root = tempfile::tempdir().unwrap();
        let [red, blue] = ["red", "blue"].map(|it| ParentFolder::new(root.path(), it));
        let path = claim(&red, 1).path().to_owned();
        let _adopted = Folder::adopt(&path).unwrap().unwrap();
        let started = Instant::now();
        assert_ne!(claim(&blue, 1).path(), path);
        assert!(started.elapsed() < RETURN_TIMEOUT);
    }

    #[test]
    fn a_user_s_folder_of_a_like_name_is_left_alone_and_so_are_files_in_a_subfolder() {
        let root = tempfile::tempdir().unwrap();
        let mut parent = ParentFolder::new(root.path(), "");
        let theirs = root.path().join("kvferry-2");
        fs::create_dir(&theirs).unwrap();
        fs::write(theirs.join("data"), "theirs").unwrap();
        let ours = claim(&parent, 1).path().to_owned();
        fs::write(ours.join("notes"), "theirs").unwrap();

        let start = Instant::now();
        parent.orphans(start);
        assert_eq!(parent.orphans(start + ORPHANED_AFTER), [&*ours]);
        Folder::adopt(&ours).unwrap().unwrap().delete().unwrap();
        assert!(ours.join("notes").exists() && !ours.join("data").exists());
        assert_eq!(parent.subfolders().count(), 0);
        assert_eq!(fs::read_dir(theirs).unwrap().count(), 1);
    }

    #[test]
    fn a_subfolder_is_an_orphan_after_a_while_unused_and_later_if_it_is_another_store_s() {
        let root = tempfile::tempdir().unwrap();
        let [mut red, blue] = ["red", "blue"].map(|it| ParentFolder::new(root.path(), it));
        let [_held, own, foreign] = [&red, &red, &blue].map(|it| claim(it, 1));
        let [own, foreign] = [own, foreign].map(|it| it.path().to_owned());
        let start = Instant::now();
        assert!(red.orphans(start).is_empty());
        assert_eq!(red.orphans(start + ORPHANED_AFTER), [own]);
        assert_eq!(red.orphans(start + FOREIGN_ORPHANED_AFTER), [foreign]);
    }
}
