# FEATURES=research adds FrodoKEM, BIKE and HQC to a build. Tests and lints always have them.
FEATURES ?=
CARGO ?= cargo
TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
EVERYTHING := --locked --workspace --features research

# scripts/setup.sh keeps here what it installs outside the system.
export QKDKEM_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/qkdkem
export PATH := $(PATH):$(QKDKEM_CACHE)/venv/bin:$(QKDKEM_CACHE)/tools/bin:/usr/sbin

.PHONY: build demo test test-compat test-api test-hardware lint bench bench-quick

# With qkdkem-rustls's default feature, the module would carry tokio's multi-threaded scheduler unused.
build:
	scripts/setup.sh build $(FEATURES)
	$(CARGO) build --locked --release --workspace --exclude qkdkem-rustls --features "$(FEATURES)"

demo: build
	$(TARGET_DIR)/release/qkdkem demo

# Most tests wait for other processes, so more of them run than there are cores.
# Without git history the release cannot be built, and the tests that need it say so.
test:
	scripts/setup.sh build research test
	$(CARGO) build $(EVERYTHING)
	-scripts/compat.sh build
	RUST_TEST_THREADS=$${RUST_TEST_THREADS:-5} $(CARGO) test $(EVERYTHING) --no-fail-fast

# Checks the programs and the two public crates' APIs against the release. See docs/architecture.md.
test-compat: test-api
	scripts/setup.sh test
	$(CARGO) build $(EVERYTHING)
	scripts/compat.sh build
	$(CARGO) test $(EVERYTHING) --test compat

test-api:
	scripts/setup.sh build research semver
	scripts/compat.sh api

# Tests two real KMEs with at most 10 keys, and writes a report. See docs/kme.md.
REPORT ?= hardware-report-$(shell date -u +%Y%m%d-%H%M%S).md
test-hardware:
	$(if $(and $(A),$(B)),,$(error name both sites' settings: make test-hardware A=alice.toml B=bob.toml))
	scripts/setup.sh build $(FEATURES)
	$(CARGO) build --locked --workspace --features "$(FEATURES)" --lib --bins --examples
	$(TARGET_DIR)/debug/examples/hardware "$(A)" "$(B)" "$(REPORT)"

# clippy links nothing, so the fuzz targets need no libFuzzer.
lint:
	scripts/setup.sh build research lint
	$(CARGO) fmt --all --check
	CUSTOM_LIBFUZZER_PATH=./libunused.a $(CARGO) clippy $(EVERYTHING) --features fuzz --all-targets -- -D warnings
	$(CARGO) clippy --locked -p qkdkem-hybrid -- -D warnings
	scripts/bindings.sh --check
	python3 scripts/put_faults_back.py --check
	python3 scripts/import_circles.py
	git ls-files -z '*.sh' .ci/run | xargs -0 shellcheck
	git ls-files -z '*.py' | xargs -0 ruff check
	git ls-files -z '*.py' | xargs -0 ruff format --check
	git ls-files -z '*.py' ':!tests' | xargs -0 mypy --strict

# BENCH holds suites and options of `qkdkem bench`, as in: make bench BENCH="local --cert ecdsa"
BENCH_OUT ?= bench-results
# The suite ike needs strongSwan, and the plugin beside the command in the directory $(1).
ike = $(if $(filter ike,$(BENCH)),scripts/setup.sh charon strongswan && \
	adapters/strongswan/link.sh "$(QKDKEM_CACHE)/strongswan/system" $(1) $(1)/$(PLUGIN))
bench:
	scripts/setup.sh build research bench
	$(CARGO) build --release $(EVERYTHING)
	$(call ike,$(TARGET_DIR)/release)
	scripts/bench.sh $(TARGET_DIR)/release/qkdkem $(BENCH_OUT) $(BENCH)

bench-quick:
	scripts/setup.sh build research bench
	$(CARGO) build $(EVERYTHING)
	$(call ike,$(TARGET_DIR)/debug)
	scripts/bench.sh $(TARGET_DIR)/debug/qkdkem $(TARGET_DIR)/bench-quick --quick $(BENCH)

.PHONY: deny fuzz soak

deny:
	scripts/setup.sh deny
	PATH="$$PATH:$(QKDKEM_CACHE)/deny/bin" scripts/deny.sh

# FUZZ_TARGETS picks some of the files in tests/fuzz/, and FUZZ_SECONDS is the time for each.
fuzz:
	scripts/setup.sh build fuzz
	scripts/fuzz.sh $(FUZZ_TARGETS)

soak: export SOAK_HANDSHAKES ?= 200000
soak: build
	scripts/setup.sh test
	$(CARGO) test --locked --release --workspace --features "$(FEATURES)" --test soak -- --nocapture
	LOAD_FULL=1 $(CARGO) test --locked --release --workspace --features "$(FEATURES)" --test load -- --nocapture
	SIMULATION_SCALE=$${SIMULATION_SCALE:-100} $(CARGO) test --locked --release --workspace --features "$(FEATURES)" --test simulation nothing_breaks
	python3 scripts/put_faults_back.py

# PREFIX, DESTDIR, LIBDIR and MODULESDIR are described in docs/deploy.md.
.PHONY: install uninstall package test-packaging

# Under sudo it installs what `make build` has left, since root may have no Rust.
install: $(if $(SUDO_USER),,build)
	packaging/install.sh install $(TARGET_DIR)/release

uninstall:
	packaging/install.sh uninstall

package: build
	scripts/setup.sh package
	packaging/package.sh $(TARGET_DIR)/release $(TARGET_DIR)/package "$(FEATURES)"

test-packaging:
	scripts/setup.sh build research test package test-packaging
	scripts/compat.sh build
	tests/packaging/run.sh

# The plugin for strongSwan. docs/strongswan.md describes STRONGSWAN_SOURCE and STRONGSWAN_PLUGINS.
.PHONY: strongswan install-strongswan uninstall-strongswan test-strongswan
STRONGSWAN_PLUGINS ?= /usr/lib/ipsec/plugins
PLUGIN := libstrongswan-qkdkem.so

strongswan: build
	$(if $(STRONGSWAN_SOURCE),,scripts/setup.sh strongswan)
	adapters/strongswan/link.sh "$(or $(STRONGSWAN_SOURCE),$(QKDKEM_CACHE)/strongswan/system)" \
		$(TARGET_DIR)/release $(TARGET_DIR)/release/$(PLUGIN)

install-strongswan: $(if $(SUDO_USER),,strongswan)
	install -D -m 644 $(TARGET_DIR)/release/$(PLUGIN) "$(DESTDIR)$(STRONGSWAN_PLUGINS)/$(PLUGIN)"

uninstall-strongswan:
	rm -f "$(DESTDIR)$(STRONGSWAN_PLUGINS)/$(PLUGIN)"

test-strongswan:
	scripts/setup.sh build research test-strongswan
	$(CARGO) build $(EVERYTHING)
	RUST_TEST_THREADS=$${RUST_TEST_THREADS:-5} $(CARGO) test $(EVERYTHING) --test strongswan

# These tests wait nearly all of the time, so all run at once.
.PHONY: test-wireguard
test-wireguard:
	scripts/setup.sh build research test-wireguard
	$(CARGO) build $(EVERYTHING)
	RUST_TEST_THREADS=$${RUST_TEST_THREADS:-20} $(CARGO) test $(EVERYTHING) --test wireguard
