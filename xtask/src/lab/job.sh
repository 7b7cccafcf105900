# Runs in the guest, on the host's programs: lays the cables, then becomes the command.
set -eu
mapfile -d '' variables </dev/lab/variables
mapfile -d '' command </dev/lab/command
export "${variables[@]}"

{
  echo 'link set lo up'
  for cable in 0 1; do
    # The MTU leaves room for RoCE's headers around its largest payload, 4096 bytes.
    echo "link add a$cable mtu 4200 type veth peer name b$cable mtu 4200"
    echo "address add 10.7.$cable.1/24 dev a$cable"
    echo "address add 10.7.$cable.2/24 dev b$cable"
    echo "link set a$cable up"
    echo "link set b$cable up"
  done
} | ip -batch -
for end in a0 b0 a1 b1; do
  rdma link add "rxe_$end" type rxe netdev "$end"
done

# One kernel owns both ends of a cable, and must accept packets that bear its own addresses.
echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
echo 0 >/proc/sys/net/ipv4/conf/all/rp_filter
ulimit -l unlimited -n 65536

cd -- "$KVFERRY_LAB_FOLDER"
exec -- "${command[@]}"
