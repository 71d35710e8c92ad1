// Whatever can be checked gives a status, and stores nothing.

#include "harness.h"

#define REFUSED(call) GIVES(INVALID_INPUT, call)

TEST(null_handles_are_refused_and_freeing_them_does_nothing) {
  tidelog_reader *reader;
  tidelog_entry *entry;
  const tidelog_entry *next;
  tidelog_checkpoint_writer *writer;
  tidelog_checkpoint *saved;
  tidelog_node *node;
  tidelog_status statuses[] = {
      tidelog_close(NULL), tidelog_first_offset(NULL, NULL), tidelog_high_watermark(NULL, NULL),
      tidelog_next_offset(NULL, NULL), tidelog_offset_at(NULL, 0, NULL),
      tidelog_last_sequence(NULL, 0, NULL), tidelog_append(NULL, "", 0, NULL),
      tidelog_append_batch(NULL, NULL, NULL), tidelog_submit(NULL, "", 0, NULL, NULL, NULL),
      tidelog_submit_batch(NULL, NULL, NULL, NULL, NULL), tidelog_sync(NULL), tidelog_sync_to(NULL, 0),
      tidelog_entry_clone(NULL, &entry), tidelog_read(NULL, 0, 0, &reader),
      tidelog_reader_next(NULL, &next), tidelog_reader_wait(NULL, 0), tidelog_get(NULL, 0, &entry),
      tidelog_batch_push(NULL, "", 0), tidelog_batch_push_record(NULL, NULL),
      tidelog_batch_set_producer(NULL, 0, 0), tidelog_batch_set_if_next_offset(NULL, 0),
      tidelog_batch_clear(NULL), tidelog_options_set(NULL, 1, 1), tidelog_options_set_tls(NULL, "", "", ""),
      tidelog_cursor_offset(NULL, "c", NULL), tidelog_cursor_commit(NULL, "c", 0),
      tidelog_cursor_commit_if(NULL, "c", 0, 0), tidelog_cursor_delete(NULL, "c"),
      tidelog_cursors(NULL, NULL), tidelog_cursor_list_next(NULL, NULL, NULL, NULL),
      tidelog_checkpoint_begin(NULL, 0, &writer), tidelog_checkpoint_write(NULL, "", 0),
      tidelog_checkpoint_commit(NULL), tidelog_latest_checkpoint(NULL, &saved),
      tidelog_checkpoint_read(NULL, 0, NULL, 0, NULL), tidelog_trim_before(NULL, 0),
      tidelog_truncate_from(NULL, 0), tidelog_compact(NULL), tidelog_pack(NULL), tidelog_verify(NULL, NULL),
      tidelog_config_set(NULL, "id", "1"), tidelog_config_load(NULL, "f"),
      tidelog_buffer_append(NULL, "", 0), tidelog_node_start(NULL, NULL, &node),
      tidelog_node_propose(NULL, "", 0, NULL), tidelog_node_applied(NULL, NULL),
      tidelog_node_catch_up(NULL), tidelog_node_inspect(NULL, NULL, NULL),
      tidelog_node_checkpoint(NULL, NULL), tidelog_node_leader(NULL, NULL, NULL),
      tidelog_node_shutdown(NULL)};
  for (size_t i = 0; i < sizeof statuses / sizeof *statuses; i++) REFUSED(statuses[i]);
  SAYS("must not be NULL");
  CHECK(tidelog_reader_next_offset(NULL) == END && tidelog_checkpoint_offset(NULL) == END);
  CHECK(!tidelog_checkpoint_size(NULL) && !tidelog_buffer_bytes(NULL).length);
  CHECK(!tidelog_node_log(NULL) && !*tidelog_node_address(NULL));
  tidelog_free(NULL), tidelog_entry_free(NULL), tidelog_reader_free(NULL), tidelog_batch_free(NULL);
  tidelog_options_free(NULL), tidelog_checkpoint_abort(NULL), tidelog_checkpoint_free(NULL);
  tidelog_config_free(NULL), tidelog_buffer_free(NULL), tidelog_node_free(NULL);
}

TEST(null_is_empty_only_with_a_length_of_zero) {
  tidelog_log *log = open_with(0, 0), *other;
  REFUSED(tidelog_open(NULL, NULL, &other));
  REFUSED(tidelog_open("other", NULL, NULL));
  REFUSED(tidelog_connect(NULL, NULL, &other));
  REFUSED(tidelog_read(log, 0, END, NULL));
  REFUSED(tidelog_get(log, 0, NULL));
  REFUSED(tidelog_cursor_commit(log, NULL, 0));
  REFUSED(tidelog_append(log, NULL, 1, NULL));
  OK(tidelog_append(log, NULL, 0, NULL));
  CHECK(holds(log, 0, "") && access("other", F_OK) != 0);
  tidelog_free(log);
}

