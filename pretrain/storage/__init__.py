"""Local and remote files: atomic writes, locks, the cache, decompression, decoding and safe unpickling."""
