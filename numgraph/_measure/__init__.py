"""Timing, profiles and the progress bar."""
