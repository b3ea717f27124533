"""Randomness that is a function of a place in the stream, so that nothing needs to be stored or replayed."""

import hashlib

_ROUNDS = 6
_WORD = 2**64 - 1


def derive_seed(*keys: int | str) -> int:
    """A 64-bit number that depends on all the keys, the same on every machine."""
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, keys)).encode(), digest_size=8).digest())


class Permutation:
    """A shuffle of range(size) in constant memory: a Feistel network, reapplied until it lands in range."""

    def __init__(self, size: int, *keys: int | str) -> None:
        self._size = size
        self._half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
        self._round_keys = [derive_seed(*keys, turn) for turn in range(_ROUNDS)]

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < self._size:
            raise IndexError(index)
        bits = self._half_bits
        while True:
            left, right = index >> bits, index & ((1 << bits) - 1)
            for key in self._round_keys:
                mixed = (right + key) * 0xBF58476D1CE4E5B9 & _WORD
                mixed = (mixed ^ mixed >> 32) * 0x94D049BB133111EB & _WORD
                left, right = right, left ^ mixed >> (64 - bits)
            index = left << bits | right
            if index < self._size:
                return index


class Stream:
    """Epoch after epoch of all examples, each epoch in an order of its own."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed
        self._epoch, self._order = 0, Permutation(size, "order", seed, 0)

    def at(self, position: int) -> tuple[int, int]:
        """The example at a position, and its epoch."""
        epoch, offset = divmod(position, self._size)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, Permutation(self._size, "order", self._seed, epoch)
        return self._order[offset], epoch
