"""How a client learns which versions of each request it may use."""

import wire

UNSUPPORTED_VERSION = 35


def test_a_client_from_the_future_is_told_which_versions_to_ask_with(broker):
    error, offered = wire.api_versions(broker.ports[1], 99, b"\0\2a\0021\0")
    assert error == UNSUPPORTED_VERSION
    assert offered[wire.API_VERSIONS] == wire.api_versions(broker.ports[1])[1][wire.API_VERSIONS]


def test_a_client_need_not_ask_for_versions(broker, name):
    broker.create_topic(name)
    assert wire.fetch(broker.ports[1], name, 0) == (0, 0, [])
