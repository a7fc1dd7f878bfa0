"""Recipe and profile schemas, and loading them with errors that give file and line."""
