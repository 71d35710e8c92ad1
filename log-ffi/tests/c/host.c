// Living in someone else's process: its threads, forks, signals, buffers and exit.

#include "harness.h"

#include <glob.h>

static tidelog_log *log_;
static int progress;

enum { THREADS = 8, EACH = 50 };

static void *append_and_read(void *id) {
  for (int i = 0; i < EACH; i++) {
    char value[32];
    snprintf(value, sizeof value, "%d-%d", *(int *)id, i);
    CHECK(holds(log_, append(log_, value), value));
  }
  return NULL;
}

TEST(eight_threads_share_one_handle) {
  pthread_t threads[THREADS];
  int ids[THREADS], seen[THREADS] = {0};
  tidelog_reader *reader;
  const tidelog_entry *entry;
  log_ = open_with(TIDELOG_OPTION_SEGMENT_BYTES, 8192);
  OK(tidelog_read(log_, 0, THREADS * EACH, &reader));
  for (int i = 0; i < THREADS; i++) ids[i] = i, threads[i] = start(append_and_read, &ids[i]);
  while (tidelog_reader_wait(reader, TIDELOG_FOREVER) == TIDELOG_OK) {
    char expected[32];
    OK(tidelog_reader_next(reader, &entry));
    int id = *(const char *)entry->value.data - '0';
    snprintf(expected, sizeof expected, "%d-%d", id, seen[id]++);
    CHECK(is(entry->value, expected));
  }
  for (int i = 0; i < THREADS; i++) CHECK(!pthread_join(threads[i], NULL) && seen[i] == EACH);
  tidelog_reader_free(reader);
  tidelog_free(log_);
}

static void *tail_until_closed(void *reader) {
  GIVES(CLOSED, tidelog_reader_wait(reader, TIDELOG_FOREVER));
  return NULL;
}

static void *append_until_closed(void *unused) {
  tidelog_status status;
  while ((status = tidelog_append(log_, "more", 4, NULL)) == TIDELOG_OK) ADD(progress);
  GIVES(CLOSED, status);
  return unused;
}

TEST(closing_ends_waiting_calls_and_leaves_entries_valid) {
  tidelog_reader *reader, *tail;
  const tidelog_entry *entry;
  tidelog_entry *kept;
  log_ = open_with(0, 0);
  append(log_, "first");
  OK(tidelog_read(log_, 0, END, &reader));
  OK(tidelog_reader_next(reader, &entry));
  OK(tidelog_entry_clone(entry, &kept));
  OK(tidelog_read(log_, 1000000000, END, &tail));
  pthread_t tailing = start(tail_until_closed, tail), appending = start(append_until_closed, NULL);
  UNTIL(LOAD(progress) > 10);
  OK(tidelog_close(log_));
  OK(tidelog_close(log_));
  CHECK(!pthread_join(tailing, NULL) && !pthread_join(appending, NULL));
  tidelog_free(log_);

  uint64_t end;
  log_ = open_with(0, 0);
  CHECK(!tidelog_next_offset(log_, &end) && end == 1 + (uint64_t)progress);
  tidelog_free(log_);
  CHECK(is(entry->value, "first"));
  GIVES(CLOSED, tidelog_reader_next(reader, &entry));
  tidelog_reader_free(reader);
  tidelog_reader_free(tail);
  CHECK(is(kept->value, "first"));
  tidelog_entry_free(kept);
}

static void count(void *context, tidelog_status status, uint64_t offset) {
  (void)context, (void)offset;
  OK(status);
  ADD(progress);
}

// The sanitizer's allocator is not safe to fork while another thread is in it.
static void wait_until_other_threads_sleep(void) {
  for (int awake = 2; awake > 1; usleep(1000)) {
    glob_t tasks;
    CHECK(glob("/proc/self/task/*/stat", 0, NULL, &tasks) == 0);
    awake = 0;
    for (size_t i = 0; i < tasks.gl_pathc; i++) {
      char state = 'S';
      FILE *file = fopen(tasks.gl_pathv[i], "r");
      if (!file) continue;
      awake += fscanf(file, "%*d (%*[^)]) %c", &state) == 1 && state != 'S';
      fclose(file);
    }
    globfree(&tasks);
  }
}

TEST(a_forked_child_gets_an_error_and_leaves_the_parent_alone) {
  tidelog_reader *reader;
  const tidelog_entry *entry;
  tidelog_log *own;
  log_ = open_with(0, 0);
  OK(tidelog_submit(log_, "before", 6, count, NULL, NULL));
  UNTIL(LOAD(progress));
  OK(tidelog_read(log_, 0, END, &reader));
  for (int uses_it = 0; uses_it < 2; uses_it++) {
    wait_until_other_threads_sleep();
    pid_t child = spawn();
    if (child == 0 && uses_it) {
      GIVES(FORKED, tidelog_append(log_, "child", 5, NULL));
      GIVES(FORKED, tidelog_submit(log_, "child", 5, count, NULL, NULL));
      GIVES(FORKED, tidelog_reader_next(reader, &entry));
      tidelog_reader_free(reader);
      tidelog_free(log_);
      OK(tidelog_open("own", NULL, &own));
      CHECK(append(own, "child") == 0);
    }
    if (child == 0) exit(0);
    expect_success(child);
  }
  GIVES(LOCKED, tidelog_open("log", NULL, &own));
  CHECK(append(log_, "after") == 1 && holds(log_, 0, "before"));
  tidelog_reader_free(reader);
  tidelog_free(log_);
}

