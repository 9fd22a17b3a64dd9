#!/bin/busybox sh
# The guest's first process: mounts what the host shares, then runs the host's commands.
export PATH=/run/bin:/bin:/usr/bin:/usr/sbin

# Under systemd this runs a second time, as a service.
if [ $$ = 1 ]; then
    /bin/busybox --install -s /bin
    mkdir -p /dev /etc /proc /run/bin /sys /tmp /usr /var/lib
    chmod 1777 /tmp
    ln -s usr/lib64 /lib64
    ln -s /run /var/run
    printf '%s\n' root:x:0:0::/:/bin/sh operator:x:1000:1000::/tmp:/bin/sh > /etc/passwd
    printf '%s\n' root:x:0: operator:x:1000: > /etc/group
    mount -t devtmpfs dev /dev
    mount -t proc proc /proc
    mount -t sysfs sys /sys

    modprobe -a virtio_pci 9pnet_virtio 9p tun
    shared=trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000
    mount -t 9p -o $shared usr /usr
    mount -t 9p -o $shared programs /run/bin
    ip link set lo up
    echo /bin/modprobe > /proc/sys/kernel/modprobe
fi

# The kernel and background programs log to the first serial port. On the second, each line is a
# command, and each command's output ends with its status between marks.
exec < /dev/ttyS1 > /dev/ttyS1 2>&1
stty -echo -onlcr
echo "<<<0>>>"
while read -r line; do
    eval "$line"
    echo "<<<$?>>>"
done
