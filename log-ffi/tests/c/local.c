// What a log in a directory does.

#include "harness.h"

#include <glob.h>
#include <sys/stat.h>

#include <errno.h>
#include <glob.h>

static void push_keyed(tidelog_batch *batch, const char *key, const char *value) {
  tidelog_record record = {.size = sizeof record, .key = {key, strlen(key)}};
  if (value) record.value = (tidelog_bytes){value, strlen(value)};
  record.flags = value ? 0 : TIDELOG_RECORD_TOMBSTONE;
  OK(tidelog_batch_push_record(batch, &record));
}

TEST(the_header_and_the_library_agree_on_the_version) {
  unsigned major, minor, patch;
  CHECK(sscanf(tidelog_version(), "%u.%u.%u", &major, &minor, &patch) == 3);
  CHECK(major * 1000000 + minor * 1000 + patch == TIDELOG_VERSION_NUMBER);
  CHECK(tidelog_version_number() == TIDELOG_VERSION_NUMBER);
}

TEST(every_part_of_an_entry_comes_back_after_reopening) {
  tidelog_log *log = open_with(0, 0);
  tidelog_header headers[] = {{{"a", 1}, {"1", 1}}, {{"b", 1}, {NULL, 0}}};
  tidelog_record full = {sizeof full, TIDELOG_RECORD_TIMESTAMP, -7, {"k", 1}, {"v", 1}, headers, 2};
  tidelog_batch *batch = tidelog_batch_new();
  OK(tidelog_batch_push_record(batch, &full));
  OK(tidelog_batch_push(batch, NULL, 0));
  push_keyed(batch, "", NULL);
  OK(tidelog_append_batch(log, batch, NULL));
  tidelog_batch_free(batch);
  tidelog_free(log);

  tidelog_reader *reader;
  const tidelog_entry *entry;
  log = open_with(TIDELOG_OPTION_READ_ONLY, 1);
  GIVES(READ_ONLY, tidelog_append(log, "x", 1, NULL));
  OK(tidelog_read(log, END, END, &reader));
  OK(tidelog_reader_next(reader, &entry));
  CHECK(entry->timestamp == -7 && is(entry->key, "k") && is(entry->value, "v"));
  CHECK(entry->header_count == 2 && is(entry->headers[0].value, "1") && is(entry->headers[1].name, "b"));
  OK(tidelog_reader_next(reader, &entry));
  CHECK(entry->offset == 1 && !entry->key.data && is(entry->value, "") && !entry->header_count);
  OK(tidelog_reader_next(reader, &entry));
  CHECK(is(entry->key, "") && !entry->value.data);
  GIVES(NONE, tidelog_reader_next(reader, &entry));
  tidelog_reader_free(reader);
  tidelog_free(log);
}

TEST(a_retry_is_stored_once_and_a_stale_condition_not_at_all) {
  tidelog_log *log = open_with(0, 0);
  tidelog_batch *batch = tidelog_batch_new();
  uint64_t number;
  GIVES(NONE, tidelog_last_sequence(log, 9, &number));
  OK(tidelog_batch_push(batch, "a", 1));
  OK(tidelog_batch_set_producer(batch, 9, 5));
  for (int attempt = 0; attempt < 2; attempt++) CHECK(!tidelog_append_batch(log, batch, &number) && number == 0);
  CHECK(!tidelog_last_sequence(log, 9, &number) && number == 5);
  OK(tidelog_batch_clear(batch));
  OK(tidelog_batch_push(batch, "b", 1));
  OK(tidelog_batch_set_if_next_offset(batch, 1));
  OK(tidelog_append_batch(log, batch, NULL));
  GIVES(CONFLICT, tidelog_append_batch(log, batch, NULL));
  CHECK(!tidelog_next_offset(log, &number) && number == 2);
  tidelog_batch_free(batch);
  tidelog_free(log);
}

