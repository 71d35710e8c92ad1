"""The pytest plugin that both suites load."""

import uuid

import pytest

from brokers import Broker, Tidelog
from secure import SecureTidelog


def pytest_configure(config):
    config.addinivalue_line("markers", "tidelog_only: has no meaning for a real Kafka")


def pytest_collection_modifyitems(config, items):
    if Broker is not Tidelog:
        ours = [item for item in items if item.get_closest_marker("tidelog_only")]
        config.hook.pytest_deselected(items=ours)
        items[:] = [item for item in items if item not in ours]


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("broker")) as broker:
        yield broker


@pytest.fixture(scope="session")
def secure(tmp_path_factory):
    with SecureTidelog(tmp_path_factory.mktemp("secure")) as broker:
        yield broker


@pytest.fixture
def name():
    """For a topic and a group that no other test uses."""
    return "t" + uuid.uuid4().hex[:12]
