//! Disks on a small file system.

use std::process::Command;

use super::*;

const SIZE: u64 = 2 << 20;
/// More than fit on it.
const PUTS: u64 = 150;

/// A tmpfs that is mounted in a namespace of its own, and reached through the process that holds that.
struct SmallFs {
    root: PathBuf,
    _holder: Process,
    _mount_point: TempDir,
}

impl SmallFs {
    fn mount() -> Self {
        let point = TempDir::new().unwrap();
        let script = format!(
            r#"mount -t tmpfs -o size={SIZE} tmpfs "$0" && echo "at $$" && exec sleep 600"#
        );
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "--mount", "sh", "-c", &script]);
        unshare.arg(point.path());
        let mut holder = Process::spawn(unshare);
        let pid = holder.wait_for_line("at ").replace("at ", "");
        Self {
            root: format!("/proc/{pid}/root{}", point.path().display()).into(),
            _holder: holder,
            _mount_point: point,
        }
    }

    fn start_node(&self, store: &Store, folder: &str, flags: &str) -> Process {
        let (master, folder) = (store.ports[0].address(), self.root.join(folder));
        let folder = folder.display();
        serve(&format!(
            "{NODE} --master={master} --disk-dir={folder} {flags}"
        ))
        .0
    }

    fn free_bytes(&self) -> u64 {
        let stat = rustix::fs::statvfs(&self.root).unwrap();
        stat.f_bavail * stat.f_frsize
    }

    fn data_bytes(&self, subfolder: &str) -> u64 {
        let data = self.root.join(subfolder).join("data");
        data.metadata().unwrap().len()
    }

    fn fill(&self) {
        fs::write(self.root.join("other"), vec![1; SIZE as usize]).unwrap_err();
    }

    /// Whether a file of the first subfolder has `bytes`.
    fn holds(&self, file: &str, bytes: &[u8]) -> bool {
        let contents = fs::read(self.root.join("kvferry-0").join(file)).unwrap();
        contents.windows(bytes.len()).any(|it| it == bytes)
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_disk_with_no_size_or_too_large_a_one_fits_its_file_system_leaves_room_and_evicts() {
    for flags in ["", "--disk-capacity=2TiB"] {
        let (store, small) = (Store::start().await, SmallFs::mount());
        let _node = small.start_node(&store, "", flags);
        store.put(0..PUTS, 1).await;
        assert!(small.free_bytes() > SIZE / 10);
        assert_eq!(store.hits(0..30, 1).await, 0);
        assert_eq!(store.hits(PUTS - 90..PUTS, 1).await, 90);
        assert_eq!(store.metric("master_disk_failures_total"), 0.0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn nodes_that_come_late_to_a_full_file_system_get_their_share_in_any_folder() {
    let (store, small) = (Store::start().await, SmallFs::mount());
    let _first = small.start_node(&store, "one", "");
    store.put(0..PUTS, 1).await;
    let _later = ["one", "two"].map(|folder| small.start_node(&store, folder, ""));
    eventually_async(TIMEOUT, async || {
        let lens =
            ["one/kvferry-0", "one/kvferry-1", "two/kvferry-0"].map(|it| small.data_bytes(it));
        let offered = store.client.usage().await.unwrap().disk_capacity_bytes;
        lens.iter().all(|it| (SIZE / 5..SIZE * 2 / 5).contains(it))
            && offered == lens.iter().sum::<u64>()
    })
    .await;
    assert!(small.free_bytes() > SIZE / 10);
    assert!(store.hits(0..PUTS, 1).await >= SIZE / 5 / BLOCK as u64);
    assert_eq!(store.metric("master_disk_failures_total"), 0.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_size_is_reserved_so_a_file_system_that_fills_up_costs_no_put_remove_or_restart() {
    let (store, small) = (Store::start().await, SmallFs::mount());
    let mut node = small.start_node(&store, "", "--disk-capacity=640KiB");
    small.fill();
    store.put(0..40, 1).await;
    store.remove(0..40).await;
    eventually(TIMEOUT, || !small.holds("data", &start_of(20)));
    assert_eq!(small.free_bytes(), 0);

    store.put(0..32 + IN_MEMORY, 2).await;
    assert!(node.terminate().success());
    let _node = small.start_node(&store, "", "--disk-capacity=640KiB");
    assert_eq!(store.hits(0..32, 2).await, 32);
    assert_eq!(store.metric("master_disk_failures_total"), 0.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_disk_that_is_past_its_share_opens_whole() {
    let (mut store, small) = (Store::start().await, SmallFs::mount());
    store.master.kill();
    let port = store.ports[0].number();
    let line = format!(
        "XDG_STATE_HOME={} master -port={port} -metrics_port=0 -default_kv_lease_ttl=0 \
         -enable_disk_eviction=false",
        store.folder.path().display()
    );
    store.master = serve(&line).0;
    let mut node = small.start_node(&store, "", "");
    store.put(0..PUTS, 1).await;
    assert!(node.terminate().success());

    let stored = small.data_bytes("kvferry-0") / BLOCK as u64;
    small.fill();
    let _node = small.start_node(&store, "", "");
    assert_eq!(store.hits(0..PUTS, 1).await, stored);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_saves_its_memory_with_no_master_stays_within_its_share() {
    let (mut store, small) = (Store::start().await, SmallFs::mount());
    let (master, folder) = (store.ports[0].address(), small.root.display());
    let line =
        format!("node --protocol=tcp --capacity=512KiB --master={master} --disk-dir={folder}");
    let (mut node, _) = serve(&line);
    store.put(0..PUTS, 1).await;
    store.master.kill();
    assert!(node.terminate().success());
    assert!(small.free_bytes() > SIZE / 10);
    assert!(small.holds("data", &start_of(PUTS - 1)));
}

/// The first bytes of a key's first value.
fn start_of(key: u64) -> [u8; 32] {
    let mut bytes = [0; 32];
    pattern(seed(key, 1), 0, &mut bytes);
    bytes
}
