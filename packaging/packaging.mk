# What is handed to users, and the checks on other machines than this one. Nothing here publishes.

DIST_VENV := .tools/dist-venv
DIST_TOOLS := PATH="$(CURDIR)/$(DIST_VENV)/bin:$$PATH"

.PHONY: dist test-dist test-cross test-service

$(DIST_VENV): packaging/requirements.txt
	python3 -m venv $(DIST_VENV)
	$(DIST_VENV)/bin/pip install --quiet --requirement $<
	touch $(DIST_VENV)

dist: $(DIST_VENV)
	$(DIST_TOOLS) packaging/dist "$(TARGET)/dist" dist

test-dist: tools dist
	$(DIST_TOOLS) scripts/test-dist dist "$(TARGET)/dist/from-source"

test-cross: build $(DIST_VENV)
	$(DIST_TOOLS) scripts/test-cross "$(TARGET)/debug/tidelog" "$(TARGET)/cross"

# systemd looks for the command where it would be installed, so the unit is checked as a copy.
test-service: build
	scripts/fetch-tools service
	promtool test rules packaging/alerts.test.yml
	sed 's|^ExecStart=|&$(abspath $(TARGET))/debug/|' packaging/tidelog.service > "$(TARGET)/tidelog.service"
	systemd-analyze verify --recursive-errors=no "$(TARGET)/tidelog.service"
	systemd-analyze security --offline=yes --threshold=20 "$(TARGET)/tidelog.service" | grep 'Overall.* OK'
