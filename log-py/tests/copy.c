/* copy FROM TO: reads every entry of one log, and appends it to another. */

#include <stdio.h>
#include <stdlib.h>
#include <tidelog.h>

static int check(tidelog_status status) {
  if (status > TIDELOG_OK) {
    fprintf(stderr, "%s\n", tidelog_error_message());
    exit(1);
  }
  return status == TIDELOG_OK;
}

int main(int count, char **arguments) {
  tidelog_log *from, *to;
  tidelog_reader *reader;
  tidelog_batch *batch;
  const tidelog_entry *entry;
  if (count != 3) return 2;
  check(tidelog_open(arguments[1], NULL, &from));
  check(tidelog_open(arguments[2], NULL, &to));
  check(tidelog_read(from, 0, TIDELOG_NO_OFFSET, &reader));
  batch = tidelog_batch_new();
  while (check(tidelog_reader_next(reader, &entry))) {
    tidelog_record record = {sizeof record,  TIDELOG_RECORD_TIMESTAMP, entry->timestamp,   entry->key,
                             entry->value, entry->headers,           entry->header_count};
    if (!entry->value.data) record.flags |= TIDELOG_RECORD_TOMBSTONE;
    check(tidelog_batch_push_record(batch, &record));
  }
  check(tidelog_append_batch(to, batch, NULL));
  tidelog_batch_free(batch);
  tidelog_reader_free(reader);
  tidelog_free(from);
  tidelog_free(to);
  return 0;
}
