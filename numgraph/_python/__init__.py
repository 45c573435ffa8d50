"""The user's Python: what a function can reach, and how to know it again in another process."""
