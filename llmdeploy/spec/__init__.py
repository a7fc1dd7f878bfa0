"""What the user writes: recipes (what to run) and profiles (the machine to run it on).

`recipe.py` and `profile.py` hold the schemas. `loading.load_recipe` is the way in. It parses each
file (`syntax.py`) into a `Document`, merges those, and validates the result, with errors that give
the file and line.
"""