TEST(a_submitted_entry_is_read_only_once_it_is_synced) {
  tidelog_log *log = open_with(TIDELOG_OPTION_SYNC_INTERVAL_MS, TIDELOG_FOREVER);
  tidelog_reader *reader;
  uint64_t offset = 9;
  OK(tidelog_read(log, 0, 1, &reader));
  CHECK(!tidelog_submit(log, "a", 1, NULL, NULL, &offset) && offset == 0);
  GIVES(TIMED_OUT, tidelog_reader_wait(reader, 5));
  OK(tidelog_sync_to(log, offset));
  OK(tidelog_reader_wait(reader, TIDELOG_FOREVER));
  const tidelog_entry *entry;
  OK(tidelog_reader_next(reader, &entry));
  GIVES(NONE, tidelog_reader_wait(reader, TIDELOG_FOREVER));
  tidelog_reader_free(reader);
  tidelog_free(log);
}

TEST(cursors_are_listed_in_order_and_can_be_deleted_by_the_listed_name) {
  tidelog_log *log = open_with(0, 0);
  tidelog_cursor_list *list;
  const char *name;
  size_t length;
  uint64_t offset;
  append(log, "a");
  OK(tidelog_cursor_commit(log, "mailer", 1));
  OK(tidelog_cursor_commit(log, "audit", 0));
  OK(tidelog_cursors(log, &list));
  OK(tidelog_cursor_list_next(list, &name, &length, &offset));
  CHECK(!strcmp(name, "audit") && length == 5 && offset == 0);
  OK(tidelog_cursor_delete(log, name));
  GIVES(NONE, tidelog_cursor_offset(log, "audit", NULL));
  OK(tidelog_cursor_list_next(list, &name, NULL, &offset));
  GIVES(NONE, tidelog_cursor_list_next(list, NULL, NULL, NULL));
  tidelog_free(log);
  CHECK(!strcmp(name, "mailer") && offset == 1);
  tidelog_cursor_list_free(list);
}

TEST(a_cursor_moves_only_from_where_it_is_expected) {
  tidelog_log *log = open_with(0, 0);
  uint64_t offset;
  append(log, "a");
  GIVES(NONE, tidelog_cursor_offset(log, "mailer", &offset));
  OK(tidelog_cursor_commit_if(log, "mailer", END, 0));
  GIVES(CONFLICT, tidelog_cursor_commit_if(log, "mailer", END, 1));
  OK(tidelog_cursor_commit(log, "mailer", 1));
  CHECK(!tidelog_cursor_offset(log, "mailer", &offset) && offset == 1);
  OK(tidelog_cursor_delete(log, "mailer"));
  GIVES(NONE, tidelog_cursor_offset(log, "mailer", &offset));
  tidelog_free(log);
}

TEST(only_a_whole_and_committed_checkpoint_is_installed) {
  tidelog_log *log = open_with(0, 0);
  tidelog_checkpoint_writer *writer;
  tidelog_checkpoint *saved;
  append(log, "a");
  OK(tidelog_checkpoint_begin(log, 1, &writer));
  tidelog_checkpoint_abort(writer);
  OK(tidelog_checkpoint_begin(log, 1, &writer));
  GIVES(INVALID_INPUT, tidelog_checkpoint_write(writer, NULL, 3));
  GIVES(INVALID_INPUT, tidelog_checkpoint_commit(writer));
  GIVES(NONE, tidelog_latest_checkpoint(log, &saved));

  OK(tidelog_checkpoint_begin(log, 1, &writer));
  OK(tidelog_checkpoint_write(writer, "sta", 3));
  OK(tidelog_checkpoint_write(writer, "te", 2));
  OK(tidelog_checkpoint_commit(writer));
  OK(tidelog_latest_checkpoint(log, &saved));
  tidelog_free(log);
  char state[8];
  size_t length;
  CHECK(tidelog_checkpoint_offset(saved) == 1 && tidelog_checkpoint_size(saved) == 5);
  OK(tidelog_checkpoint_read(saved, 1, state, sizeof state, &length));
  CHECK(length == 4 && !memcmp(state, "tate", 4));
  CHECK(!tidelog_checkpoint_read(saved, END, state, sizeof state, &length) && length == 0);
  tidelog_checkpoint_free(saved);
}

