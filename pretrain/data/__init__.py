"""From files to a token store, and the order in which its examples are seen."""
