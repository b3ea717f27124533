"""The token store: tokenizing files into shards, and reading shards as a corpus."""
