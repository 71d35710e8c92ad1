// Clients and nodes.

#include "harness.h"

#include <arpa/inet.h>
#include <sys/mman.h>
#include <sys/socket.h>

static tidelog_node *node;

// The port stays bound, but not listening, so that no other program is given it meanwhile.
static void reserve(char address[32]) {
  int held = socket(AF_INET, SOCK_STREAM, 0), on = 1;
  struct sockaddr_in at = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof at;
  CHECK(!setsockopt(held, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on));
  CHECK(!bind(held, (struct sockaddr *)&at, length) && !getsockname(held, (struct sockaddr *)&at, &length));
  snprintf(address, 32, "127.0.0.1:%d", ntohs(at.sin_port));
}

static void start_node(const char *id, const char *address, const char *peers, const tidelog_state_machine *machine) {
  tidelog_config *config;
  tidelog_node *started;
  OK(tidelog_config_new(id, &config));
  OK(tidelog_config_set(config, "id", id));
  OK(tidelog_config_set(config, "listen", address));
  OK(tidelog_config_set(config, "timeout", "5m"));
  if (peers) OK(tidelog_config_set(config, "peers", peers));
  OK(tidelog_node_start(config, machine, &started));
  __atomic_store_n(&node, started, __ATOMIC_SEQ_CST);
  tidelog_config_free(config);
}

static tidelog_log *connect_to(const char *url, uint64_t timeout_ms) {
  tidelog_log *log;
  tidelog_options *options = tidelog_options_new();
  OK(tidelog_options_set(options, TIDELOG_OPTION_TIMEOUT_MS, timeout_ms));
  OK(tidelog_connect(url, options, &log));
  tidelog_options_free(options);
  return log;
}

static void note_offset(void *slot, tidelog_status status, uint64_t offset) {
  OK(status);
  __atomic_store_n((uint64_t *)slot, offset, __ATOMIC_SEQ_CST);
}

static int completed;

static void note_failure(void *unused, tidelog_status status, uint64_t offset) {
  (void)unused;
  CHECK(status == TIDELOG_CLOSED || status == TIDELOG_OUTCOME_UNKNOWN);
  CHECK(offset == END && *tidelog_error_message());
  ADD(completed);
}

