"""What a tuning can set, and how that changes a graph. Nothing here searches or measures."""
