# FEATURES=research adds FrodoKEM, BIKE and HQC to a build. Tests and lints always have them.
FEATURES ?=
CARGO ?= cargo
TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
EVERYTHING := --locked --workspace --features research

# scripts/setup.sh keeps here what it installs outside the system.
export QKDKEM_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/qkdkem
export PATH := $(PATH):$(QKDKEM_CACHE)/venv/bin:$(QKDKEM_CACHE)/tools/bin:/usr/sbin

.PHONY: build demo test lint

build:
	scripts/setup.sh build $(FEATURES)
	$(CARGO) build --locked --release --workspace --features "$(FEATURES)"

demo: build
	$(TARGET_DIR)/release/qkdkem demo

# Most tests wait for other processes, so more of them run than there are cores.
test:
	scripts/setup.sh build research test
	$(CARGO) build $(EVERYTHING)
	RUST_TEST_THREADS=$${RUST_TEST_THREADS:-5} $(CARGO) test $(EVERYTHING) --no-fail-fast

lint:
	scripts/setup.sh build research lint
	$(CARGO) fmt --all --check
	$(CARGO) clippy $(EVERYTHING) --all-targets -- -D warnings
	$(CARGO) clippy --locked -p qkdkem-hybrid -- -D warnings
	scripts/bindings.sh --check
	git ls-files -z '*.sh' .ci/run | xargs -0 shellcheck
	git ls-files -z '*.py' | xargs -0 ruff check
	git ls-files -z '*.py' | xargs -0 ruff format --check
	git ls-files -z '*.py' ':!tests' | xargs -0 mypy --strict
