"""A kernel in normal form: its arithmetic, its facts, its entries, linking and the cache."""
