# The C and C++ interface: installing, testing and measuring it.

PREFIX ?= /usr/local
# With REPLICATION=no the libraries hold only the local log, and neither tokio nor TLS.
REPLICATION ?= yes

.PHONY: install header lint-c test-c bench-c

lint: lint-c
test: test-c
bench: $(if $(filter C,$(or $(BENCH),C)),bench-c)

install:
ifeq ($(REPLICATION),no)
	cargo build --locked --profile $(PROFILE) -p log-cli
	cargo build --locked --profile $(PROFILE) -p log-ffi --no-default-features
else
	cargo build --locked --profile $(PROFILE) -p log-cli -p log-ffi
endif
	log-ffi/packaging/install "$(BUILT)" "$(PREFIX)" "$(DESTDIR)"

header:
	TIDELOG_WRITE_HEADER=1 cargo test --locked -p log-ffi --test header

lint-c:
	cargo clippy --locked -p log-ffi --no-default-features -- -D warnings
	tree=$$(cargo tree --locked -p log-ffi --no-default-features --edges normal) && \
	    ! echo "$$tree" | grep -E 'tokio|openraft|rustls'

test-c: build
	log-ffi/tests/run "$(TARGET)/debug"

# C_BENCH is the number of entries and of rounds. `make bench` runs it unless BENCH names others.
C_BENCH ?= 500000 101
bench-c:
	cargo build --locked --profile $(PROFILE) -p log-cli -p log-ffi --lib --example c-beside-rust
	ln -sf libtidelog.so "$(BUILT)/libtidelog.so.0"
	$(CC) -std=c99 -O2 -Wall -Wextra -Werror -pedantic -Ilog-ffi/include benches/c/workload.c \
	    -L"$(BUILT)" -ltidelog -Wl,-rpath,'$$ORIGIN' -o "$(BUILT)/c-workload"
	"$(BUILT)/examples/c-beside-rust" "$(BUILT)/c-workload" "$(TARGET)/c-bench" $(C_BENCH)
