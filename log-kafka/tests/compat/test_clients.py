"""The clients in Java, Go, JavaScript and C produce, consume in a group and resume."""

import pytest

from brokers import run
from clients import numbered
from programs import PROGRAMS, java_client
from secure import MECHANISMS, password


def lines(start, stop):
    return [f"{record.key.decode()}\t{record.value.decode()}\n" for record in numbered(start, stop)]


def produce(program, broker, topic, sent, codec="none"):
    run(program.produce(broker.address, topic, codec), "".join(sent))


def assert_consumes(program, broker, topic, expected):
    printed = run(program.consume(broker.address, topic, topic, len(expected)))
    # The sort is stable, so this checks each key's order too.
    by_key = sorted(printed.splitlines(keepends=True), key=lambda line: line.split("\t")[0])
    assert by_key == sorted(expected)


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_client_sends_each_codec_and_its_group_resumes_from_its_commit(broker, name, program):
    broker.create_topic(name, 3)
    sent = []
    for n, codec in enumerate(program.codecs):
        batch = lines(len(sent), len(sent) + 50)
        produce(program, broker, name, batch, codec)
        assert broker.codecs(name) == set(program.codecs[: n + 1])
        sent += batch
    assert_consumes(program, broker, name, sent)
    produce(program, broker, name, lines(1000, 1030))
    assert_consumes(program, broker, name, lines(1000, 1030))


@pytest.mark.tidelog_only
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_client_reads_what_append_stored(broker, name, program):
    broker.create_topic(name, 3)
    values = [f'{{"key": "{n % 7}", "n": "{n:03}"}}\n' for n in range(100)]
    broker.run("append", f"{broker.url}/{name}", "--key-field", "key", input="".join(values))
    assert_consumes(program, broker, name, [f"{n % 7}\t{value}" for n, value in enumerate(values)])


def login(secure, mechanism, secret):
    module = "plain.PlainLoginModule" if mechanism == "PLAIN" else "scram.ScramLoginModule"
    return java_client(
        "security.protocol=SASL_SSL",
        "ssl.truststore.type=PEM",
        f"ssl.truststore.location={secure.ca}",
        f"sasl.mechanism={mechanism}",
        f"sasl.jaas.config=org.apache.kafka.common.security.{module} required"
        f' username="shop" password="{secret}";',
    )


@pytest.mark.tidelog_only
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_java_logs_in_with_the_right_password_only(secure, name, mechanism):
    topic, program = f"shop-{name}", login(secure, mechanism, password("shop"))
    with pytest.raises(AssertionError, match="SaslAuthenticationException"):
        produce(login(secure, mechanism, "wrong"), secure, topic, lines(0, 1))
    produce(program, secure, topic, lines(1, 10))
    assert_consumes(program, secure, topic, lines(1, 10))


@pytest.mark.tidelog_only
def test_a_transactional_java_producer_is_refused_by_name(broker, name):
    with pytest.raises(
        AssertionError, match=r"(?im)^Exception in thread .*(?<!Timeout)Exception: .*transaction"
    ):
        produce(java_client("transactional.id=t"), broker, name, [])
