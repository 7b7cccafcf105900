#!/busybox sh
# The guest's first process. If it fails, the kernel panics and QEMU exits with no status written.
set -e
/busybox mkdir -p /bin /dev /proc /exchange /host /scratch /guest
/busybox --install -s /bin
export PATH=/bin
mount -t devtmpfs dev /dev
mount -t proc proc /proc

# Modules for a CPU feature refuse to load without it, and a generic one stands in.
for module in /*.ko*; do insmod "$module" || true; done

# The host's files under a layer of memory: every path is visible and writable, and nothing is kept.
mount -t 9p -o trans=virtio,version=9p2000.L,msize=524288,cache=loose,ro host /host
mount -t 9p -o trans=virtio,version=9p2000.L,msize=524288 exchange /exchange
mount -t tmpfs scratch /scratch
mkdir /scratch/upper /scratch/work
mount -t overlay -o lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/work guest /guest

mkdir /dev/shm /dev/pts /dev/lab
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
mount --bind /dev /guest/dev
mount --bind /exchange /guest/dev/lab
mount -t tmpfs shm /guest/dev/shm
mount -t devpts pts /guest/dev/pts
mount -t proc proc /guest/proc
mount -t sysfs sys /guest/sys

# Pipes, because a command that opens /dev/stdout would truncate a file.
mkfifo /stdout /stderr
cat /stdout >>/exchange/stdout &
stdout_relay=$!
cat /stderr >>/exchange/stderr &
stderr_relay=$!

status=0
setsid chroot /guest /bin/bash /dev/lab/job.sh </dev/null >/stdout 2>/stderr || status=$?

# Whatever the command left running holds the pipes open.
for process in /proc/[0-9]*; do
  case ${process#/proc/} in
    1 | "$stdout_relay" | "$stderr_relay") ;;
    *) kill -KILL "${process#/proc/}" 2>/dev/null || true ;;
  esac
done
wait "$stdout_relay" "$stderr_relay"
echo "$status" >/exchange/status
poweroff -f
