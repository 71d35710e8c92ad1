pytest_plugins = ["broker_fixtures"]
