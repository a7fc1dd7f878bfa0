"""Fixture models and outside references for the tests."""
