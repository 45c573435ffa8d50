"""From a description to a program: the steps that any device can run."""
