# `make test` runs every test and lint. What it needs beyond Rust, a C compiler and Python, it
# fetches into .tools.

export PATH := $(CURDIR)/.tools/bin:$(PATH)

VENV := .tools/venv
TARGET := $(or $(CARGO_TARGET_DIR),target)
PROFILE ?= release
BUILT = $(TARGET)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
SEEDS ?= 100000
FUZZ ?= batch records pack index manifest journal checkpoint wire kafka_request kafka_batch catalog
FUZZ_SECONDS ?= 600
FUZZ_MB ?= 2048

.PHONY: test lint lint-benches build build-python test-rust test-bucket test-portable test-python test-upgrade test-old-examples tools features package bench bench-rust bench-python sim fuzz chaos
.NOTPARALLEL:

test: lint test-rust test-portable test-python

tools: $(VENV)
	scripts/fetch-tools

lint: tools
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy
	for dir in . benches fuzz; do (cd $$dir && cargo fmt --all --check) || exit; done
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	cargo clippy --locked -p log-core -p log-replica --no-default-features -- -D warnings
	cd fuzz && cargo clippy --locked --no-default-features --features wire \
	    --target-dir ../target -- -D warnings

# Apart from `make test`, since it compiles the peers.
lint-benches: tools
	cd benches && cargo clippy --locked --all-features --target-dir ../target -- -D warnings

# The bindings' tests use what this builds, so that everything is compiled once.
build: tools
	cargo build --locked --workspace --all-features --all-targets

test-rust: build
	cargo test --locked --workspace --all-features --no-fail-fast
	cargo test --locked -p tidelog --no-default-features

# The store as macOS builds it. The crash tests are left out, since their disk is simulated.
test-portable: export RUSTFLAGS += --cfg tidelog_portable
test-portable:
	cargo test --locked -p log-segment --target-dir "$(TARGET)/portable" \
	    --test store --test many --test resources

$(VENV): log-py/requirements.txt
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $<
	touch $(VENV)

build-python: build
	install $(TARGET)/debug/liblog_py.so log-py/python/tidelog/_native.abi3.so

test-python test-old-examples: export PYTHONPATH := $(CURDIR)/log-py/python
test-python: build-python
	$(VENV)/bin/python -m mypy.stubtest --mypy-config-file pyproject.toml tidelog._native
	$(VENV)/bin/pytest --quiet

# The last release. OLD_TREE names a checkout of it with a debug build, which is otherwise made
# from git, and OLD_TIDELOG names its command.
RELEASE ?= daad920
RELEASE_DIR = $(TARGET)/release-$(RELEASE)
OLD_TREE ?= $(RELEASE_DIR)
OLD_TIDELOG ?= $(OLD_TREE)/target/debug/tidelog

# Upgrades a cluster from the release to this build and back.
test-upgrade: build $(OLD_TIDELOG)
	python3 scripts/upgrade.py "$(OLD_TIDELOG)" "$(TARGET)/debug/tidelog"

