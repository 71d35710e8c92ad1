import tempfile

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import tidelog

records = st.tuples(st.none() | st.sampled_from([b"", b"k", b"l"]), st.binary(max_size=80))


class LogBesideAList(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.dir = tempfile.TemporaryDirectory()
        self.log = tidelog.open(self.dir.name, segment_bytes=400)
        # Each offset's key and value, or None once it is trimmed or compacted away.
        self.items = []
        self.first = self.compacted = 0

    def teardown(self):
        self.log.close()
        self.dir.cleanup()

    @rule(batch=st.lists(records, max_size=4))
    def append(self, batch):
        offsets = self.log.append_batch(tidelog.Record(value, key=key) for key, value in batch)
        assert list(offsets) == list(range(len(self.items), len(self.items) + len(batch)))
        self.items += batch

    @rule(data=st.data())
    def trim(self, data):
        self.first = data.draw(st.integers(self.first, len(self.items)))
        self.log.trim_before(self.first)
        self.items[: self.first] = [None] * self.first

    @rule(data=st.data())
    def truncate(self, data):
        offset = data.draw(st.integers(max(self.first, self.compacted), len(self.items)))
        self.log.truncate_from(offset)
        del self.items[offset:]

    @rule()
    def compact(self):
        self.log.compact()
        self.compacted = len(self.items)
        newest = {item[0]: offset for offset, item in enumerate(self.items) if item}
        for offset, item in enumerate(self.items):
            if item and item[0] is not None and newest[item[0]] != offset:
                self.items[offset] = None

    @rule()
    def reopen(self):
        self.log.close()
        self.log = tidelog.open(self.dir.name, segment_bytes=400)

    @rule(data=st.data())
    def get(self, data):
        offset = data.draw(st.integers(self.first, len(self.items)))
        entry = self.log.get(offset)
        assert (entry and (entry.key, entry.value)) == [*self.items, None][offset]

    @invariant()
    def reads_as_the_list(self):
        expected = [(offset, *item) for offset, item in enumerate(self.items) if item]
        assert [(entry.offset, entry.key, entry.value) for entry in self.log] == expected
        assert (self.log.first_offset, self.log.next_offset) == (self.first, len(self.items))


TestLogBehavesAsAList = LogBesideAList.TestCase
TestLogBehavesAsAList.settings = settings(
    max_examples=40,
    stateful_step_count=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
