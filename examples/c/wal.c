// An account balance behind a write-ahead log. Kill it whenever you like: the next run recovers
// every deposit that was printed, from the last checkpoint and the entries after it.
//
//     cc wal.c $(pkg-config --cflags --libs tidelog) -o wal
//     ./wal account 100 -30 5

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tidelog.h>

enum { CHECKPOINT_EVERY = 4 };

static void fail(const char *message, int status) {
  fprintf(stderr, "wal: %s\n", message);
  exit(status);
}

// Ends the program after a failure. False for TIDELOG_NONE.
static int check(tidelog_status status) {
  if (status > TIDELOG_OK) fail(tidelog_error_message(), status);
  return status == TIDELOG_OK;
}

// Gives the balance, and in `checkpointed` the offset of the checkpoint that it started from.
static int64_t recover(const tidelog_log *log, uint64_t *checkpointed) {
  int64_t balance = 0;
  uint64_t from = 0;
  tidelog_checkpoint *saved;
  if (check(tidelog_latest_checkpoint(log, &saved))) {
    check(tidelog_checkpoint_read(saved, 0, &balance, sizeof balance, NULL));
    from = tidelog_checkpoint_offset(saved);
    tidelog_checkpoint_free(saved);
  }

  tidelog_reader *reader;
  const tidelog_entry *entry;
  check(tidelog_read(log, from, TIDELOG_NO_OFFSET, &reader));
  while (check(tidelog_reader_next(reader, &entry))) {
    int32_t amount;
    if (entry->value.length != sizeof amount) fail("this log is not an account's", 2);
    memcpy(&amount, entry->value.data, sizeof amount);
    balance += amount;
  }
  printf("recovered %" PRId64 " by replaying %" PRIu64 "..%" PRIu64 "\n", balance, from,
         tidelog_reader_next_offset(reader));
  tidelog_reader_free(reader);
  *checkpointed = from;
  return balance;
}

// Saves the balance after every entry below `offset`. The log keeps two checkpoints, and recovery
// falls back on the older if the newer is damaged. So only the entries below the older one may go.
static void save(const tidelog_log *log, uint64_t offset, int64_t balance, uint64_t *checkpointed) {
  tidelog_checkpoint_writer *writer;
  check(tidelog_checkpoint_begin(log, offset, &writer));
  check(tidelog_checkpoint_write(writer, &balance, sizeof balance));
  check(tidelog_checkpoint_commit(writer));
  check(tidelog_trim_before(log, *checkpointed));
  *checkpointed = offset;
}

static int32_t parse(const char *text) {
  char *end;
  errno = 0;
  long amount = strtol(text, &end, 10);
  if (errno || end == text || *end || amount < INT32_MIN || amount > INT32_MAX)
    fail("an amount is a whole number of 32 bits", 2);
  return (int32_t)amount;
}

int main(int argc, char **argv) {
  if (argc < 2) fail("usage: wal DIR [AMOUNT...]", 2);
  tidelog_log *log;
  check(tidelog_open(argv[1], NULL, &log));
  uint64_t checkpointed;
  int64_t balance = recover(log, &checkpointed);

  for (int i = 2; i < argc; i++) {
    int32_t amount = parse(argv[i]);
    uint64_t offset;
    check(tidelog_append(log, &amount, sizeof amount, &offset));  // first the log, then the state
    balance += amount;
    printf("balance %" PRId64 "\n", balance);
    if ((offset + 1) % CHECKPOINT_EVERY == 0) save(log, offset + 1, balance, &checkpointed);
  }
  tidelog_free(log);
  return 0;
}