# Runs the release's examples, unchanged, on this build. The Rust ones and the samples of its manual
# get a workspace whose other members are links to today's crates.
MIXED = $(TARGET)/old-examples
test-old-examples: build-python $(OLD_TREE)/target/debug/tidelog
	mkdir -p "$(MIXED)"
	cp -Rp "$(OLD_TREE)/examples" "$(OLD_TREE)/docs" "$(OLD_TREE)/README.md" Cargo.toml Cargo.lock "$(MIXED)"
	for crate in log-* tidelog sim chaos testkit; do ln -sfn "$(CURDIR)/$$crate" "$(MIXED)/$$crate"; done
	cd "$(MIXED)" && cargo test -p tidelog-examples --target-dir target
	OLD_TREE="$(abspath $(OLD_TREE))" log-ffi/tests/run "$(TARGET)/debug" released
	for example in "$(OLD_TREE)"/examples/python/*.py; do \
	    printed=$$($(VENV)/bin/python "$$example") && echo "$$printed" | grep 'each once' || exit; \
	done

# Of the release's build, only the command and the shared library are kept.
$(RELEASE_DIR)/target/debug/tidelog:
	mkdir -p "$(@D)"
	git archive --output "$(RELEASE_DIR)/source.tar" "$(RELEASE)"
	cd "$(RELEASE_DIR)" && tar -xf source.tar && \
	    cargo build --locked -p log-cli -p log-ffi --target-dir build && \
	    mv build/debug/libtidelog.so build/debug/tidelog target/debug && rm -r build source.tar

# Every set of features that a user can choose. Run it with the oldest supported Rust as well.
features: tools
	for set in log-core:,std,serde,std+serde,gzip,lz4,snappy,zstd \
	    log-segment:,sim,serde,sim+serde,lz4,zstd \
	    log-replica:,planted-bugs,net,etcd,net+planted-bugs,etcd+planted-bugs \
	    log-kafka: log-bucket:,s3 tidelog:,zstd,bucket,replication,kafka,etcd log-cli:,etcd \
	    log-ffi:,compression,bucket,replication,kafka,etcd log-py:; do \
	    echo "$${set#*:}" | tr ,+ '\n,' | while read -r features; do \
	        cargo check --locked -p $${set%:*} --no-default-features --features "$$features" || exit; \
	    done || exit; \
	done

# Packs the libraries and what their tests need, and builds each from its archive. Cargo caches
# an archive by its version and place, so each commit has a directory of its own.
package:
	cargo package --locked --target-dir "$(TARGET)/package-$$(git rev-parse --short HEAD)" \
	    -p log-core -p log-segment -p log-replica -p log-kafka -p log-bucket -p tidelog -p tidelog-testkit

# Name workloads with BENCH, such as `make bench BENCH=W1`. G1 to G3 need nats-server on PATH.
# RocksDB takes part if it is installed, and X runs after `make kafka-tools`.
bench: bench-rust bench-python

bench-rust: tools
	cd benches && cargo run --locked --release \
	    $$(pkg-config --exists rocksdb && echo --features rocksdb) -- $(BENCH)

bench-python: $(VENV)
	python3 -m venv .tools/bench-venv
	$(VENV)/bin/maturin build --release --locked --out .tools/wheel
	.tools/bench-venv/bin/pip install --quiet --requirement benches/python/requirements.txt
	.tools/bench-venv/bin/pip install --quiet --force-reinstall .tools/wheel/*.whl
	.tools/bench-venv/bin/python benches/python/run.py $(BENCH)

sim:
	cargo run --locked --profile checked -p tidelog-sim -- --seeds $(SEEDS) --topics --bucket
	cargo run --locked --profile checked -p tidelog-sim -- --seeds $(SEEDS) --topics
	cargo run --locked --profile checked -p tidelog-sim -- --seeds $(SEEDS) --groups
	cargo run --locked --profile checked -p tidelog-sim -- --seeds $(SEEDS)

fuzz:
	cargo fuzz --version || cargo install --locked --root .tools cargo-fuzz
	for target in $(FUZZ); do \
	    cargo fuzz run --sanitizer none --features wire $$target -- -max_total_time=$(FUZZ_SECONDS) \
	        -rss_limit_mb=$(FUZZ_MB) -malloc_limit_mb=$(FUZZ_MB) || exit; \
	done

# A cluster on each coordinator, side by side. Only an optimised build is held to the failover time.
CHAOS_TIME ?= 10m
chaos: tools
	cargo test --locked --profile $(PROFILE) -p log-cli --features etcd --test cluster ten_leader -- --nocapture
	cargo run --locked --profile $(PROFILE) -p tidelog-chaos -- --tidelog $(BUILT)/tidelog --duration $(CHAOS_TIME) \
	    --kafka $(VENV)/bin/python --bucket

# 2 GB through three nodes and an S3 server, with Kafka's consumer too. `make test` stores 20 MB.
test-bucket: tools
	TIDELOG_TEST_S3=1 TIDELOG_TEST_MEGABYTES=2000 TIDELOG_TEST_PYTHON="$(abspath $(VENV))/bin/python" \
	    cargo test --locked --profile $(PROFILE) -p log-cli --features etcd --test operations bucket

include log-ffi/ffi.mk
include log-kafka/kafka.mk
include packaging/packaging.mk
