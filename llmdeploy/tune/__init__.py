"""Measures this machine for a profile: its speeds, and the best tile settings for its GPU."""
