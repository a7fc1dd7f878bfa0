"""Recipe, profile and header in; Plan out. Never imports JAX."""
