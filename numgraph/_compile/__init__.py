"""The names under which pickles of release 0.1 look for their classes."""
