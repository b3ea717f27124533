#!/usr/bin/env bash
# Two hosts that reach only each other, each with its own network, processes, name and sshd.
# Runs as the first process of namespaces of its own, so that its end removes everything. $1 is a scratch folder.
set -euo pipefail
cd "$1"

mount -t tmpfs none /run
mkdir /run/sshd
if [ -d /root/.ssh ]; then mount -t tmpfs none /root/.ssh; fi
ssh-keygen -q -t ed25519 -N '' -f host_key
ssh-keygen -q -t ed25519 -N '' -f user_key
echo "* $(cat host_key.pub)" >known_hosts

printf '127.0.0.1 localhost\n10.200.0.1 host1\n10.200.0.2 host2\n' >etc_hosts
printf '%s\n' "IdentityFile $PWD/user_key" "IdentitiesOnly yes" "BatchMode yes" \
    "UserKnownHostsFile $PWD/known_hosts" >ssh_config
printf '%s\n' "HostKey $PWD/host_key" "AuthorizedKeysFile $PWD/user_key.pub" "PermitRootLogin prohibit-password" \
    "PasswordAuthentication no" "UsePAM no" "StrictModes no" "PidFile none" >sshd_config
mount --bind etc_hosts /etc/hosts
mount --bind ssh_config /etc/ssh/ssh_config

ip netns add host1
ip netns add host2
ip link add eth0 netns host1 type veth peer name eth0 netns host2
for number in 1 2; do
    ip -n "host$number" address add "10.200.0.$number/24" dev eth0
    ip -n "host$number" link set lo up
    ip -n "host$number" link set eth0 up
    # shellcheck disable=SC2016
    ip netns exec "host$number" unshare --pid --fork --kill-child --mount-proc --uts --ipc \
        sh -c 'hostname "$0"; /usr/sbin/sshd -D -e -f "$1" & wait' "host$number" "$PWD/sshd_config" &
done
for number in 1 2; do
    until ip netns exec host1 ssh "host$number" true; do sleep 0.1; done
done
touch ready
sleep infinity
