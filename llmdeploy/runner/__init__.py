"""Runs a Plan on its devices: loading, compiled steps, sampling and image encoding."""
