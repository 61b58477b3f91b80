# shellcheck shell=bash disable=SC2154
# The part of `lab` that puts alice's home on NFS. It uses the lab's variables and functions.

readonly nfs_prefix=${SLURMLAB_NFS_PREFIX:-/opt/ddpl-ci/nfs} nfs_address=$subnet.2

has_nfs() { [[ -d $dir/nfs ]]; }

# in_guest LINE: run a line of shell beside the server.
in_guest() {
    has_nfs || die "lab '$lab' has no NFS; start it with SLURMLAB_NFS=3"
    # shellcheck disable=SC2016
    ip netns exec "$(netns switch)" timeout 120 bash -c \
        'exec 3<>"/dev/tcp/$0/9422" && echo "{ $1; } </dev/null 2>&1; exit" >&3 && cat <&3' "$nfs_address" "$1"
}

# relay HOST CLIENT QUIRK DIRECTORY: mount a client of the guest, by a process on HOST.
relay() {
    umount --lazy --no-canonicalize "$4" 2>/dev/null || mkdir -p "$4"
    nsenter --net="/run/netns/$(netns "$1")" setsid --fork "$nfs_prefix/relay" "$nfs_address" "$2" "$3" \
        -f -o allow_other,max_threads=96 "$4" </dev/null &>>"$dir/log/nfs.log"
    wait_for "the mount of $2" grep -q " $4 " /proc/mounts
    wait_for "an answer to $2" ls "$4"
}

mount_nfs() {
    # A node that was cut off remembers that the server did not answer.
    ip -n "$(netns "$1")" neighbour flush all
    ip -n "$(netns switch)" neighbour flush all
    relay "$1" "$1" "$(<"$dir/nfs/quirk")" "$dir/nfs/$1"
}

start_nfs() {
    [[ -e $nfs_prefix/version ]] || die "run: tests/slurm/nfs/install $nfs_prefix"
    local switch port forwards=
    switch=$(netns switch)
    mkdir "$dir/nfs"
    echo "${SLURMLAB_NFS_QUIRK:-none}" >"$dir/nfs/quirk"
    ip -n "$switch" address add "$nfs_address/24" dev br0
    ip -n "$switch" link set lo up
    truncate --size=2G "$dir/nfs/disk"
    mkfs.ext4 -q -m0 -E lazy_itable_init=0 "$dir/nfs/disk"
    for port in 9421 9422; do forwards+=,hostfwd=tcp:$nfs_address:$port-:$port; done
    nsenter --net="/run/netns/$switch" setsid --fork "$nfs_prefix/qemu" \
        -accel tcg,tb-size=128 -m 768 -nodefaults -display none -no-reboot -serial "file:$dir/log/guest.log" \
        -kernel "$nfs_prefix/kernel" -initrd "$nfs_prefix/guest.cpio" \
        -append "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests nfs_version=$SLURMLAB_NFS" \
        -drive "file=$dir/nfs/disk,format=raw,if=virtio,cache=unsafe" \
        -device virtio-net-pci,netdev=lab,romfile= -netdev "user,id=lab,restrict=on$forwards" \
        </dev/null &>>"$dir/log/nfs.log"
}

# Apart from the start, so that the guest boots beside the database.
await_nfs() {
    patience=300 wait_for "the NFS server" grep -q ^ready "$dir/log/guest.log"
    relay switch server none "$dir/home/alice"
    mount_nfs login
    # Version 4 opens no file in its grace time.
    touch "$dir/nfs/login/.ready" && rm "$dir/nfs/login/.ready"
}

unmount_nfs() {
    awk -v lab="$dir/" 'index($2, lab) == 1 && $3 ~ /^fuse/ { print $2 }' /proc/mounts |
        xargs -r umount --lazy --no-canonicalize
}

# The server's answers are lost, and the clients try again for ever, as on any hard mount.
stall() { in_guest "/bin/tc qdisc replace dev server root netem loss 100%"; }
unstall() { in_guest "/bin/tc qdisc delete dev server root"; }

# A write of up to a few blocks may still find room after fallocate, so dd takes those.
fill() {
    # shellcheck disable=SC2016
    in_guest 'sync; fallocate -l $((($(stat -f -c %a /export) - 64) * 4096)) /export/.filler
        dd if=/dev/zero of=/export/.filler bs=4k oflag=append conv=notrunc,fsync 2>/dev/null'
}
unfill() { in_guest "rm /export/.filler; sync"; }