static void on_interrupt(int number) { (void)number, ADD(progress); }

TEST(an_interrupt_during_a_tail_reaches_the_hosts_handler) {
  struct sigaction before[32], after;
  tidelog_reader *tail;
  signal(SIGINT, on_interrupt);
  for (int number = 1; number < 32; number++) sigaction(number, NULL, &before[number]);
  log_ = open_with(0, 0);
  OK(tidelog_read(log_, 0, END, &tail));
  pthread_t tailing = start(tail_until_closed, tail);
  wait_until_other_threads_sleep();
  CHECK(pthread_kill(tailing, SIGINT) == 0);
  UNTIL(LOAD(progress));
  CHECK(!tidelog_close(log_) && !pthread_join(tailing, NULL));
  for (int number = 1; number < 32; number++)
    CHECK(!sigaction(number, NULL, &after) && after.sa_handler == before[number].sa_handler);
  tidelog_reader_free(tail);
  tidelog_free(log_);
}

TEST(exiting_in_the_middle_of_calls_keeps_what_was_acknowledged) {
  pid_t child = spawn();
  if (child == 0) {
    tidelog_reader *tail;
    log_ = open_with(0, 0);
    OK(tidelog_read(log_, 1000000000, END, &tail));
    start(tail_until_closed, tail);
    start(append_until_closed, NULL);
    UNTIL(LOAD(progress) >= 20);
    exit(0);
  }
  expect_success(child);
  uint64_t entries;
  log_ = open_with(0, 0);
  CHECK(!tidelog_verify(log_, &entries) && entries >= 20);
  tidelog_free(log_);
}

static char changing[1 << 18];

static void *scribble(void *unused) {
  for (int fill = 0; !LOAD(progress); fill++) memset(changing, fill, sizeof changing);
  return unused;
}

TEST(a_buffer_that_changes_cannot_spoil_a_checksum) {
  char value[] = "kept";
  uint64_t entries;
  log_ = open_with(TIDELOG_OPTION_SYNC_INTERVAL_MS, TIDELOG_FOREVER);
  OK(tidelog_submit(log_, value, 4, NULL, NULL, NULL));
  strcpy(value, "lost");
  pthread_t scribbling = start(scribble, NULL);
  for (int i = 0; i < 50; i++) OK(tidelog_append(log_, changing, sizeof changing, NULL));
  ADD(progress);
  CHECK(!pthread_join(scribbling, NULL) && !tidelog_sync(log_));
  CHECK(!tidelog_verify(log_, &entries) && entries == 51 && holds(log_, 0, "kept"));
  tidelog_free(log_);
}

static void in_order(void *context, tidelog_status status, uint64_t offset) {
  CHECK(offset == (uint64_t)progress);
  count(context, status, offset);
}

TEST(completions_come_in_order_and_before_free_returns) {
  log_ = open_with(TIDELOG_OPTION_SYNC_INTERVAL_MS, TIDELOG_FOREVER);
  for (int i = 0; i < 500; i++) OK(tidelog_submit(log_, "a", 1, in_order, NULL, NULL));
  GIVES(INVALID_INPUT, tidelog_submit(log_, NULL, 1, in_order, NULL, NULL));
  tidelog_free(log_);
  CHECK(progress == 500);
}

static void reenter(void *context, tidelog_status status, uint64_t offset) {
  CHECK(status == TIDELOG_OK && holds(log_, offset, "submitted"));
  if (append(log_, "appended") < 10) {
    OK(tidelog_submit(log_, "submitted", 9, reenter, context, NULL));
  } else {
    tidelog_free(log_);
    ADD(progress);
  }
}

static void reenter_once_submitted(void *submitted, tidelog_status status, uint64_t offset) {
  UNTIL(LOAD(*(int *)submitted));
  reenter(NULL, status, offset);
}

TEST(a_completion_may_append_submit_and_free_the_log) {
  int submitted = 0;
  log_ = open_with(0, 0);
  OK(tidelog_submit(log_, "submitted", 9, reenter_once_submitted, &submitted, NULL));
  ADD(submitted);
  UNTIL(LOAD(progress));
  log_ = open_with(0, 0);
  CHECK(holds(log_, 11, "appended"));
  tidelog_free(log_);
}

static size_t count_of(const char *pattern) {
  glob_t found;
  CHECK(glob(pattern, 0, NULL, &found) == 0);
  size_t number = found.gl_pathc;
  globfree(&found);
  return number;
}

static int maps_the_log(void) {
  char line[4096];
  int found = 0;
  FILE *maps = fopen("/proc/self/maps", "r");
  while (fgets(line, sizeof line, maps)) found |= strstr(line, "_behind/log/") != NULL;
  fclose(maps);
  return found;
}

size_t __sanitizer_get_current_allocated_bytes(void);

TEST(ten_thousand_opens_leave_nothing_behind) {
  size_t descriptors = count_of("/proc/self/fd/*"), bytes = 0;
  for (int i = 0; i < 10000; i++) {
    log_ = open_with(0, 0);
    if (i % 1000 == 0) OK(tidelog_submit(log_, "a", 1, count, NULL, NULL));
    if (i > 0) CHECK(holds(log_, 0, "a"));
    tidelog_free(log_);
    if (i == 1000) bytes = __sanitizer_get_current_allocated_bytes();
  }
  UNTIL(count_of("/proc/self/task/*") == 1);
  CHECK(count_of("/proc/self/fd/*") == descriptors && !maps_the_log());
  CHECK(__sanitizer_get_current_allocated_bytes() < bytes + 9000);
}
