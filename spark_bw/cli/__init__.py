"""The command line: flags, config files, progress, messages and exit codes."""
