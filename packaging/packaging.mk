# What is handed to users, and the checks on other machines than this one. Nothing here publishes.

.PHONY: test-service

# systemd looks for the command where it would be installed, so the unit is checked as a copy.
test-service: build
	scripts/fetch-tools service
	promtool test rules packaging/alerts.test.yml
	sed 's|^ExecStart=|&$(abspath $(TARGET))/debug/|' packaging/tidelog.service > "$(TARGET)/tidelog.service"
	systemd-analyze verify --recursive-errors=no "$(TARGET)/tidelog.service"
	systemd-analyze security --offline=yes --threshold=20 "$(TARGET)/tidelog.service" | grep 'Overall.* OK'
