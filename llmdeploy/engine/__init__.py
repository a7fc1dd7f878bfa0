"""Runs a Plan: loading, compiled steps, the paged cache, sampling and scheduling."""
