"""The passes, each of which maps a body to a body, and the writer of the regions that they choose."""
