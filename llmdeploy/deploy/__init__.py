"""Saved plans, running deployments, and the ways in from llama.cpp and out to supervisors."""
