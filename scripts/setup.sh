#!/usr/bin/env bash
# Installs what a task needs and the machine lacks, or names it if it cannot be installed.
#
#   scripts/setup.sh GROUP...
#
#   build     a C compiler and OpenSSL
#   research  cmake and libclang, for the research groups
#   test      the programs that the tests drive, Postfix 3.10 from Debian 13's source package among them;
#             and, if micromamba is there, PostgreSQL 18 and `versions`
#   bench     matplotlib, nginx and curl; and `versions`, if micromamba is there
#   fuzz      a C++ compiler and cargo-fuzz
#   deny      cargo-deny
#   semver    cargo-semver-checks
#   lint      the linters and bindgen
#   package   the tools that make a .deb; test-packaging, those that check it
#   versions  OpenSSL 3.5 and 4, and nginx and curl on a newer OpenSSL, from conda-forge
#   charon    Debian's strongSwan
#   strongswan  the headers of the installed strongSwan, from Debian's source package
#   test-strongswan  Debian 12's strongSwan 5.9, and 6.0 built from Debian 13's source package
#   test-wireguard  wireguard-go and wireguard-tools
#
# Debian packages go into the system. All else goes into $QKDKEM_CACHE.
set -euo pipefail
cache=${QKDKEM_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/qkdkem}
PATH=$PATH:/usr/sbin

fail() {
  echo "setup: $*" >&2
  exit 1
}

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Runs a command of apt's as root, and waits while another program has one of apt's locks.
# apt's own option for that covers only one of them.
when_apt_is_free() {
  local errors said=''
  until errors=$(as_root env LC_ALL=C DEBIAN_FRONTEND=noninteractive "$@" 2>&1 >/dev/null); do
    [[ $errors == *"Could not get lock"* || $errors == *"locked by another process"* ]] ||
      fail "$* failed:"$'\n'"$errors"
    [[ -n $said ]] || echo "setup: waiting for another program to finish with apt"
    said=yes
    sleep 2
  done
}

# Container images drop apt's lists, from which the mirror for source packages is read.
need_apt_lists() {
  [[ -n $(apt-get indextargets) ]] || when_apt_is_free apt-get update -qq
}

is_installed() {
  [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
}

# Keeps what a package has enabled from starting at the next boot.
disable() {
  local unit units=()
  case $1 in
  nginx | haproxy | prometheus | apache2 | openvpn | postfix | postgresql | redis-server | mosquitto | rsyslog | tpm2-abrmd) units=("$1") ;;
  charon-systemd) units=(strongswan) ;;
  strongswan-starter) units=(ipsec strongswan-starter) ;;
  openssh-server) units=(ssh) ;;
  stunnel4) units=(stunnel4 stunnel.target) ;;
  esac
  for unit in "${units[@]}"; do
    [[ ! -e /etc/init.d/$unit ]] || as_root update-rc.d "$unit" disable >/dev/null 2>&1 || true
    as_root systemctl disable "$unit" >/dev/null 2>&1 || true
  done
}

debian() {
  if ! command -v dpkg-query >/dev/null; then
    echo "setup: this is not Debian. If a step fails, install the equivalents of: $*" >&2
    return
  fi
  local package missing=()
  for package; do
    is_installed "$package" || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || command -v sudo >/dev/null || fail "as root, run: apt-get install ${missing[*]}"
  echo "setup: installing ${missing[*]}"
  when_apt_is_free apt-get update -qq

  # Postfix would otherwise set itself up to send and receive mail.
  if [[ " ${missing[*]} " == *" postfix "* ]]; then
    when_apt_is_free sh -c 'echo postfix postfix/main_mailer_type select No configuration | debconf-set-selections'
  fi
  # Debian starts the servers that it installs, on public ports, unless this file forbids it. apt
  # writes it once it has its lock, so that it does not stop another installation's servers.
  local policy=/usr/sbin/policy-rc.d forbid=()
  [[ -e $policy ]] || forbid=(-o "DPkg::Pre-Invoke::=printf '#!/bin/sh\\nexit 101\\n' >$policy; chmod 755 $policy"
    -o "DPkg::Post-Invoke::=rm $policy")
  when_apt_is_free apt-get install -qq -y --no-install-recommends --no-remove "${forbid[@]}" "${missing[@]}"

  for package in "${missing[@]}"; do
    disable "$package"
  done
}

