// Each test runs in a process and an empty directory of its own, and is checked for leaks.

#define _DEFAULT_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <tidelog.h>
#include <unistd.h>

#define TEST(name)                                                                     \
  static void name(void);                                                              \
  __attribute__((constructor)) static void add_##name(void) { add_test(#name, name); } \
  static void name(void)

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define GIVES(status, call) CHECK((call) == TIDELOG_##status)
#define OK(call) GIVES(OK, call)
#define SAYS(text) CHECK(strstr(tidelog_error_message(), text))
#define UNTIL(condition) while (!(condition)) usleep(1000)
#define LOAD(variable) __atomic_load_n(&(variable), __ATOMIC_SEQ_CST)
#define ADD(variable) __atomic_add_fetch(&(variable), 1, __ATOMIC_SEQ_CST)
#define END TIDELOG_NO_OFFSET

void add_test(const char *name, void (*test)(void));
void fail(const char *file, int line, const char *what) __attribute__((noreturn));
// Forks a child that dies with this process. It is not checked for leaks, since it inherits
// memory whose threads it does not have.
pid_t spawn(void);
void expect_success(pid_t child);
pthread_t start(void *(*run)(void *), void *argument);

// Opens "log", with one option unless that is 0.
tidelog_log *open_with(tidelog_option option, uint64_t value);
uint64_t append(const tidelog_log *log, const char *value);
int is(tidelog_bytes bytes, const char *text);
int holds(const tidelog_log *log, uint64_t offset, const char *value);