TEST(lengths_past_the_limit_are_refused_unread) {
  tidelog_log *log = open_with(TIDELOG_OPTION_ENTRY_BYTES, 4);
  tidelog_batch *batch = tidelog_batch_new();
  size_t lengths[] = {5, 1 << 30, SIZE_MAX / 2 + 1, SIZE_MAX};
  for (int i = 0; i < 4; i++) {
    GIVES(TOO_LARGE, tidelog_append(log, "x", lengths[i], NULL));
    GIVES(TOO_LARGE, tidelog_submit(log, "x", lengths[i], NULL, NULL, NULL));
  }
  GIVES(TOO_LARGE, tidelog_batch_push(batch, "x", SIZE_MAX));
  tidelog_header header = {{"a", 1}, {"b", 1}};
  tidelog_record record = {.size = sizeof record, .headers = &header, .header_count = SIZE_MAX};
  GIVES(TOO_LARGE, tidelog_batch_push_record(batch, &record));
  CHECK(append(log, "fits") == 0);
  tidelog_batch_free(batch);
  tidelog_free(log);
}

TEST(the_largest_offset_is_no_way_round_a_check) {
  tidelog_log *log = open_with(0, 0);
  tidelog_batch *batch = tidelog_batch_new();
  tidelog_checkpoint_writer *writer;
  tidelog_entry *entry;
  append(log, "a");
  GIVES(NONE, tidelog_get(log, END, &entry));
  REFUSED(tidelog_batch_set_if_next_offset(batch, END));
  REFUSED(tidelog_sync_to(log, END));
  REFUSED(tidelog_cursor_commit(log, "c", END));
  REFUSED(tidelog_checkpoint_begin(log, END, &writer));
  CHECK(tidelog_trim_before(log, END) > TIDELOG_OK && holds(log, 0, "a"));
  tidelog_batch_free(batch);
  tidelog_free(log);
}

static void ignore(void *context, tidelog_level level, const char *message) {
  (void)context, (void)level, (void)message;
}

TEST(unknown_and_misplaced_options_are_refused) {
  tidelog_options *options = tidelog_options_new();
  tidelog_log *log;
  REFUSED(tidelog_options_set(options, 0, 1));
  REFUSED(tidelog_options_set(options, UINT32_MAX, 1));
  REFUSED(tidelog_options_set(options, TIDELOG_OPTION_READ_ONLY, 2));
  REFUSED(tidelog_set_logger(99, ignore, NULL));
  OK(tidelog_options_set(options, TIDELOG_OPTION_CREATE, 0));
  GIVES(NOT_A_LOG, tidelog_open(".", options, &log));
  REFUSED(tidelog_connect("", options, &log));
  SAYS("tidelog_open only");
  OK(tidelog_options_set(options, TIDELOG_OPTION_INSECURE, 1));
  REFUSED(tidelog_open("log", options, &log));
  tidelog_options_free(options);

  tidelog_config *config;
  OK(tidelog_config_new("node", &config));
  REFUSED(tidelog_config_set(config, "max_lagg", "1s"));
  SAYS("max_lagg");
  tidelog_config_free(config);
}

TEST(a_record_from_a_newer_header_is_taken_if_nothing_is_lost) {
  tidelog_batch *batch = tidelog_batch_new();
  struct {
    tidelog_record known;
    uint64_t newer;
  } record = {{.size = 0}, 0};
  REFUSED(tidelog_batch_push_record(batch, &record.known));
  record.known.size = sizeof record;
  OK(tidelog_batch_push_record(batch, &record.known));
  record.known.flags = 4;
  REFUSED(tidelog_batch_push_record(batch, &record.known));
  record.known.flags = TIDELOG_RECORD_TOMBSTONE;
  REFUSED(tidelog_batch_push_record(batch, &record.known));
  record.newer = 1;
  GIVES(UNSUPPORTED, tidelog_batch_push_record(batch, &record.known));
  tidelog_batch_free(batch);
}

TEST(a_path_is_any_bytes_but_a_name_is_utf8) {
  tidelog_log *log;
  OK(tidelog_open("caf\xe9", NULL, &log));
  CHECK(append(log, "a") == 0 && access("caf\xe9", F_OK) == 0);
  REFUSED(tidelog_cursor_commit(log, "caf\xe9", 0));
  SAYS("UTF-8");
  tidelog_free(log);
}

TEST(a_clusters_url_does_not_become_a_directory) {
  tidelog_log *log;
  GIVES(INVALID_INPUT, tidelog_open("tidelog://127.0.0.1:7001", NULL, &log));
  SAYS("tidelog_connect");
  CHECK(access("tidelog:", F_OK) != 0);
}

TEST(an_address_with_a_missing_or_wrong_scheme_does_not_become_a_directory) {
  const char *names[] = {"127.0.0.1:7001", "tcp://127.0.0.1:7001"};
  tidelog_log *log;
  tidelog_config *config;
  tidelog_node *node;
  for (int i = 0; i < 2; i++) {
    REFUSED(tidelog_open(names[i], NULL, &log));
    SAYS("tidelog://HOST:PORT");
    REFUSED(tidelog_connect(names[i], NULL, &log));
    SAYS("tidelog://HOST:PORT");
    OK(tidelog_config_new(names[i], &config));
    OK(tidelog_config_set(config, "listen", "127.0.0.1:0"));
    REFUSED(tidelog_node_start(config, NULL, &node));
    SAYS("tidelog://HOST:PORT");
    tidelog_config_free(config);
  }
  CHECK(access("127.0.0.1:7001", F_OK) != 0 && access("tcp:", F_OK) != 0);
  OK(tidelog_open("./127.0.0.1:7001", NULL, &log));
  tidelog_free(log);
}