// SIGPIPE is at its default here, so one from a dead peer would end the test.
TEST(killing_the_leader_of_three_loses_and_repeats_nothing) {
  enum { ENTRIES = 200 };
  char addresses[3][32], peers[128], url[128], value[16];
  const char *ids[] = {"1", "2", "3"};
  for (int i = 0; i < 3; i++) reserve(addresses[i]);
  snprintf(peers, sizeof peers, "1=%s,2=%s,3=%s", addresses[0], addresses[1], addresses[2]);
  snprintf(url, sizeof url, "tidelog://%s,%s,%s", addresses[0], addresses[1], addresses[2]);
  int *leads = mmap(NULL, 3 * sizeof *leads, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  pid_t children[3];
  for (int i = 0; i < 3; i++) {
    if ((children[i] = spawn())) continue;
    start_node(ids[i], addresses[i], peers, NULL);
    for (uint64_t id;; usleep(5000)) {
      int is_leader = tidelog_node_leader(node, &id, NULL) == TIDELOG_OK && id == (uint64_t)i + 1;
      __atomic_store_n(&leads[i], is_leader, __ATOMIC_SEQ_CST);
    }
  }

  tidelog_log *log = connect_to(url, 300000);
  uint64_t offsets[ENTRIES], at_once;
  int leader = 0;
  for (int i = 0; i < ENTRIES; i++) {
    offsets[i] = END;
    snprintf(value, sizeof value, "%d", i);
    OK(tidelog_submit(log, value, strlen(value), note_offset, &offsets[i], &at_once));
    CHECK(at_once == END);
    if (i == ENTRIES / 4) OK(tidelog_sync(log));
    if (i == ENTRIES / 2) {
      UNTIL(LOAD(leads[leader = (leader + 1) % 3]));
      CHECK(!kill(children[leader], SIGKILL) && waitpid(children[leader], NULL, 0) > 0);
    }
  }
  UNTIL(LOAD(offsets[ENTRIES - 1]) != END);

  tidelog_reader *reader;
  const tidelog_entry *entry;
  OK(tidelog_read(log, END, END, &reader));
  for (int i = 0; i < ENTRIES; i++) {
    snprintf(value, sizeof value, "%d", i);
    OK(tidelog_reader_next(reader, &entry));
    CHECK(entry->offset == offsets[i] && is(entry->value, value));
  }
  GIVES(NONE, tidelog_reader_next(reader, &entry));
  OK(tidelog_cursor_commit(log, "mailer", 7));
  CHECK(!tidelog_cursor_offset(log, "mailer", &at_once) && at_once == 7);
  GIVES(INVALID_INPUT, tidelog_truncate_from(log, 0));

  for (int i = 0; i < 3; i++)
    if (i != leader) CHECK(!kill(children[i], SIGKILL) && waitpid(children[i], NULL, 0) > 0);
  OK(tidelog_submit(log, "late", 4, note_failure, NULL, NULL));
  tidelog_free(log);
  CHECK(completed == 1);
  GIVES(CLOSED, tidelog_reader_wait(reader, TIDELOG_FOREVER));
  tidelog_reader_free(reader);
}

TEST(a_cluster_that_is_down_is_unavailable) {
  char address[32], url[64];
  reserve(address);
  snprintf(url, sizeof url, "tidelog://%s", address);
  tidelog_log *log;
  tidelog_options *options = tidelog_options_new();
  OK(tidelog_options_set(options, TIDELOG_OPTION_TIMEOUT_MS, 50));
  GIVES(UNAVAILABLE, tidelog_connect(url, options, &log));
  tidelog_options_free(options);
}

typedef struct {
  uint64_t total;
  int restores;
} tally;

static int apply(void *context, const tidelog_entry *entry, tidelog_buffer *output) {
  tally *state = context;
  if (is(entry->value, "poison")) return tidelog_buffer_append(output, "cannot digest", 13), 1;
  if (is(entry->value, "reenter")) {
    GIVES(INVALID_INPUT, tidelog_node_propose(LOAD(node), "x", 1, NULL));
    GIVES(INVALID_INPUT, tidelog_node_catch_up(node));
    GIVES(INVALID_INPUT, tidelog_node_shutdown(node));
    CHECK(holds(tidelog_node_log(node), entry->offset, "reenter"));
  }
  state->total += entry->value.length;
  return tidelog_buffer_append(output, entry->value.data, entry->value.length);
}

static int save(void *context, tidelog_buffer *state) {
  return tidelog_buffer_append(state, &((tally *)context)->total, sizeof(uint64_t));
}

static int restore(void *context, const void *saved, size_t length, tidelog_buffer *reason) {
  tally *state = context;
  (void)reason;
  CHECK(length == sizeof state->total);
  memcpy(&state->total, saved, length);
  state->restores++;
  return 0;
}

static void start_alone(const char *address, tally *state) {
  tidelog_state_machine machine = {sizeof machine, state, apply, save, restore};
  start_node("1", address, NULL, &machine);
}

TEST(a_node_comes_back_from_its_checkpoint_and_the_entries_after_it) {
  char address[32];
  tally first = {0, 0}, second = {0, 0};
  tidelog_buffer *output = tidelog_buffer_new();
  uint64_t offset;
  reserve(address);
  start_alone(address, &first);
  CHECK(!strcmp(tidelog_node_address(node), address));
  OK(tidelog_node_propose(node, "abc", 3, output));
  CHECK(!tidelog_node_checkpoint(node, &offset) && offset == 1);
  OK(tidelog_node_propose(node, "de", 2, output));
  CHECK(is(tidelog_buffer_bytes(output), "de"));
  GIVES(INVALID_INPUT, tidelog_close(tidelog_node_log(node)));
  tidelog_buffer_free(output);
  tidelog_node_free(node);

  start_alone(address, &second);
  OK(tidelog_node_catch_up(node));
  CHECK(!tidelog_node_applied(node, &offset) && offset == 2);
  tidelog_node_free(node);
  CHECK(second.total == 5 && second.restores == 1);
}

TEST(apply_cannot_deadlock_its_node_and_its_failure_skips_nothing) {
  tally state = {0, 0};
  start_alone("127.0.0.1:0", &state);
  OK(tidelog_node_propose(node, "reenter", 7, NULL));
  GIVES(OUTCOME_UNKNOWN, tidelog_node_propose(node, "poison", 6, NULL));
  CHECK(append(tidelog_node_log(node), "after") == 2);
  GIVES(IO, tidelog_node_applied(node, NULL));
  SAYS("offset 1: cannot digest");
  tidelog_node_free(node);
  CHECK(state.total == 7);
}

// The runner has made the certificates, as the manual does.
static void set_tls_environment(const char *cert, const char *key) {
  CHECK(!setenv("TIDELOG_TLS_CA", "../ca.pem", 1));
  CHECK(!setenv("TIDELOG_TLS_CERT", cert, 1) && !setenv("TIDELOG_TLS_KEY", key, 1));
}

TEST(tls_comes_from_the_options_or_else_from_the_environment) {
  char url[64];
  tidelog_log *log;
  set_tls_environment("../node.pem", "../node.key");
  start_node("1", "127.0.0.1:0", NULL, NULL);
  snprintf(url, sizeof url, "tidelog://%s", tidelog_node_address(node));

  set_tls_environment("../app.pem", "../app.key");
  log = connect_to(url, 300000);
  CHECK(append(log, "secret") == 0 && holds(log, 0, "secret"));
  GIVES(INVALID_INPUT, tidelog_trim_before(log, 0));
  SAYS("tidelog:admin");
  tidelog_free(log);

  tidelog_options *options = tidelog_options_new();
  OK(tidelog_options_set(options, TIDELOG_OPTION_TIMEOUT_MS, 300000));
  OK(tidelog_options_set_tls(options, "../ca.pem", "../admin.pem", "../admin.key"));
  OK(tidelog_connect(url, options, &log));
  OK(tidelog_trim_before(log, 0));
  tidelog_options_free(options);
  tidelog_free(log);

  CHECK(!clearenv());
  GIVES(INVALID_INPUT, tidelog_connect(url, NULL, &log));
  SAYS("needs TLS");
  tidelog_node_free(node);
}

static void ignore_outcome(void *unused, tidelog_status status, uint64_t offset) {
  (void)unused, (void)status, (void)offset;
}

// If a thread of the library took the signal, its default action would end the test.
TEST(a_signal_that_the_host_blocks_after_opening_waits_for_its_sigwait) {
  char url[64];
  start_node("1", "127.0.0.1:0", NULL, NULL);
  snprintf(url, sizeof url, "tidelog://%s", tidelog_node_address(node));
  tidelog_log *logs[] = {open_with(0, 0), connect_to(url, 300000)};
  for (int i = 0; i < 2; i++) {
    OK(tidelog_submit(logs[i], "a", 1, ignore_outcome, NULL, NULL));
    append(logs[i], "b");
  }
  sigset_t terminate;
  int taken;
  CHECK(!sigemptyset(&terminate) && !sigaddset(&terminate, SIGTERM));
  CHECK(!pthread_sigmask(SIG_BLOCK, &terminate, NULL) && !kill(getpid(), SIGTERM));
  CHECK(!sigwait(&terminate, &taken) && taken == SIGTERM);
  for (int i = 0; i < 2; i++) tidelog_free(logs[i]);
  tidelog_node_free(node);
}
