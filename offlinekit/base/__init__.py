"""Messages, options and the runner: what every other part is built on."""
