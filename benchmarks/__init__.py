"""Speed measurements. Run them from the checkout, with the `test` extra.

A peer is another engine that is timed for comparison, such as llama.cpp.
"""