TEST(trim_truncate_and_compact_remove_what_they_say) {
  tidelog_log *log = open_with(0, 0);
  tidelog_batch *batch = tidelog_batch_new();
  const char *values[] = {"0", "1", "2", "3"};
  for (int i = 0; i < 4; i++) push_keyed(batch, "k", values[i]);
  OK(tidelog_append_batch(log, batch, NULL));
  tidelog_batch_free(batch);
  append(log, "cut");
  OK(tidelog_truncate_from(log, 4));
  OK(tidelog_trim_before(log, 1));
  OK(tidelog_compact(log));

  tidelog_reader *reader;
  tidelog_entry *entry;
  uint64_t number;
  GIVES(GONE, tidelog_read(log, 0, END, &reader));
  CHECK(!reader && tidelog_error_first_offset() == 1);
  GIVES(NONE, tidelog_get(log, 2, &entry));
  CHECK(holds(log, 3, "3"));
  CHECK(!tidelog_first_offset(log, &number) && number == 1);
  CHECK(!tidelog_high_watermark(log, &number) && number == 4);
  CHECK(!tidelog_offset_at(log, INT64_MAX, &number) && number == 4);
  CHECK(!tidelog_verify(log, &number) && number == 1);
  tidelog_free(log);
}

static long bytes_of_packs(void) {
  glob_t found;
  struct stat about = {0};
  if (!glob("log/*.pack", 0, NULL, &found)) CHECK(found.gl_pathc == 1 && !stat(found.gl_pathv[0], &about));
  globfree(&found);
  return about.st_size;
}

TEST(a_compressed_log_is_packed_and_read_with_no_setting) {
  tidelog_options *options = tidelog_options_new();
  GIVES(INVALID_INPUT, tidelog_options_set(options, TIDELOG_OPTION_COMPRESSION, 260));
  tidelog_options_free(options);
  tidelog_log *log = open_with(TIDELOG_OPTION_COMPRESSION, TIDELOG_COMPRESSION_LZ4);
  const char *event = "the same event, again and again and again";
  for (int i = 0; i < 300; i++) append(log, event);
  CHECK(bytes_of_packs() == 0);
  OK(tidelog_pack(log));
  CHECK(bytes_of_packs() > 0 && bytes_of_packs() < 2000);
  tidelog_free(log);
  log = open_with(TIDELOG_OPTION_READ_ONLY, 1);
  CHECK(holds(log, 0, event) && holds(log, 299, event));
  tidelog_free(log);
}

static void flip_a_byte_of(const char *text) {
  static char content[1 << 16];
  glob_t files;
  int flipped = 0;
  CHECK(glob("log/*", 0, NULL, &files) == 0);
  for (size_t i = 0; i < files.gl_pathc; i++) {
    FILE *file = fopen(files.gl_pathv[i], "r+");
    if (!file) continue;
    size_t length = fread(content, 1, sizeof content, file);
    for (size_t at = 0; at + strlen(text) <= length; at++)
      if (!memcmp(content + at, text, strlen(text))) flipped += !fseek(file, (long)at, SEEK_SET) && fputc('!', file);
    fclose(file);
  }
  globfree(&files);
  CHECK(flipped == 1);
}

static void refuse_to_reenter(void *calls, tidelog_level level, const char *message) {
  CHECK(level >= TIDELOG_LEVEL_ERROR && level <= TIDELOG_LEVEL_INFO && *message);
  GIVES(INVALID_INPUT, tidelog_set_logger(TIDELOG_LEVEL_INFO, NULL, NULL));
  ADD(*(int *)calls);
}

