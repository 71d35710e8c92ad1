# Kafka's own clients as tests of the Kafka port. With BROKER=kafka they run against a real Kafka,
# which checks the tests themselves.

.PHONY: kafka-tools test-kafka-python test-kafka

test: test-kafka-python

kafka-tools: $(VENV)
	scripts/fetch-kafka-tools

test-kafka-python test-kafka: export TIDELOG ?= $(TARGET)/debug/tidelog

test-kafka-python: build $(if $(filter kafka,$(BROKER)),kafka-tools)
	$(VENV)/bin/pytest --quiet log-kafka/tests/python

# Needs Java 17, Maven, Go and Node. KAFKA_SEEDS is the number of sequences to compare with Kafka.
test-kafka: build kafka-tools
	$(VENV)/bin/pytest --quiet log-kafka/tests/compat
