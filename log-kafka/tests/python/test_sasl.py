"""Logins over TLS, and each user's rights by topic."""

import ssl

import pytest
from confluent_kafka import KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient, NewTopic

from brokers import PATIENCE, eventually
from clients import CLIENTS, Confluent, numbered
from secure import MECHANISMS, password

pytestmark = pytest.mark.tidelog_only


def login(secure, client, user, mechanism):
    if client is Confluent:
        return secure.login(user, mechanism)
    return {
        "security_protocol": "SASL_SSL",
        "ssl_context": ssl.create_default_context(cafile=secure.ca),
        "sasl_mechanism": mechanism,
        "sasl_plain_username": user,
        "sasl_plain_password": password(user),
    }


def create(secure, topic):
    secure.run("topic", "create", secure.url, topic)
    return topic


def first_error(settings):
    errors = []
    producer = Producer(settings | {"error_cb": errors.append})
    producer.produce("shop-never", b"unsent")
    eventually(lambda: producer.poll(0.1) and errors)
    producer.purge()
    producer.flush(0)
    return errors[0]


def assert_denied(action, *arguments):
    with pytest.raises(KafkaException) as refused:
        action(*arguments)
    assert refused.value.args[0].code() == KafkaError.TOPIC_AUTHORIZATION_FAILED


@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize("client", CLIENTS)
def test_a_user_produces_and_consumes_without_a_certificate(secure, name, client, mechanism):
    topic, settings = create(secure, f"shop-{name}"), login(secure, client, "shop", mechanism)
    client.produce(secure, topic, numbered(0, 5), None, settings)
    assert client.consume(secure, topic, name, 5, settings) == numbered(0, 5)


@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize("wrong", ["sasl.password", "sasl.username"])
def test_a_wrong_password_or_name_is_refused(secure, mechanism, wrong):
    error = first_error(secure.login("shop", mechanism) | {wrong: "wrong"})
    assert error.code() == KafkaError._AUTHENTICATION


def test_another_mechanism_is_refused_with_the_list_of_ours(secure):
    token = {"enable.sasl.oauthbearer.unsecure.jwt": True, "sasl.oauthbearer.config": "principal=a"}
    error = first_error(secure.login("shop", "OAUTHBEARER") | token)
    assert error.code() == KafkaError._AUTHENTICATION
    assert all(mechanism in error.str() for mechanism in MECHANISMS)


def test_a_reader_may_not_write(secure, name):
    topic, auditor = create(secure, f"shop-{name}"), secure.login("auditor")
    assert_denied(Confluent.produce, secure, topic, numbered(0, 1), None, auditor)
    Confluent.produce(secure, topic, numbered(1, 2))
    assert Confluent.consume(secure, topic, name, 1, auditor) == numbered(1, 2)


def test_a_user_may_neither_write_read_nor_list_other_topics(secure, name):
    topic, shop = create(secure, f"bank-{name}"), secure.login("shop")
    Confluent.produce(secure, topic, numbered(0, 1))
    assert_denied(Confluent.produce, secure, topic, numbered(1, 2), None, shop)
    assert_denied(Confluent.consume, secure, topic, name, 1, shop)
    assert topic not in AdminClient(shop).list_topics(timeout=PATIENCE).topics
    assert len(secure.cat(topic)) == 1


def test_only_a_manager_of_a_topic_makes_and_deletes_it(secure, name):
    shop, auditor = AdminClient(secure.login("shop")), AdminClient(secure.login("auditor"))
    ours, other = f"shop-{name}", f"bank-{name}"
    assert_denied(shop.create_topics([NewTopic(other, 1)])[other].result, PATIENCE)
    assert_denied(auditor.create_topics([NewTopic(ours, 1)])[ours].result, PATIENCE)
    shop.create_topics([NewTopic(ours, 1)])[ours].result(PATIENCE)
    assert_denied(auditor.delete_topics([ours])[ours].result, PATIENCE)
    shop.delete_topics([ours])[ours].result(PATIENCE)


def test_a_new_user_gets_in_without_a_restart(secure, name):
    topic = create(secure, name)
    secure.set_user(name, "--write", topic)
    # The client tries to log in again until the node has read the file.
    Confluent.produce(secure, topic, numbered(0, 1), None, secure.login(name))
    assert len(secure.cat(topic)) == 1