TEST(damage_is_reported_each_time_and_never_looks_like_the_end) {
  tidelog_log *log = open_with(0, 0);
  append(log, "precious");
  append(log, "later");
  tidelog_free(log);
  log = open_with(0, 0);
  flip_a_byte_of("precious");
  tidelog_reader *reader;
  const tidelog_entry *entry;
  OK(tidelog_read(log, 0, END, &reader));
  for (int attempt = 0; attempt < 3; attempt++) GIVES(DAMAGED, tidelog_reader_next(reader, &entry));
  GIVES(DAMAGED, tidelog_verify(log, NULL));
  SAYS("offset 0");
  tidelog_reader_free(reader);
  tidelog_free(log);
}

TEST(the_logger_hears_of_damage_and_cannot_call_back) {
  int calls = 0;
  tidelog_log *log = open_with(0, 0);
  tidelog_checkpoint_writer *writer;
  tidelog_checkpoint *saved;
  OK(tidelog_checkpoint_begin(log, 0, &writer));
  OK(tidelog_checkpoint_write(writer, "precious", 8));
  OK(tidelog_checkpoint_commit(writer));
  flip_a_byte_of("precious");
  OK(tidelog_set_logger(TIDELOG_LEVEL_INFO, refuse_to_reenter, &calls));
  GIVES(DAMAGED, tidelog_latest_checkpoint(log, &saved));
  OK(tidelog_set_logger(0, NULL, NULL));
  int heard = LOAD(calls);
  GIVES(DAMAGED, tidelog_latest_checkpoint(log, &saved));
  CHECK(heard > 0 && LOAD(calls) == heard);
  tidelog_free(log);
}

TEST(a_failed_open_says_why) {
  tidelog_log *log = open_with(0, 0), *other;
  GIVES(LOCKED, tidelog_open("log", NULL, &other));
  CHECK(!other);
  tidelog_free(log);
  char name[400] = {0};
  memset(name, 'x', sizeof name - 1);
  GIVES(IO, tidelog_open(name, NULL, &other));
  CHECK(tidelog_error_errno() == ENAMETOOLONG);
}

TEST(values_come_in_runs_that_outlive_the_log) {
  tidelog_log *log = open_with(0, 0);
  tidelog_batch *batch = tidelog_batch_new();
  const char *texts[] = {"zero", "one", "two", NULL, "four"};
  for (int i = 0; i < 5; i++) push_keyed(batch, "k", texts[i]);
  OK(tidelog_append_batch(log, batch, NULL));
  tidelog_batch_free(batch);
  append(log, "five");

  tidelog_reader *reader;
  tidelog_bytes values[8];
  size_t count;
  uint64_t first;
  OK(tidelog_read(log, 0, END, &reader));
  GIVES(INVALID_INPUT, tidelog_reader_next_values(reader, values, 0, &count, NULL));
  GIVES(INVALID_INPUT, tidelog_reader_next_values(reader, NULL, 8, &count, NULL));
  CHECK(tidelog_reader_next_values(reader, values, SIZE_MAX, &count, NULL) > TIDELOG_OK);
  OK(tidelog_reader_next_values(reader, values, 2, &count, &first));
  CHECK(count == 2 && first == 0 && is(values[0], "zero") && is(values[1], "one"));
  OK(tidelog_reader_next_values(reader, values, 8, &count, &first));
  CHECK(count == 3 && first == 2 && tidelog_reader_next_offset(reader) == 5);
  OK(tidelog_trim_before(log, 6));
  tidelog_free(log);
  CHECK(is(values[0], "two") && !values[1].data && is(values[2], "four"));
  CHECK(tidelog_reader_next_values(reader, values, 8, &count, NULL) > TIDELOG_OK && count == 0);
  tidelog_reader_free(reader);
}
