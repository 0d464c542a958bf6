#!/bin/sh
# Configures a Raspberry Pi from the installer directory on its boot partition, and then removes that directory.
# After a failure, it runs again at each boot.
# Usage: sh first-boot.sh [--later]
set -eu
umask 022
PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
installer_directory=$(cd "$(dirname "$0")" && pwd)
boot_directory=$(dirname "$installer_directory")
secrets_directory=/var/lib/covey-first-boot
unit=covey-first-boot.service

is_systemd_running() { [ -d /run/systemd/system ]; }

# A FAT partition is world-readable, and a deleted file can be recovered unless it is overwritten.
erase_file() { shred --iterations=0 --zero --remove=unlink "$1"; }

move_secrets() {
  install -d -m 700 "$secrets_directory"
  for file in "$installer_directory"/secrets/*; do
    [ -f "$file" ] || continue
    # A file that starts with a zero byte was being erased when power failed, so the copy already moved is kept.
    [ "$(head -c 1 "$file" | tr -d '\0')" = "" ] || install -m 600 "$file" "$secrets_directory"
    sync -f "$secrets_directory"
    erase_file "$file"
  done
}

# These kernel parameters would otherwise boot the board into its first-run script every time.
remove_firstrun_parameters() {
  pattern=' systemd\.(run[a-z_]*=[^ ]*|unit=kernel-command-line\.target)'
  ! grep -qE "$pattern" "$boot_directory/cmdline.txt" || sed -i -E "s/$pattern//g" "$boot_directory/cmdline.txt"
}

set_host_name() {
  name=$(cat "$installer_directory/hostname")
  echo "$name" >/etc/hostname
  touch /etc/hosts
  sed -i '/^127\.0\.1\.1[[:space:]]/d' /etc/hosts
  printf '127.0.1.1\t%s\n' "$name" >>/etc/hosts
  ! is_systemd_running || hostname "$name"
}

configure_wifi() {
  install -D -m 600 "$secrets_directory/wifi.nmconnection" \
    /etc/NetworkManager/system-connections/covey-wifi.nmconnection
  # The radio is blocked until a country is set.
  raspi-config nonint do_wifi_country "$(cat "$installer_directory/wifi-country")" ||
    echo "Could not set the Wi-Fi country."
  # If NetworkManager is not running yet, it reads the file when it starts.
  nmcli connection reload 2>/dev/null || true
}

install_ssh_key() {
  if ! login=$(id -nu 1000 2>/dev/null); then
    echo "The system has no user with UID 1000, so the SSH key was not installed."
    return
  fi
  home=$(getent passwd 1000 | cut -d: -f6)
  install -d -m 700 -o 1000 -g "$(id -g 1000)" "$home/.ssh"
  authorized_keys=$home/.ssh/authorized_keys
  [ -f "$authorized_keys" ] || install -m 600 -o 1000 -g "$(id -g 1000)" /dev/null "$authorized_keys"
  while IFS= read -r key; do
    grep -qxF -- "$key" "$authorized_keys" || printf '\n%s\n' "$key" >>"$authorized_keys"
  done <"$installer_directory/authorized_keys"
  # A user that Imager did not set up has no login shell, and the system waits at a prompt to rename it.
  if getent passwd 1000 | grep -qE '/(nologin|false)$'; then
    usermod --shell /bin/bash "$login"
    [ ! -x /usr/lib/userconf-pi/userconf ] || /usr/lib/userconf-pi/userconf "$login" '' || true
  fi
  # Disable password logins unless the owner also enabled SSH. cloud-init's file sorts first, and takes precedence.
  if ! systemctl --quiet is-enabled ssh.service &&
    [ ! -e "$boot_directory/ssh" ] && [ ! -e "$boot_directory/ssh.txt" ]; then
    mkdir -p /etc/ssh/sshd_config.d
    echo "PasswordAuthentication no" >/etc/ssh/sshd_config.d/90-covey.conf
  fi
  systemctl --quiet enable ssh.service || echo "Could not enable the SSH server."
  ! is_systemd_running || systemctl start --no-block ssh.service || true
}

exec >>"$boot_directory/covey.log" 2>&1
# The log is truncated for each attempt, so it cannot fill the partition.
: >"$boot_directory/covey.log"
trap 'remove_firstrun_parameters; sync' EXIT
install -m 644 "$installer_directory/$unit" "/etc/systemd/system/$unit"
systemctl --quiet enable "$unit"
move_secrets
remove_firstrun_parameters

# cloud-init blocks other services while it runs this script, so the installation is deferred to the unit.
if [ "${1:-}" = --later ] && is_systemd_running; then
  systemctl daemon-reload
  systemctl start --no-block "$unit"
  exit
fi

[ ! -f "$installer_directory/hostname" ] || set_host_name
[ ! -f "$secrets_directory/wifi.nmconnection" ] || configure_wifi
[ ! -f "$installer_directory/authorized_keys" ] || install_ssh_key
sh "$installer_directory/install.sh" "$secrets_directory"

# Removing this script disables the retry, so a power failure after this line is harmless.
rm "$installer_directory/first-boot.sh"
[ ! -f "$installer_directory/files.tar" ] || erase_file "$installer_directory/files.tar"
rm -rf "$installer_directory" "$secrets_directory" \
  "/etc/systemd/system/$unit" "/etc/systemd/system/multi-user.target.wants/$unit"
echo "The Covey agent is installed."
