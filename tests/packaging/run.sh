#!/usr/bin/env bash
# Tries each way to install, in a scratch directory, and makes a handshake with each.
# All share one release build.
set -euo pipefail
cd "$(dirname "$0")/../.."
checkout=$PWD
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
work=$(mktemp -d)
chmod 755 "$work"
unset QKDKEM_CONFIG OPENSSL_MODULES SUDO_USER DESTDIR PREFIX
export OPENSSL_CONF=/dev/null
PATH=$PATH:/usr/sbin
: "${QKDKEM_CACHE:?run this with: make test-packaging}"

finish() {
  local status=$?
  jobs -p | xargs -r kill 2>/dev/null || true
  wait
  ((status == 0)) || tail -n 20 "$work"/*.log "$work"/*/error.log 2>/dev/null || true
  rm -rf "$work"
}
trap finish EXIT
trap 'echo "FAILED at line $LINENO: $BASH_COMMAND" >&2' ERR
set -o errtrace

step() { echo "[${SECONDS}s] $*"; }
in_checkout() { make --silent -C "$checkout" "$@"; }
free_port() { python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'; }
listens() { (: <"/dev/tcp/127.0.0.1/$1") 2>/dev/null; }

await() {
  local deadline=$((SECONDS + 90))
  until "$@"; do
    ((SECONDS < deadline))
    sleep 0.05
  done
}

# service NAME QKDKEM [INIT FLAGS...]: writes nginx's files with `init`, and enters their directory.
service() {
  mkdir "$work/$1"
  cd "$work/$1"
  cp "$work"/net/bob/{server.pem,server.key,ca.pem,sae.pem,sae.key} .
  port=$(free_port)
  "$2" init --sae-id bob --peer alice --kme "$kme" --ca ca.pem --cert sae.pem --key sae.key "${@:3}" 2>init.log |
    sed "s/:8443/:$port/; s/:8080/:$origin/" >nginx.conf
  sed -i 's/^\[kme\]/&\ntimeout = "30s"/' qkdkem.toml
  # The release has no cards.
  [[ ! -e admission.pem ]] || "$2" peer add --config qkdkem.toml "$work/alice.card" &>>init.log
}

# serve NGINX: starts it in the current directory.
serve() {
  local user=
  ((EUID != 0)) || user='user nobody nogroup;'
  "$1" -p "$PWD" -c nginx.conf -e error.log -g "daemon off; $user" &
  await listens "$port"
}

probe() { "$1" probe "localhost:$port" --config "$alice" --cafile ca.pem --timeout 60s --strict; }

# fails COMMAND...: unlike `!`, this stops the script if the command succeeds.
fails() { ! "$@"; }

# The release's own scripts pack its command and module. The upgrade does not use its static library,
# which is slow to pack, so that has only the entry point.
pack_release() {
  local commit
  commit=$(<tests/compat/released-commit)
  mkdir -p "$work/release/build"
  git archive "$commit" | tar -x -C "$work/release"
  cd "$work/release"
  ln -s "$QKDKEM_CACHE/released-$commit"/* build
  cc -x c -c -o build/entry.o - <<<'void OSSL_provider_init(void) {}'
  ar rc build/libqkdkem.a build/entry.o
  packaging/package.sh build .
}
pack_release &>"$work/release.log" &
packing_release=$!

step "make install"
prefix=$work/prefix
in_checkout install PREFIX="$prefix"
cd "$work"
"$prefix/bin/qkdkem" sim --dir net >sim.log &
await grep -q Ready sim.log
alice=$work/net/alice/qkdkem.toml
sed -i 's/^\[kme\]/&\ntimeout = "30s"/' "$alice"
"$prefix/bin/qkdkem" peer card --config "$alice" >alice.card 2>/dev/null
kme=$(sed -n 's/^url = "\(.*\)"/\1/p' net/bob/qkdkem.toml)
mkdir www
echo "from the origin" >www/index.html
origin=$(free_port)
python3 -m http.server --bind 127.0.0.1 --directory www "$origin" &>origin.log &
await listens "$origin"

service installed "$prefix/bin/qkdkem"
grep -qxF "module = $prefix/lib/ossl-modules/qkdkem.so" openssl.cnf
OPENSSL_CONF=$PWD/openssl.cnf serve nginx
probe "$prefix/bin/qkdkem"
[[ $(OPENSSL_CONF=$work/net/alice/openssl.cnf curl -qsS --cacert ca.pem "https://localhost:$port/") == "from the origin" ]]
manual() { MANWIDTH=80 man -M "$prefix/share/man" "$@"; }
[[ $(manual qkdkem-probe) == *--cafile*"EXIT STATUS"*FILES* ]]
[[ $(manual qkdkem-agent) == *SIGNALS*SIGHUP*"EXIT STATUS"*FILES* ]]
while read -r page; do
  [[ $(manual "$page") == *"EXIT STATUS"* ]]
done < <(sed -n 's/^# //p' "$checkout/packaging/man-sections.md")
# Each key in the manual's tables starts an entry.
# shellcheck disable=SC2016 # Markdown's backquotes
diff <(sed -n 's/^| `\([a-z_]*\)` |.*/\1/p' "$checkout/docs/settings.md") \
  <(zcat "$prefix/share/man/man5/qkdkem.toml.5.gz" | sed -n '/^\.TP/{n; s/^\\fB\([a-z_]*\)\\fR.*/\1/p}')
[[ $(manual 5 qkdkem.toml) == *'max_key_age  (Default: "60s")'* ]]
# shellcheck disable=SC2016 # for the inner shell
offered=$(bash -c '. "$1"; COMP_WORDS=(qkdkem pro) COMP_CWORD=1; _qkdkem qkdkem pro qkdkem; echo "$COMPREPLY"' \
  - "$prefix/share/bash-completion/completions/qkdkem")
[[ $offered == probe ]]
promtool check rules "$prefix/share/qkdkem/prometheus/alerts.yml" >/dev/null
unit=$prefix/lib/systemd/system/qkdkem-agent.service
[[ -z $(systemd-analyze verify --man=no "$unit" 2>&1 | grep qkdkem || true) ]]
systemd-analyze security --offline=true --threshold=20 "$unit" | tail -n 1
unit=$prefix/lib/systemd/system/qkdkem-wireguard@.service
systemd-analyze security --offline=true --threshold=30 "$unit" | tail -n 1
[[ $(manual qkdkem-wireguard) == *--max-age*SIGNALS* ]]
# An instance, with the drop-in that `init` writes for it.
"$prefix/bin/qkdkem" init --program wireguard --config "$alice" --dir "$work/units" \
  --public-key "$(openssl rand -base64 32)" &>/dev/null
instance=qkdkem-wireguard@wg0-bob
install -D -t "$work/units/$instance.service.d" -m 644 "$work/units/$instance.conf"
cp "$unit" "$work/units"
[[ -z $(systemd-analyze verify --man=no "$work/units/$instance.service" 2>&1 | grep qkdkem || true) ]]

step "DESTDIR and make uninstall"
mkdir -p "$work/stage/usr/local/bin"
touch "$work/stage/usr/local/bin/other"
in_checkout install DESTDIR="$work/stage"
modules=$(openssl version -m | cut -d'"' -f2)
[[ $(OPENSSL_MODULES=$work/stage$modules openssl list -provider qkdkem -kem-algorithms) == *qkd_mlkem768* ]]
in_checkout uninstall DESTDIR="$work/stage"
[[ $(find "$work/stage" -type f) == "$work/stage/usr/local/bin/other" ]]

step "the tarball"
rm -rf "$target/package"
DEBFULLNAME="Site packagers" DEBEMAIL=packages@example.org in_checkout package
deb=$(echo "$target"/package/qkdkem_*.deb)
# It takes one core for a while, so its verdict is read at the end. It also checks the man pages.
# Rust's strings have no terminator, so their neighbours in a binary make up misspelt words.
lintian --allow-root --info --display-info --pedantic --fail-on error,warning,info,pedantic \
  --suppress-tags spelling-error-in-binary "$deb" &>"$work/lintian.log" &
lintian=$!
tar -C "$work" -xf "$target"/package/qkdkem-*.tar.gz
unpacked=$(echo "$work"/qkdkem-*-linux)
service tarball "$unpacked/bin/qkdkem"
grep -qF "module = $unpacked/" openssl.cnf
OPENSSL_CONF=$PWD/openssl.cnf serve nginx
probe "$unpacked/bin/qkdkem"

step "the .deb: install and purge"
[[ $(dpkg-deb --field "$deb" Maintainer) == "Site packagers <packages@example.org>" ]]
# No systemd runs in the scratch root, and the machine's own must hear nothing of it.
mkdir "$work/bin"
cat >"$work/bin/systemctl" <<END
#!/bin/sh
[ "\$*" != "reload qkdkem-agent" ] || exec sh -e "$work/reload"
END
chmod +x "$work/bin/systemctl"
PATH=$work/bin:$PATH

new_root() {
  root=$work/$1
  mkdir -p "$root"/var/lib/dpkg/{info,updates} "$root/usr/lib"
  ln -s usr/lib "$root/lib"
  # It has none of the dependencies, so dpkg is told of them, and of nothing that it could remove.
  dpkg-query --show --showformat='Package: ${Package}\nStatus: ${Status}\nVersion: ${Version}\nArchitecture: ${Architecture}\n\n' \
    libc6 libgcc-s1 'libssl3*' openssl procps systemd >"$root/var/lib/dpkg/status"
}
in_root() { dpkg --root="$root" --log=/dev/null --force-script-chrootless --force-not-root --force-unsafe-io "$@" &>"$work/dpkg.log"; }
left_in_root() { find "$root" -path "$root/var/lib/dpkg" -prune -o -path "$root/*qkdkem*" "$@" -printf '%P\n' | sort | xargs; }

new_root fresh
in_root --install "$deb"
fails grep -q "old qkdkem" "$work/dpkg.log"
grep -q '^qkdkem:' "$root/etc/passwd"
[[ -f $root$modules/qkdkem.so && -z $(find "$root" -name '*.cnf' -o -path '*/etc/ssl*' -o -name '*.wants') ]]
grep -q "^ExecStart=/usr/bin/qkdkem wireguard" "$root/lib/systemd/system/qkdkem-wireguard@.service"
copyright=$root/usr/share/doc/qkdkem/copyright
cmp "$copyright" "$unpacked/share/doc/qkdkem/copyright"
# A crate's notice, and one of the C code inside a crate. Crates that only tests use are left out.
grep -q '^curve25519-dalek .*/LICENSE$' "$copyright"
grep -q 'fiat-crypto authors' "$copyright"
fails grep -q proptest "$copyright"
in_root --purge qkdkem
[[ -z $(left_in_root) ]]

step "the .deb: an upgrade from the release"
wait "$packing_release"
new_root upgraded
in_root --install "$work"/release/qkdkem_*.deb
systemctl=$(command -pv systemctl)
"$systemctl" --quiet --root="$root" enable qkdkem-agent
service old "$root/usr/bin/qkdkem"
OPENSSL_CONF=$PWD/openssl.cnf serve nginx
old_nginx=$!
probe "$unpacked/bin/qkdkem"
in_root --install "$deb"
# That nginx and its workers are named. The others, whose modules are elsewhere, are not.
diff <(awk '$1 ~ /^[0-9]+$/ { print $1, $NF }' "$work/dpkg.log" | sort) \
  <(ps -o pid=,comm= -p "$old_nginx" --ppid "$old_nginx" | awk '{ print $1, $2 }' | sort)
grep -q "old qkdkem" "$work/dpkg.log"
probe "$root/usr/bin/qkdkem"
"$systemctl" --quiet --root="$root" is-enabled qkdkem-agent

step "the .deb: its agent, and log rotation under traffic"
service deb "$root/usr/bin/qkdkem" --agent --agent-socket agent.sock --agent-user "$(id -un)" --agent-allow nobody
grep -qF "module = $root/" openssl.cnf
logs=$root/var/log/qkdkem
mkdir -p "$logs"
sed -i 's/^keys_per_second = .*/keys_per_second = 1000/' qkdkem.toml
sed -i "s|^audit = .*|level = 'info'\nfile = '$logs/qkdkem.log'\naudit = '$logs/audit.jsonl'|" qkdkem.toml
from_unit() {
  sed -n "s|=/usr/bin/qkdkem|=$root/usr/bin/qkdkem|; s| /etc/qkdkem| $PWD|; s|^$1=||p" \
    "$root/lib/systemd/system/qkdkem-agent.service"
}
read -ra start < <(from_unit ExecStart)
"${start[@]}" 2>"$work/agent.log" &
agent=$!
await grep -q listening "$work/agent.log"
{ echo "MAINPID=$agent" && from_unit ExecReload; } >"$work/reload"
OPENSSL_CONF=$PWD/openssl.cnf serve nginx

sed "s|/var/log/qkdkem|$logs|; s|qkdkem qkdkem$|$(id -un) $(id -gn)|" "$root/etc/logrotate.d/qkdkem" >logrotate.conf
chmod 644 logrotate.conf
rotate() { logrotate --force --state logrotate.state logrotate.conf 2>"$work/logrotate.log"; }
has_moved_on() { [[ -s $logs/audit.jsonl && -z $(find "/proc/$agent/fd" -lname '*.jsonl.1') ]]; }
# Each line is the ID of one handshake's key.
while [[ ! -e stop ]]; do
  "$root/usr/bin/qkdkem" probe "localhost:$port" --config "$alice" --cafile ca.pem --timeout 60s --json |
    jq -er .key_id
done >keys &
traffic=$!
gzip <<<'{"result":"expired"}' >"$logs/audit.jsonl.60.gz"
for _ in 1 2 3 4 5; do
  await has_moved_on
  rotate
done
await has_moved_on
systemctl reload qkdkem-agent
touch stop
wait "$traffic"
probe "$root/usr/bin/qkdkem"
kill "$agent"
wait "$agent"
[[ -f $logs/audit.jsonl.5.gz && -f $logs/audit.jsonl.65.gz && ! -e agent.sock ]]
# The agent writes the audit log. nginx writes the other lines.
[[ -z $(comm -23 <(sort keys) <(zcat -f "$logs"/audit.jsonl* | jq -r 'select(.result == "used").key_id' | sort)) ]]
[[ $(cat "$logs"/qkdkem.log* | grep -cFf keys) == "$(wc -l <keys)" ]]
echo "All $(wc -l <keys) keys are in both logs."

step "the .deb: a purge keeps the operator's files"
cp qkdkem.toml sae.key "$root/etc/qkdkem"
in_root --purge qkdkem
[[ $(left_in_root ! -type d ! -name 'audit.jsonl*') == "etc/qkdkem/qkdkem.toml etc/qkdkem/sae.key" ]]
[[ -f $logs/audit.jsonl && -f $logs/audit.jsonl.5.gz ]]

step "the static library, in nginx from Debian's source package"
(
  "$checkout/scripts/debian-source.sh" installed nginx "$work/source"
  cd "$work/source"
  export PKG_CONFIG_PATH=$unpacked/lib/pkgconfig
  # configure links a hundred small programs with these flags, which takes minutes with an
  # unoptimised library. One such program stands for them.
  read -ra libs < <(pkg-config --libs qkdkem)
  cc -x c - -x none -o empty "${libs[@]}" <<<'int main(void) { return 0; }'
  ./empty
  ./configure --with-http_ssl_module --with-ld-opt=-Lqkdkem \
    --with-cc-opt='-O0 -g0' --without-http_rewrite_module --without-http_gzip_module
  sed -i "s|-Lqkdkem|${libs[*]}|" objs/Makefile
  make -j"$(nproc)"
) &>"$work/nginx-build.log"
nginx=$work/source/objs/nginx
service static "$unpacked/bin/qkdkem" --linked-in
[[ $(<openssl.cnf) != *"module ="* ]]
# The lock alone keeps the classical group out.
sed -i 's/ssl_ecdh_curve /&X25519:/' nginx.conf
OPENSSL_CONF=$PWD/openssl.cnf serve "$nginx"
probe "$unpacked/bin/qkdkem"
service static-without-cnf "$unpacked/bin/qkdkem" --linked-in
QKDKEM_CONFIG=$PWD/qkdkem.toml serve "$nginx"
probe "$unpacked/bin/qkdkem"

step "the header"
cc -Wall -Werror -o explicit "$checkout/tests/packaging/explicit.c" \
  -I"$unpacked/include" -L"$unpacked/lib" -lqkdkem -lssl -lcrypto -lm
QKDKEM_CONFIG=$alice ./explicit "127.0.0.1:$port" ca.pem
exported=$(nm --extern-only --defined-only --just-symbols "$unpacked/lib/libqkdkem.a" | sort | xargs)
[[ $exported == "qkdkem_autoload qkdkem_provider_init qkdkem_register" ]]

step "cargo install --git"
# In a copy of the build, cargo finds little or nothing left to compile.
mkdir "$work/target"
cp -a "$target/release" "$work/target"
AWS_LC_SYS_NO_JITTER_ENTROPY=1 cargo install --locked --git "file://$checkout" \
  --root "$work/cargo" --target-dir "$work/target"
alone=$work/cargo/bin/qkdkem
# As on a machine where the module is not installed.
export OPENSSL_MODULES=$work/nowhere
[[ $("$alone" demo) == *"linked into this command"*"failed, as it must"* ]]
"$alone" sim --dir "$work/net-alone" &>"$work/sim-alone.log" &
await grep -q Ready "$work/sim-alone.log"
"$alone" doctor --config "$work/net-alone/alice/qkdkem.toml" >"$work/doctor.log"
probe "$alone"

step "lintian"
wait "$lintian"
cat "$work/lintian.log"

step "all passed"