pypi() {
  local requirement missing=()
  for requirement; do
    grep -qxF "$requirement" "$cache/venv/installed" 2>/dev/null || missing+=("$requirement")
  done
  ((${#missing[@]})) || return 0
  echo "setup: installing ${missing[*]} into $cache/venv"
  if [[ ! -x $cache/venv/bin/pip ]]; then
    python3 -c 'import ensurepip' 2>/dev/null || debian python3-venv
    python3 -m venv "$cache/venv"
  fi
  "$cache/venv/bin/pip" install --quiet "${missing[@]}"
  printf '%s\n' "${missing[@]}" >>"$cache/venv/installed"
}

# conda NAME PACKAGE... makes the environment $cache/NAME.
conda() {
  local prefix=$cache/$1
  shift
  [[ $(cat "$prefix/installed" 2>/dev/null) != "$*" ]] || return 0
  command -v micromamba >/dev/null || fail "$* come from conda-forge; install micromamba first"
  echo "setup: installing $* into $prefix"
  rm -rf "$prefix"
  micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@" >/dev/null
  echo "$*" >"$prefix/installed"
}

# Builds Debian 13's Postfix, whose daemons the tests run from $cache/postfix-3.10/libexec.
postfix_3_10() {
  local tree=$cache/postfix-3.10
  [[ ! -e $tree/built && -x /usr/lib/postfix/sbin/master ]] || return 0
  debian make m4
  need_apt_lists
  "$(dirname "$0")/debian-source.sh" trixie postfix "$tree"
  # It refuses to build on a kernel that is newer than itself.
  sed -i 's/uname -r/echo 6.0/' "$tree/makedefs"
  {
    make -C "$tree" makefiles OPT=-O0 DEBUG= AUXLIBS='-lssl -lcrypto' \
      CCARGS='-DUSE_TLS -DNO_DB -DNO_NIS -DNO_EAI -DNO_PCRE' && make -C "$tree" -j"$(nproc)"
  } &>"$tree/log" || fail "Postfix does not build; see $tree/log"
  touch "$tree/built"
}

setup() {
  case $1 in
  build)
    command -v cargo >/dev/null || fail "Rust is missing; install it with rustup"
    debian gcc libc6-dev pkg-config libssl-dev openssl
    ;;
  research)
    debian cmake libclang-dev
    ;;
  test)
    local programs=(nginx curl haproxy apache2 stunnel4 openvpn nftables iputils-ping postgresql nodejs python3
      socat redis-server mosquitto mosquitto-clients rsyslog rsyslog-openssl openssh-client openssh-server
      softhsm2 swtpm tpm2-tools tpm2-abrmd dbus-daemon libtss2-tcti-{swtpm0,tabrmd0} libtpm2-pkcs11-1 libtpm2-pkcs11-tools)
    # Postfix would replace the machine's own mail server.
    [[ -e /usr/sbin/sendmail ]] || programs+=(postfix)
    debian "${programs[@]}" prometheus binutils valgrind git iproute2
    postfix_3_10
    pypi etsi-qkd-014-client
    if command -v micromamba >/dev/null; then
      setup versions
      conda postgresql-18 'postgresql=18' 'openssl=3.5'
    else
      echo "setup: without micromamba, tests on OpenSSL 3.5 and 4 and on PostgreSQL 18 are skipped" >&2
    fi
    ;;
  bench)
    debian python3
    pypi matplotlib
    if command -v micromamba >/dev/null; then
      setup versions
    else
      debian nginx curl
      echo "setup: without micromamba, the benchmarks run on the system's OpenSSL" >&2
    fi
    ;;
  fuzz)
    debian g++
    command -v cargo-fuzz >/dev/null || cargo install --locked --root "$cache/tools" cargo-fuzz
    ;;
  deny)
    if command -v micromamba >/dev/null; then
      conda deny cargo-deny
    else
      command -v cargo-deny >/dev/null || cargo install --locked --root "$cache/tools" cargo-deny
    fi
    ;;
  semver)
    # Optimising it would take far longer than it ever runs.
    PATH=$PATH:$cache/tools/bin command -v cargo-semver-checks >/dev/null ||
      CARGO_PROFILE_RELEASE_OPT_LEVEL=0 cargo install --quiet --locked --root "$cache/tools" cargo-semver-checks
    ;;
  lint)
    debian git shellcheck bindgen
    pypi ruff mypy matplotlib
    if ! cargo fmt --version >/dev/null 2>&1 || ! cargo clippy --version >/dev/null 2>&1; then
      rustup component add rustfmt clippy
    fi
    ;;
  package)
    debian debhelper python3
    ;;
  test-packaging)
    debian git make man-db systemd procps lintian logrotate jq
    need_apt_lists
    ;;
  strongswan)
    debian make bzip2
    need_apt_lists
    "$(dirname "$0")/strongswan.sh" headers "$cache/strongswan"
    ;;
  charon)
    debian strongswan-{starter,charon,swanctl} libstrongswan-standard-plugins iproute2
    ;;
  test-strongswan)
    setup charon
    debian libcharon-extra-plugins charon-systemd iputils-ping nftables make bzip2
    need_apt_lists
    # Configuring takes only one core.
    setup strongswan &
    "$(dirname "$0")/strongswan.sh" daemon "$cache/strongswan"
    wait $!
    ;;
  test-wireguard)
    debian wireguard-go wireguard-tools iproute2 iputils-ping nftables
    ;;
  versions)
    conda openssl-3.5 'openssl=3.5' nginx curl
    conda openssl-4 'openssl=4'
    ;;
  *)
    fail "there is no group $1; the top of this file lists them"
    ;;
  esac
}

for group; do
  setup "$group"
done
