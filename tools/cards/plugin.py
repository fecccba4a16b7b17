"""`-p tapgate.tools.cards.plugin` loads the pytest plugin."""

pytest_plugins = ["tapgate.tools.runner.pytest_plugin"]
