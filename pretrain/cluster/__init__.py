"""Starting ranks on hosts, and checking hosts."""
