pytest_plugins = ["broker_fixtures"]


def pytest_configure(config):
    # Now and then kafka-python leaves a socket open when a client is closed. The warning comes with
    # the next garbage collection, in whichever test runs then.
    config.addinivalue_line("filterwarnings", "ignore:unclosed <socket.socket:ResourceWarning")
