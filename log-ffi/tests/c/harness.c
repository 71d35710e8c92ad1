#include "harness.h"

#include <sys/prctl.h>
#include <sys/stat.h>

enum { MAX_TESTS = 64, HANG_SECONDS = 1800 };

static struct {
  const char *name;
  void (*run)(void);
} tests[MAX_TESTS];
static int test_count, is_spawned;

int __lsan_is_turned_off(void) { return is_spawned; }

void add_test(const char *name, void (*test)(void)) {
  CHECK(test_count < MAX_TESTS);
  tests[test_count].name = name;
  tests[test_count++].run = test;
}

void fail(const char *file, int line, const char *what) {
  fprintf(stderr, "%s:%d: %s\n  last error: %s\n", file, line, what, tidelog_error_message());
  _exit(1);
}

pid_t spawn(void) {
  pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) {
    is_spawned = 1;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
  }
  return child;
}

void expect_success(pid_t child) {
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

pthread_t start(void *(*run)(void *), void *argument) {
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, run, argument) == 0);
  return thread;
}

tidelog_log *open_with(tidelog_option option, uint64_t value) {
  tidelog_log *log;
  tidelog_options *options = tidelog_options_new();
  if (option) OK(tidelog_options_set(options, option, value));
  OK(tidelog_open("log", options, &log));
  tidelog_options_free(options);
  return log;
}

uint64_t append(const tidelog_log *log, const char *value) {
  uint64_t offset;
  OK(tidelog_append(log, value, strlen(value), &offset));
  return offset;
}

int is(tidelog_bytes bytes, const char *text) {
  return bytes.data && bytes.length == strlen(text) && !memcmp(bytes.data, text, bytes.length);
}

int holds(const tidelog_log *log, uint64_t offset, const char *value) {
  tidelog_entry *entry;
  OK(tidelog_get(log, offset, &entry));
  int matches = entry->offset == offset && is(entry->value, value);
  tidelog_entry_free(entry);
  return matches;
}

// A test passes if it exits with 0 and has printed nothing, since the library never may.
static int passes(int test) {
  const char *name = tests[test].name;
  char path[256], line[1024];
  snprintf(path, sizeof path, "%s.out", name);
  pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) {
    CHECK(freopen(path, "w", stdout) && dup2(1, 2) == 2);
    CHECK(mkdir(name, 0700) == 0 && chdir(name) == 0);
    signal(SIGPIPE, SIG_DFL);
    alarm(HANG_SECONDS);
    tests[test].run();
    exit(0);
  }
  int status, is_silent = 1;
  CHECK(waitpid(child, &status, 0) == child);
  FILE *output = fopen(path, "r");
  for (; fgets(line, sizeof line, output); is_silent = 0) fputs(line, stdout);
  fclose(output);
  printf("test %s ... %s\n", name, status == 0 && is_silent ? "ok" : "FAILED");
  fflush(stdout);
  return status == 0 && is_silent;
}

// TEST_FILTER picks the tests whose names contain it.
int main(void) {
  const char *filter = getenv("TEST_FILTER");
  int failures = 0;
  for (int test = 0; test < test_count; test++)
    if (!filter || strstr(tests[test].name, filter)) failures += !passes(test);
  return failures != 0;
}
