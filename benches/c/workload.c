// The C half of the comparison: the same work as `workload` in compare.rs.
// Usage: workload DIR ENTRIES. Prints the seconds spent appending and replaying, and a checksum.

#define _POSIX_C_SOURCE 200809L
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tidelog.h>
#include <time.h>

enum { ENTRY_BYTES = 100, BATCH_ENTRIES = 1000 };

static int check(tidelog_status status) {
  if (status <= TIDELOG_OK) return status == TIDELOG_OK;
  fprintf(stderr, "%s\n", tidelog_error_message());
  exit(1);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
  if (argc != 3) return 2;
  uint64_t entries = strtoull(argv[2], NULL, 10), sum = 0;
  unsigned char value[ENTRY_BYTES] = {0};
  tidelog_log *log;
  check(tidelog_open(argv[1], NULL, &log));
  tidelog_batch *batch = tidelog_batch_new();

  double start = now();
  for (uint64_t next = 0; next < entries;) {
    check(tidelog_batch_clear(batch));
    for (int i = 0; i < BATCH_ENTRIES && next < entries; i++, next++) {
      memcpy(value, &next, sizeof next);
      check(tidelog_batch_push(batch, value, sizeof value));
    }
    check(tidelog_append_batch(log, batch, NULL));
  }
  double appending = now() - start;
  tidelog_batch_free(batch);
  tidelog_free(log);

  tidelog_reader *reader;
  const tidelog_entry *entry;
  check(tidelog_open(argv[1], NULL, &log));
  start = now();
  check(tidelog_read(log, 0, TIDELOG_NO_OFFSET, &reader));
  while (check(tidelog_reader_next(reader, &entry)))
    sum += entry->offset + entry->value.length + *(const unsigned char *)entry->value.data;
  double one_by_one = now() - start;
  tidelog_reader_free(reader);
  tidelog_free(log);

  tidelog_bytes values[64];
  size_t count;
  uint64_t first;
  check(tidelog_open(argv[1], NULL, &log));
  start = now();
  check(tidelog_read(log, 0, TIDELOG_NO_OFFSET, &reader));
  while (check(tidelog_reader_next_values(reader, values, 64, &count, &first)))
    for (size_t i = 0; i < count; i++)
      sum += first + i + values[i].length + *(const unsigned char *)values[i].data;
  printf("%.9f %.9f %.9f %" PRIu64 "\n", appending, one_by_one, now() - start, sum);
  tidelog_reader_free(reader);
  tidelog_free(log);
  return 0;
}
