"""Speed measurements. Run them from the checkout, with the `test` extra."""
