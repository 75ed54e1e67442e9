"""Argument parsing and terminal output. No other package imports this one."""
