"""The experiment: its dataclasses, parsing them from files and flags, and checking their values."""
