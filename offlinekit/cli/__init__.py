"""The command line. A command's module begins with its line in `offlinekit --help`."""
