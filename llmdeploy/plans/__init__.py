"""The Plan, which is all that the runner is told, and its saved form."""
