"""Timing and profiles."""
