#!/bin/sh
# Installs the agent from the directory that contains this script. Needs root but no network, and is idempotent.
# Usage: sh install.sh [DIRECTORY THAT CONTAINS device.bundle]
set -eu
umask 022
PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
installer_directory=$(cd "$(dirname "$0")" && pwd)
bundle=${1:-$installer_directory/secrets}/device.bundle
settings_file=/etc/covey/agent.env
unit=/etc/systemd/system/covey-agent.service
user=covey-agent

exit_with_error() {
  echo "$*" >&2
  exit 1
}

is_systemd_running() { [ -d /run/systemd/system ]; }

# Atomically replaces $2 with $1, unless their contents are equal. Further arguments are passed to `install`.
install_file() {
  source=$1
  target=$2
  shift 2
  cmp -s "$source" "$target" && return
  install -D "$@" "$source" "$target.new"
  sync "$target.new"
  mv "$target.new" "$target"
}

choose_python() {
  version=$(python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null) || version=none
  python=python3
  package_list=$installer_directory/packages-$version.txt
  [ ! -f "$package_list" ] || return 0
  for package_list in "$installer_directory"/packages-*.txt; do
    python=${package_list##*/packages-}
    python=python${python%.txt}
    ! command -v "$python" >/dev/null || return 0
  done
  exit_with_error "The installer has no wheels for Python $version." \
    "If that is 3.10 to 3.14, flash again with --python $version."
}

can_import_agent() { "$environment/bin/python" -I -c 'import edge_agent.service'; }

# Each set of wheels has its own environment, so the running agent is unaffected until the new one works.
create_environment() {
  environment=/opt/covey/$(sha256sum <"$package_list" | cut -c1-12)
  if [ -f "$environment/packages.txt" ] && can_import_agent 2>/dev/null; then return; fi
  rm -rf "$environment"
  set --
  ! grep -q '^# system-site-packages' "$package_list" || set -- --system-site-packages
  # A board may lack ensurepip, so pip runs from its own wheel.
  "$python" -m venv --without-pip "$@" "$environment"
  set -- "$installer_directory"/wheels/pip-*.whl
  if ! (cd "$installer_directory" && PIP_CONFIG_FILE=/dev/null "$environment/bin/python" -I "$1/pip" --isolated \
    install --quiet --no-index --no-deps --no-cache-dir --ignore-installed --disable-pip-version-check \
    --require-hashes --requirement "$package_list") || ! can_import_agent; then
    rm -rf "$environment"
    exit_with_error "The agent's wheels did not install, or cannot be imported. Check the free space, and flash again."
  fi
  sync -f "$environment"
  install_file "$package_list" "$environment/packages.txt" -m 644
}

create_user() {
  getent passwd "$user" >/dev/null ||
    useradd --system --user-group --no-create-home --home-dir /var/lib/covey --shell /usr/sbin/nologin "$user"
  # These groups grant access to a Jetson's GPU and a Raspberry Pi's throttling status.
  for group in video render; do
    ! getent group "$group" >/dev/null || usermod --append --groups "$group" "$user"
  done
}

copy_files() {
  [ -d /srv/covey ] || install -d -m 2770 -g "$user" /srv/covey
  [ ! -f "$installer_directory/files.tar" ] ||
    tar --extract --same-permissions --file "$installer_directory/files.tar" --directory /srv/covey
}

is_variable_set() { grep -qs "^$1=\"\{0,1\}[a-z]" "$2"; }

# The agent does not start if both COVEY_SHARE and COVEY_REQUIRE are set.
check_privacy_options() {
  if is_variable_set COVEY_SHARE "$installer_directory/given.env" &&
    is_variable_set COVEY_REQUIRE "$settings_file"; then
    grep -q ^COVEY_REQUIRE= "$installer_directory/given.env" ||
      exit_with_error "--share would reveal what this board's --require protects. Omit it, or add --require nothing."
  fi
}

# Precedence, highest first: the options of this flash, the board's existing settings, the defaults.
merge_settings() {
  merged=$(mktemp)
  for file in "$installer_directory/given.env" "$settings_file" "$installer_directory/default.env"; do
    [ -f "$file" ] || continue
    while IFS= read -r line || [ -n "$line" ]; do
      cut -d= -f1 "$merged" | grep -qxF -- "${line%%=*}" || printf '%s\n' "$line" >>"$merged"
    done <"$file"
  done
  [ "$(sort "$merged")" = "$(sort "$settings_file" 2>/dev/null)" ] || install_file "$merged" "$settings_file" -m 644
  rm "$merged"
}

read_private_key() { grep -s '"private_key"' "$1"; }

install_bundle() {
  install -d -m 700 -o "$user" -g "$user" /var/lib/covey
  if [ -f "$bundle" ]; then
    if [ "$(read_private_key "$bundle")" != "$(read_private_key /etc/covey/device.bundle)" ]; then
      ! is_systemd_running || systemctl stop covey-agent.service 2>/dev/null || true
      # The keys and pending updates belong to the old bundle. The privacy ledger must persist across bundles.
      find /var/lib/covey -mindepth 1 -maxdepth 1 ! -name 'ledger.v*' -exec rm -rf {} +
    fi
    install_file "$bundle" /etc/covey/device.bundle -m 400 -o "$user" -g "$user"
  fi
  # The board's other programs read the served model from this directory.
  [ -d /var/lib/covey-model ] || install -d -m 755 -o "$user" -g "$user" /var/lib/covey-model
}

compute_fingerprint() {
  {
    readlink /opt/covey/current
    stat -c %Y /opt/covey/current/packages.txt
    cat "$settings_file" "$unit" /etc/covey/device.bundle
    find /srv/covey -type f -printf '%p %s %T@\n'
  } 2>/dev/null | sha256sum
}

start_service() {
  systemctl --quiet enable covey-agent.service
  is_systemd_running || return 0
  systemctl daemon-reload
  if [ "$(compute_fingerprint)" = "$previous_fingerprint" ]; then action=start; else action=restart; fi
  systemctl "$action" covey-agent.service && return
  journalctl --unit covey-agent.service --lines 10 --output cat --no-pager >&2
  exit_with_error "The agent did not start."
}

warn_if_data_is_unreadable() (
  # shellcheck source=/dev/null
  . "$settings_file"
  if [ -e "$COVEY_DATA" ] && ! setpriv --reuid "$user" --regid "$user" --init-groups test -r "$COVEY_DATA"; then
    echo "The user $user cannot read $COVEY_DATA. Grant it access, or move the data to /srv/covey."
  fi
)

[ "$(id -u)" -eq 0 ] || exit_with_error "Run this as root."
[ -f "$bundle" ] || [ -f /etc/covey/device.bundle ] || exit_with_error "The installer contains no bundle. Flash again."
mkdir -p /opt/covey
exec 9</opt/covey
flock 9
check_privacy_options
previous_fingerprint=$(compute_fingerprint)
choose_python
create_environment
create_user
copy_files
merge_settings
install_file "$installer_directory/extras.txt" /etc/covey/extras.txt -m 600
install_bundle
install_file "$installer_directory/covey-agent" /usr/local/bin/covey-agent -m 755
install_file "$installer_directory/covey-agent.service" "$unit" -m 644
ln -sfn "${environment##*/}" /opt/covey/next
mv -T /opt/covey/next /opt/covey/current
start_service
find /opt/covey -mindepth 1 -maxdepth 1 -type d ! -path "$environment" -exec rm -rf {} +
warn_if_data_is_unreadable
sync -f /opt/covey
