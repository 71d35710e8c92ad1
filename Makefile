# `make test` runs every test and lint. What it needs beyond Rust, a C compiler and Python, it
# fetches into .tools.

export PATH := $(PATH):$(CURDIR)/.tools/bin

SEEDS ?= 100000
FUZZ ?= batch index manifest checkpoint wire
FUZZ_SECONDS ?= 600

.PHONY: test lint test-rust tools bench sim fuzz chaos
.NOTPARALLEL:

test: lint test-rust

tools:
	scripts/fetch-etcd

lint: tools
	for dir in . benches fuzz; do (cd $$dir && cargo fmt --all --check) || exit; done
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	cargo clippy --locked -p log-core -p log-replica --no-default-features -- -D warnings
	for dir in benches fuzz; do \
	    (cd $$dir && cargo clippy --locked --all-features --target-dir ../target -- -D warnings) || exit; \
	done

test-rust: tools
	cargo test --locked --all-features

# Name workloads with BENCH, such as `make bench BENCH=W1`. RocksDB takes part if it is installed.
bench:
	cd benches && cargo run --locked --release \
	    $$(pkg-config --exists rocksdb && echo --features rocksdb) -- $(BENCH)

sim:
	cargo run --locked --profile checked -p tidelog-sim -- --seeds $(SEEDS)

fuzz:
	cargo fuzz --version || cargo install --locked --root .tools cargo-fuzz
	for target in $(FUZZ); do \
	    cargo fuzz run --sanitizer none --features wire $$target -- -max_total_time=$(FUZZ_SECONDS) || exit; \
	done

# One group on each coordinator, side by side. Only an optimised build is held to the failover time.
CHAOS_TIME ?= 10m
chaos: tools
	cargo test --locked --release -p log-cli --features etcd --test group ten_leader -- --nocapture
	cargo run --locked --release -p tidelog-chaos -- --duration $(CHAOS_TIME)
