"""The states of Numba's xoroshiro128+ generators, many at a time.

State n + 1 is state n jumped 2**64 steps ahead. A jump is linear over GF(2), so it is a matrix of
128 x 128 bits, and squaring that matrix doubles the number of states at each stage.
"""

from __future__ import annotations

import functools

import numpy as np

STATE = np.dtype([("s0", np.uint64), ("s1", np.uint64)], align=True)
_JUMP_POLYNOMIAL = 0xD86B048B86AA9922_BEAC0467EBA5FACB
_STEP_POLYNOMIAL = 0b10
#: `leads_to` takes 2**18 short steps and as many long ones, which covers 7e10 draws.
_SEARCH_BITS = 18


def _rotated(x: np.ndarray, bits: int) -> np.ndarray:
    return (x << bits) | (x >> (64 - bits))


def _basis() -> np.ndarray:
    return np.packbits(np.eye(128, dtype=np.uint8), axis=1, bitorder="little").view(np.uint64)


@functools.cache
def _tables(doublings: int, polynomial: int) -> np.ndarray:
    """For 2**doublings jumps: the image of each value of each of a state's 16 bytes."""
    if doublings:
        images = _jumped(_jumped(_basis(), doublings - 1, polynomial), doublings - 1, polynomial)
    else:
        images, (s0, s1) = np.zeros((128, 2), np.uint64), _basis().T
        for bit in range(128):
            if polynomial >> bit & 1:
                images ^= np.stack([s0, s1], axis=1)
            mixed = s0 ^ s1
            s0, s1 = _rotated(s0, 55) ^ mixed ^ (mixed << 14), _rotated(mixed, 36)
    tables = np.zeros((16, 256, 2), np.uint64)
    for bit in range(8):
        tables[:, 2**bit : 2 ** (bit + 1)] = tables[:, : 2**bit] ^ images[bit::8, None]
    return tables


def _jumped(states: np.ndarray, doublings: int, polynomial: int = _JUMP_POLYNOMIAL) -> np.ndarray:
    octets = np.ascontiguousarray(states).view(np.uint8)
    result = np.zeros(states.shape, np.uint64)
    for position, table in enumerate(_tables(doublings, polynomial)):
        result ^= table.take(octets[..., position], axis=0)
    return result


def seeded_states(seeds: np.ndarray, count: int, first: int) -> np.ndarray:
    """Return `count` states for each seed, from subsequence `first` on: shape `(len(seeds), count)`."""
    z = seeds.astype(np.uint64) + 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    states = np.empty((len(seeds), count, 2), np.uint64)
    states[:, :1] = (z ^ (z >> 31))[:, None, None]
    for bit in range(first.bit_length()):
        if first >> bit & 1:
            states[:, :1] = _jumped(states[:, :1], bit)
    for bit in range(max(count - 1, 0).bit_length()):
        new = states[:, 2**bit : 2 ** (bit + 1)]
        new[...] = _jumped(states[:, : new.shape[1]], bit)
    return states.view(STATE)[..., 0]


def _orbit(state: np.void, doublings: int) -> np.ndarray:
    """Return the states that follow `state` at distances of 2**doublings draws, itself first."""
    states = np.array([state.tolist()], np.uint64)
    for bit in range(_SEARCH_BITS):
        states = np.concatenate([states, _jumped(states, doublings + bit, _STEP_POLYNOMIAL)])
    return states


def leads_to(first: np.void, later: np.void) -> bool:
    """Whether a generator that starts at `first` comes to `later`, by baby steps and giant steps."""
    giant, baby = _orbit(first, _SEARCH_BITS), _orbit(later, 0)
    _, ours, theirs = np.intersect1d(giant[:, 0], baby[:, 0], return_indices=True)
    return bool((giant[ours] == baby[theirs]).all(axis=1).any())
